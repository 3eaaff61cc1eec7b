"""What the verdicts of a rollout or an evaluation come to, under slime's names."""

import math
import statistics
from collections.abc import Sequence

from workers.rollout.messages import Verdict

_MOST_PARTS = 16


def of_rollout(kept: Sequence[Verdict], dropped: Sequence[Verdict]) -> dict[str, float]:
    too_long = _count(dropped, "too long")
    metrics = {"rollout/set_aside": _count(kept, "set aside"), "rollout/too_long": too_long}
    metrics["rollout/filtered"] = len(dropped) - too_long
    if scored := [verdict for verdict in kept if verdict.rewards]:
        metrics["rollout/raw_reward"] = _mean_reward(scored)
        metrics["rollout/unfiltered_reward"] = _mean_reward([*scored, *dropped])
        metrics["rollout/zero_std_ratio"] = statistics.fmean(len(set(verdict.rewards)) == 1 for verdict in scored)
        metrics["rollout/truncated_ratio"] = _truncated_ratio(scored)
        metrics |= _details("rollout", scored)
    return metrics


def of_evaluation(name: str, verdicts: Sequence[Verdict]) -> dict[str, float]:
    key = f"eval/{name}"
    metrics = {f"{key}/too_long": _count(verdicts, "too long"), f"{key}/unscored": _count(verdicts, "set aside")}
    if scored := [verdict for verdict in verdicts if verdict.rewards]:
        metrics |= {key: _mean_reward(scored), f"{key}-truncated_ratio": _truncated_ratio(scored)}
        size = len(scored[0].rewards)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
            metrics[f"{key}-pass@{k}"] = statistics.fmean(pass_at(k, verdict.rewards) for verdict in scored)
        metrics |= _details(key, scored)
    return metrics


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these samples hold a right one (Chen et al., 2021). Right is a reward of 1 or more."""
    return 1 - math.comb(sum(reward < 1 for reward in rewards), k) / math.comb(len(rewards), k)


def flatness(verdicts: Sequence[Verdict]) -> str | None:
    """How the rewards leave nothing to learn from, if they do."""
    groups = [set(verdict.rewards) for verdict in verdicts if verdict.rewards]
    if not groups or any(len(group) > 1 for group in groups):
        return None
    values = set[float]().union(*groups)
    return f"every reward is the same, {values.pop():g}" if len(values) == 1 else "each group's rewards are the same"


def _count(verdicts: Sequence[Verdict], outcome: str) -> float:
    return float(sum(verdict.outcome == outcome for verdict in verdicts))


def _mean_reward(verdicts: Sequence[Verdict]) -> float:
    return statistics.fmean(reward for verdict in verdicts for reward in verdict.rewards)


def _truncated_ratio(scored: Sequence[Verdict]) -> float:
    return sum(verdict.truncated for verdict in scored) / sum(len(verdict.lengths) for verdict in scored)


def _details(key: str, scored: Sequence[Verdict]) -> dict[str, float]:
    lengths = [length for verdict in scored for length in verdict.lengths]
    metrics = {f"{key}/response_len/mean": statistics.fmean(lengths), f"{key}/response_len/max": max(lengths)}
    for name in sorted({name for verdict in scored for name in verdict.parts})[:_MOST_PARTS]:
        metrics[f"{key}/reward/{name[:60]}"] = statistics.fmean(v.parts[name] for v in scored if name in v.parts)
    return metrics
