"""The loss, for every trainer."""

from dataclasses import dataclass

import torch

from workers.trainers.batching import FILLER, Example
from workers.trainers.config import TrainerConfig

_OF_THE_LOSS = ("loss", "pg_loss", "pg_clipfrac")
_OF_THOSE_RUN = ("ppo_kl", "entropy_loss", "train_rollout_logprob_abs_diff", "kl_loss", "tis", "tis_clipfrac")
SUMS = (*_OF_THE_LOSS, *_OF_THOSE_RUN)


@dataclass
class Part:
    """A micro-batch, with its tokens' log-probabilities under the other policies."""

    examples: list[Example]
    old: torch.Tensor | None = None
    """Before the rollout's first step. None in that step."""
    reference: torch.Tensor | None = None


def sums(scores: torch.Tensor, part: Part, config: TrainerConfig) -> torch.Tensor:
    """`SUMS`, each added up over the examples or over their tokens. `scores` is log-probabilities and entropies."""
    (log_probs, entropy), batch = scores.unbind(1), part.examples
    lengths = [len(example.places) for example in batch]

    def for_each_token(values: list[float]) -> torch.Tensor:
        return log_probs.new_tensor([value for value, n in zip(values, lengths, strict=True) for _ in range(n)])

    sampled = log_probs.new_tensor([value for example in batch for value in example.log_probs])
    own = log_probs.detach() if part.old is None else part.old
    log_ratio = log_probs - (sampled if config.use_rollout_logprobs else own)
    ratio = token_ratio = log_ratio.exp()
    if config.advantage_estimator == "gspo":
        ratio = torch.cat([each.mean().exp().expand(len(each)) for each in log_ratio.split(lengths)])
    policy, clipped = _surrogate(ratio, log_probs, for_each_token([example.advantage for example in batch]), config)
    kl = correction = truncated = torch.zeros_like(sampled)
    if config.use_tis:
        correction = (own - sampled).exp()
        truncated = correction.clamp(config.tis_clip_low, config.tis_clip)
        policy = policy * truncated
    loss = policy - config.entropy_coef * entropy if config.entropy_coef else policy
    if part.reference is not None:
        kl = _kl(log_probs - part.reference, token_ratio if config.use_unbiased_kl else 1.0, config.kl_loss_type)
        loss = loss + config.kl_loss_coef * kl
    drift = (own - sampled).abs().nan_to_num()
    figures = [policy, clipped, -log_ratio, entropy, drift, kl, truncated, truncated != correction]
    weights = [(e is not FILLER) / (1 if config.calculate_per_token_loss else len(e.places)) for e in batch]
    return (torch.stack([loss, *(figure.detach().float() for figure in figures)]) * for_each_token(weights)).sum(dim=1)


def metrics(totals: list[float], whole: int, run: int, config: TrainerConfig) -> dict[str, float]:
    """`whole` and `run` are the divisors of a step's examples, and of those with a gradient."""
    absent = ("kl_loss",) * (not config.kl_loss_coef) + ("tis", "tis_clipfrac") * (not config.use_tis)
    pairs = zip(SUMS, totals, strict=True)
    return {f"train/{n}": total / (whole if n in _OF_THE_LOSS else run) for n, total in pairs if n not in absent}


def _surrogate(
    ratio: torch.Tensor, log_probs: torch.Tensor, advantage: torch.Tensor, config: TrainerConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and whether it was clipped."""
    bounded = ratio.clamp(1 - config.eps_clip, 1 + (config.eps_clip_high or config.eps_clip))
    if config.advantage_estimator == "cispo":
        return -advantage * bounded.detach() * log_probs, bounded != ratio
    plain, clipped = -advantage * ratio, -advantage * bounded
    loss = torch.maximum(plain, clipped)
    if config.eps_clip_c:
        loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * config.eps_clip_c), loss)
    return loss, clipped > plain


def _kl(log_ratio: torch.Tensor, weight: torch.Tensor | float, kind: str) -> torch.Tensor:
    """Schulman's estimators of KL(policy, reference)."""
    if kind in ("k1", "k2"):
        return weight * (log_ratio if kind == "k1" else log_ratio.square() / 2)
    if kind == "k3":
        return weight * (torch.expm1(-log_ratio) + log_ratio)
    bounded = log_ratio.clamp(min=-30)  # Or the clamp's gradient of 0 would meet an infinity.
    return (weight * (torch.expm1(-bounded) + bounded)).clamp(max=10)
