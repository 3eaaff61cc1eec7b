"""The steps of the RL loop, for one attempt: from one fault to the next."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from health.faults import Fault
from health.view import Phase
from orchestrator import events, folder, metrics_file, policy
from orchestrator.config import Config
from orchestrator.engines import Engines
from orchestrator.fleet import Fleet
from orchestrator.journal import Journal
from orchestrator.state import State
from orchestrator.trainers import Trainers
from orchestrator.trends import Trends
from orchestrator.troubles import Trouble, TroubleError, settled
from orchestrator.turns import Turns
from orchestrator.worker import Worker
from workers.context import Context
from workers.rollout.messages import Assignment, Harvest
from workers.samples import Batch, WeightVersion
from workers.shell import Notice
from workers.trainers.messages import Lesson, Packed


class Run:
    def __init__(
        self, config: Config, context: Context, journal: Journal, fleet: Fleet, trends: Trends, tasks: asyncio.TaskGroup
    ) -> None:
        self.config = config
        self._context, self._journal, self._fleet, self._trends, self._tasks = context, journal, fleet, trends, tasks
        self._layout = context.layout
        self._rollouts, self._ranks = fleet.of("rollout"), fleet.of("trainer_actor")
        self._trainers = Trainers(self._ranks, config.trainer, self._layout, lambda: journal.state, journal.append)
        engine = config.engine.shrunk(journal.state.shrunk.get("engine", 0))
        self._engines = Engines(fleet.of("engine_actor"), engine, context, self._trainers)
        self._turns = Turns(fleet.colocated, {"engines": self._engines.rest, "trainers": self._release_trainers})
        self._synced = asyncio.Event()
        self._saving: asyncio.Task[None] | None = None
        self._saving_steps = journal.state.saved_steps

    @property
    def state(self) -> State:
        return self._journal.state

    @property
    def _weights(self) -> WeightVersion:
        assert self.state.weights is not None
        return self.state.weights

    def begin(self) -> list[asyncio.Task[Any]]:
        """Starts bringing every part into order. Each step waits only for the parts that it uses."""
        metrics_file.write_last(self._layout, self.state)
        self._inherited = self._tasks.create_task(self._inherit_all())
        self._restored = self._tasks.create_task(self._restore())
        self._rollouts_up = self._tasks.create_task(self._start_all(self._rollouts))
        self._engines_up = self._tasks.create_task(self._start_engines())
        generating = self.state.batch is None and self.state.steps < self.config.rollout.num_rollout
        return [self._rollouts_up, self._engines_up, self._tasks.create_task(self._heal(generating))]

    async def update_weights(self) -> WeightVersion:
        """Only engines that hold the committed weights are given requests."""
        packed = await self._pack() if self._turns.holder == "trainers" else None
        await self._turns.give("engines")
        await self._rollouts_up
        await self._engines.muster(all_of_them=self._turns.shared, on_none=self._route)
        if not self._engines.hold(self.state.weights):
            packed = packed or await self._pack()
            await self._turns.give("engines")
            await self._engines.load(self._weights, packed)
        await self._route()
        self._synced.set()
        return self._weights

    async def generate(self, weights: WeightVersion) -> None:
        self._enter("generate")
        began, state, count = time.monotonic(), self.state, len(self._rollouts)
        drawn = range(state.drawn, state.drawn + self.config.rollout.batch_size)
        shares = [drawn[len(drawn) * i // count : len(drawn) * (i + 1) // count] for i in range(count)]
        harvests: list[Harvest] = await asyncio.gather(
            *(
                rollout.call("generate", Assignment(state.lineage, weights, share))
                for rollout, share in zip(self._rollouts, shares, strict=True)
            )
        )
        aside = [fault for harvest in harvests for fault in harvest.set_aside]
        self._check_budget(aside)
        metrics = _rollout_metrics(harvests) | {"perf/rollout_time": time.monotonic() - began}
        batch = Batch(drawn.start, drawn.stop, tuple(harvest.shard for harvest in harvests), len(aside), metrics)
        notices = [Notice(fault, self._rollouts[0].identity, "set aside") for fault in aside]
        self._journal.append(events.Stored(batch), *(settled(n, self.state, self._context.launch) for n in notices))

    async def train(self, rollout_id: int) -> None:
        await self._ready_to_compute()
        self._enter("train")
        began, batch, before, trainer = time.monotonic(), self.state.batch, self.state.weights, self.config.trainer
        assert batch is not None and before is not None
        lesson = Lesson(
            batch.shards,
            lr=trainer.learning_rate(rollout_id, self.config.rollout.num_rollout),
            max_tokens=max(1, trainer.max_tokens_per_gpu >> self.state.shrunk.get("trainer", 0)),
            skip=self.state.skip or batch.set_aside == batch.end - batch.start,
        )
        outcomes = await self._trainers.train(before, lesson)
        state, now, train_time = self.state, time.time(), time.monotonic() - began
        step_time = now - (state.step_began_at or now)
        metrics = {"rollout_id": rollout_id, "time": now, **batch.metrics, **outcomes[0].metrics}
        metrics |= {"train/lr": lesson.lr, "train/skipped": lesson.skip}
        metrics |= {"perf/train_time": train_time, "perf/step_time": step_time}
        metrics = {name: float(value) for name, value in metrics.items()}
        step = events.Step(
            lesson,
            outcomes[0].weights,
            drawn=batch.end,
            metrics_end=state.metrics_end + len(metrics_file.row(metrics)),
            kept_seconds=state.kept_seconds
            + state.useful_seconds(step_time, metrics["perf/rollout_time"] + train_time),
            exact=state.exact,
        )
        self._journal.append(events.Committed(step, metrics))
        metrics_file.write_last(self._layout, self.state)
        for notice in self._trends.stragglers([rank.processes[-1] for rank in self._ranks], outcomes):
            self._fleet.report(notice)

    async def save_if_due(self) -> None:
        state, config = self.state, self.config.checkpoint
        saved_at = state.saved_at if state.saved_at is not None else state.began_at or time.time()
        overdue = time.time() - saved_at > config.max_seconds and not (self._saving and not self._saving.done())
        if state.steps // config.interval > self._saving_steps // config.interval or overdue:
            if self._saving:
                await self._saving
            self._saving, self._saving_steps = self._tasks.create_task(self.checkpoint(state.weights)), state.steps

    async def save(self) -> None:
        await self._ready_to_compute()
        self._enter("checkpoint")
        if self._saving:
            await self._saving
        await self.checkpoint(self.state.weights)

    async def checkpoint(self, weights: WeightVersion | None) -> None:
        """Saves from a trainer's snapshot while the loop goes on, and then clears out what that makes needless."""
        if weights and weights.steps > self.state.saved_steps:
            name = f"rollout-{weights.steps - 1:08d}-{self.state.lineage}-{self._fleet.turn[0]}"
            if saved := await self._trainers.save(weights, name):
                paths = folder.listing(self._layout)
                self._journal.append(saved)
                await asyncio.to_thread(folder.remove, folder.garbage(self._layout, paths, self.state))

    def recycle_leakers(self) -> None:
        if leakers := self._trends.leakers():
            raise TroubleError(Trouble(leakers[0]))

    def _enter(self, phase: Phase) -> None:
        if self.state.phase != phase:
            self._journal.append(events.Entered(phase), durable=False)

    async def _restore(self) -> None:
        await self._inherited
        await self._trainers.restore(lambda: self._turns.wait_for("trainers"))
        await self.save_if_due()

    async def _route(self) -> None:
        await asyncio.gather(*(rollout.call("route", self._engines.endpoints) for rollout in self._rollouts))

    async def _ready_to_compute(self) -> None:
        await self._turns.give("trainers")
        await self._restored

    async def _release_trainers(self) -> None:
        await self._inherited
        await self._trainers.release()

    async def _pack(self) -> Packed:
        """On shared GPUs, one engine's restart must not put the others to sleep if that can be helped."""
        weights, form = self.state.weights, self._engines.form
        if self._turns.holder == "engines" and weights and (packed := await self._trainers.packed(weights, form)):
            return packed
        await self._ready_to_compute()
        self._enter("sync")
        return await self._trainers.pack(self._weights, form)

    async def _inherit_all(self) -> None:
        await asyncio.gather(*map(self._inherit, self._ranks))

    async def _inherit(self, rank: Worker) -> None:
        await rank.hosted.wait()
        agent = self._fleet.agent_of(rank)
        if len(rank.processes) == 1 and agent and agent.hosted.is_set():
            await rank.call("inherit", await agent.call("kept", rank.index))

    async def _entrust(self, agent: Worker) -> None:
        own = [rank for rank in self._ranks if self._fleet.agent_of(rank) is agent]
        await agent.call("keep", {rank.index: await rank.call("snapshot_paths") for rank in own})

    async def _start_all(self, workers: Sequence[Worker]) -> None:
        await asyncio.gather(*(worker.call("start") for worker in workers))

    async def _start_engines(self) -> None:
        if self._turns.shared and not await self._engines.are_up():
            await self._turns.wait_for("engines")
        await self._engines.start()

    async def _heal(self, generating: bool) -> None:
        await self._start_all(self._fleet.of("agent"))
        await asyncio.wait([self._restored, self._rollouts_up, self._engines_up])
        await asyncio.gather(*map(self._entrust, self._fleet.of("agent")))
        if generating:
            await self._synced.wait()
        if any(incident.recovered_at is None for incident in self.state.incidents) and not self._fleet.troubles:
            self._journal.append(events.Recovered())

    def _check_budget(self, aside: list[Fault]) -> None:
        counts, share = [*self.state.set_aside, len(aside)], self.config.reward.max_set_aside
        if policy.too_many_set_aside(counts, self.config.rollout.batch_size, share):
            cause = f"{sum(counts)} of the last {len(counts) * self.config.rollout.batch_size} groups have no score, "
            cause += f"which would bias training. The last: {aside[-1].cause}"
            advice = f"{aside[-1].advice} reward.max_set_aside sets the share that is put up with."
            fault = structs.replace(aside[-1], cause=cause, advice=advice.strip(), retryable=False)
            raise TroubleError(Trouble(Notice(fault, self._rollouts[0].identity)))


def _rollout_metrics(harvests: list[Harvest]) -> dict[str, float]:
    groups = [group for harvest in harvests for group in harvest.rewards]
    lengths = [length for harvest in harvests for length in harvest.lengths]
    metrics = {"rollout/set_aside": float(sum(len(harvest.set_aside) for harvest in harvests))}
    if groups:
        metrics |= {
            "rollout/raw_reward": statistics.fmean(reward for group in groups for reward in group),
            "rollout/zero_std_ratio": statistics.fmean(len(set(group)) == 1 for group in groups),
            "rollout/response_len/mean": statistics.fmean(lengths),
            "rollout/response_len/max": max(lengths),
            "rollout/truncated_ratio": sum(harvest.truncated for harvest in harvests) / len(lengths),
        }
    return metrics
