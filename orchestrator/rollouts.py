"""The rollout actors as one: filling a batch, and evaluating."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec
from msgspec import structs

from health.faults import Action, Fault
from orchestrator import events, figures, metrics_file, policy, selection
from orchestrator.config import Config
from orchestrator.events import Event
from orchestrator.journal import Journal
from orchestrator.selection import Tally
from orchestrator.troubles import Trouble, TroubleError, settled
from orchestrator.worker import Worker
from workers.engines.messages import Endpoint
from workers.layout import rollout_prefix
from workers.records import checksum
from workers.rollout.config import MOST_SAMPLES
from workers.rollout.evaluation import MOST_SETS
from workers.rollout.messages import Assignment, Verdict
from workers.samples import Batch, Shard, WeightVersion
from workers.shell import Notice

Verdicts = dict[int, Verdict]

_FIRST_ROLLOUTS = 3
# Evaluation's indices and seeds lie beyond any that training reaches.
_FIRST_EVAL_INDEX, _FIRST_EVAL_SEED = 2**52, 2**39


class Rollouts:
    def __init__(self, actors: Sequence[Worker], config: Config, journal: Journal, launch: str) -> None:
        self._actors, self._config, self._journal, self._launch = actors, config, journal, launch
        assert journal.state.plan is not None
        self._corpora = journal.state.plan.corpora

    async def start(self) -> None:
        await asyncio.gather(*(actor.call("start") for actor in self._actors))

    async def route(self, endpoints: list[Endpoint]) -> None:
        await asyncio.gather(*(actor.call("route", endpoints) for actor in self._actors))

    async def generate(self, weights: WeightVersion) -> None:
        """Stores the first batch that is not stored yet."""
        began, state, config, corpus = time.monotonic(), self._journal.state, self._config.rollout, self._corpora[""]
        rollout_id, start, put_back = state.frontier
        first, prefix = (start + put_back) * config.n_samples_per_prompt, rollout_prefix(state.lineage, rollout_id)
        task = self._config.training
        assignment = Assignment(task, corpus.digest, prefix, weights, start, start + put_back, first, first)

        def decide(verdicts: Verdicts) -> Tally:
            tally = selection.tally(verdicts, start, config.batch_size, config.over_sampling_batch_size)
            if tally.settled - start >= config.batch_size:
                self._mind_rewards(rollout_id, [verdicts[position] for position in range(start, tally.settled)])
            self._check_filter(tally, start, verdicts)
            return tally

        verdicts, tally = await self._collect(assignment, decide)
        dropped = [verdicts.pop(position) for position in tally.dropped]
        kept = [verdicts[position] for position in range(start, tally.settled) if position in verdicts]
        aside = [verdict.fault for verdict in kept if verdict.fault]
        self._check_budget(aside, state.set_aside, config.batch_size)
        shards = await self._store(assignment, tally)
        metrics = figures.of_rollout(kept, dropped) | {
            "rollout/put_back": tally.drawn - tally.settled,
            "rollout/epoch": tally.settled / corpus.rows,
            "rollout/staleness": rollout_id - weights.steps,
            "perf/rollout_time": time.monotonic() - began,
        }
        batch = Batch(start, tally.settled, shards, len(aside), metrics, put_back + tally.drawn - tally.settled)
        news = [events.Stored(batch), *self._incidents(aside, "set aside")]
        if config.ahead and rollout_id == weights.steps > 0:
            news.append(events.Diverged(f"rollout {rollout_id} could not be generated a step ahead"))
        self._journal.append(*news)

    async def evaluate(self, weights: WeightVersion) -> None:
        began, state = time.monotonic(), self._journal.state
        metrics, shards, faults = dict[str, float](), list[Shard](), list[Fault]()
        for number, task in enumerate(self._config.tasks[1:]):
            corpus, first = self._corpora[task.name], _FIRST_EVAL_INDEX + weights.steps * MOST_SETS * MOST_SAMPLES
            meaning = checksum([msgspec.json.encode([number, corpus.digest, task.data, task.rollout])])[:8]
            prefix, first = (
                f"{rollout_prefix(state.lineage, weights.steps)}eval-{meaning}-",
                first + number * MOST_SAMPLES,
            )
            # Every evaluation has the same noise, so two differ only by their weights.
            seed = _FIRST_EVAL_SEED + number * MOST_SAMPLES
            assignment = Assignment(task, corpus.digest, prefix, weights, 0, first, first, seed)
            found, tally = await self._collect(assignment, lambda got, n=corpus.rows: selection.whole_set(got, n))  # type: ignore[misc]
            verdicts = [found[position] for position in range(corpus.rows)]
            faults += (unscored := [verdict.fault for verdict in verdicts if verdict.fault])
            self._check_budget(unscored, [], corpus.rows - len(tally.dropped))
            shards += await self._store(assignment, tally)
            metrics |= figures.of_evaluation(task.name, verdicts)
        metrics = {name: float(value) for name, value in metrics.items()} | {"perf/eval_time": time.monotonic() - began}
        end = state.metrics_end + (metrics_file.growth(metrics) if state.steps else 0)
        self._journal.append(events.Evaluated(metrics, tuple(shards), end), *self._incidents(faults[:10], "report"))

    async def _collect(self, assignment: Assignment, decide: Callable[[Verdicts], Tally]) -> tuple[Verdicts, Tally]:
        verdicts: Verdicts = {}
        while not (tally := decide(verdicts)).full:
            wanted = range(tally.settled, tally.drawn)
            for news in await asyncio.gather(*(actor.call("generate", assignment, wanted) for actor in self._actors)):
                verdicts |= news
        return verdicts, tally

    async def _store(self, assignment: Assignment, tally: Tally) -> tuple[Shard, ...]:
        calls = (actor.call("store", assignment, tally.settled, tally.dropped) for actor in self._actors)
        return tuple(await asyncio.gather(*calls))

    def _mind_rewards(self, rollout_id: int, verdicts: list[Verdict]) -> None:
        trainer, standing = self._config.trainer, self._journal.state.warning
        how = figures.flatness(verdicts)
        if how is None or not (trainer.rewards_normalization or how.startswith("every")):
            text = ""
        elif rollout_id == 0 or (standing and rollout_id < _FIRST_ROLLOUTS):
            text = f"in {f'the first {rollout_id + 1} rollouts' if rollout_id else 'the first rollout'}, {how}, "
            text += "so nothing can be learnt. Look at the responses and the labels in batches/, and at the reward."
        else:
            text = standing
        if text != standing:
            self._journal.append(events.Warned(text), durable=False)

    def _check_filter(self, tally: Tally, start: int, verdicts: Verdicts) -> None:
        config = self._config.rollout
        filtered = sum(verdicts[position].outcome != "too long" for position in tally.dropped)
        if filtered > config.max_filtered * config.batch_size:
            passed = tally.settled - start - len(tally.dropped)
            cause = f"the filter has dropped {filtered} groups of this rollout, and passed {passed}"
            advice = "The prompts are too hard or too easy, or the reward is broken. See also rollout.max_filtered."
            self._stop(Fault("sample", cause, advice=advice).of(self._actors[0].identity))

    def _check_budget(self, aside: list[Fault], earlier: list[int], size: int) -> None:
        counts = [*earlier, len(aside)]
        if policy.too_many_set_aside(counts, size, self._config.reward.max_set_aside):
            cause = f"{sum(counts)} of the last {len(counts) * size} groups have no score, "
            cause += f"which would bias the result. The last: {aside[-1].cause}"
            advice = f"{aside[-1].advice} reward.max_set_aside sets the share that is put up with."
            self._stop(structs.replace(aside[-1], cause=cause, advice=advice.strip()))

    def _stop(self, fault: Fault) -> NoReturn:
        raise TroubleError(Trouble(Notice(structs.replace(fault, retryable=False), self._actors[0].identity)))

    def _incidents(self, faults: list[Fault], action: Action) -> list[Event]:
        notices = [Notice(fault, self._actors[0].identity, action) for fault in faults]
        return [settled(notice, self._journal.state, self._launch) for notice in notices]
