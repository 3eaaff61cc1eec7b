"""The steps of the RL loop, for one attempt: from one fault to the next."""

import asyncio
import time
from typing import Any

from health.view import Phase
from orchestrator import events, folder, metrics_file
from orchestrator.config import Config
from orchestrator.engines import Engines
from orchestrator.exports import Exports
from orchestrator.fleet import Fleet
from orchestrator.journal import Journal
from orchestrator.rollouts import Rollouts
from orchestrator.state import State
from orchestrator.trainers import Trainers
from orchestrator.trends import Trends
from orchestrator.troubles import Interrupted, Trouble, TroubleError
from orchestrator.turns import Turns
from orchestrator.worker import Worker
from workers.context import Context
from workers.samples import Batch, WeightVersion
from workers.trainers.messages import Checkpoint, Lesson, Outcome, Packed
from workers.trainers.schedule import learning_rates


class Run:
    def __init__(
        self, config: Config, context: Context, journal: Journal, fleet: Fleet, trends: Trends, tasks: asyncio.TaskGroup
    ) -> None:
        self.config = config
        self._context, self._journal, self._fleet, self._trends, self._tasks = context, journal, fleet, trends, tasks
        self._layout = context.layout
        self._ranks = fleet.of("trainer_actor")
        self._rollouts = Rollouts(fleet.of("rollout"), config, journal, context.launch)
        self._exports = Exports(config, self._layout, journal, lambda: fleet.agent_of(self._ranks[0]))
        self._trainers = Trainers(self._ranks, config.trainer, self._layout, lambda: journal.state, journal.append)
        engine = config.engine.shrunk(journal.state.shrunk.get("engine", 0))
        self._engines = Engines(fleet.of("engine_actor"), engine, context, self._trainers)
        self._turns = Turns(fleet.colocated, {"engines": self._engines.rest, "trainers": self._release_trainers})
        self._synced = asyncio.Event()
        self._generating: asyncio.Task[None] | None = None
        self._one_save = asyncio.Lock()
        self._saving: asyncio.Task[None] | None = None
        self._saving_steps = journal.state.saved_steps

    @property
    def state(self) -> State:
        return self._journal.state

    @property
    def looks_ahead(self) -> bool:
        """Whether the rollout after the next to be trained on is to be generated now."""
        state, config = self.state, self.config.rollout
        return config.ahead and state.ahead is None and state.steps + 1 < config.num_rollout

    @property
    def _evaluation_is_due(self) -> bool:
        return not self.state.evaluated and self.config.eval.is_due(self.state.steps, self.config.rollout.num_rollout)

    @property
    def _weights(self) -> WeightVersion:
        assert self.state.weights is not None
        return self.state.weights

    def begin(self) -> list[asyncio.Task[Any]]:
        """Starts bringing every part into order. Each step waits only for the parts that it uses."""
        metrics_file.write_last(self._layout, self.state)
        self._inherited = self._tasks.create_task(self._inherit_all())
        self._restored = self._tasks.create_task(self._restore())
        self._rollouts_up = self._tasks.create_task(self._rollouts.start())
        self._engines_up = self._tasks.create_task(self._start_engines())
        generating = self.state.batch is None and self.state.steps < self.config.rollout.num_rollout
        generating |= self.looks_ahead or self._evaluation_is_due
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
        await self._rollouts.generate(weights)

    def generate_meanwhile(self, weights: WeightVersion) -> None:
        """The step is not committed until this is stored, so engines only ever need the committed weights."""
        self._generating = self._tasks.create_task(self._rollouts.generate(weights))

    async def train(self, rollout_id: int) -> None:
        await self._ready_to_compute()
        await self._exports.finish()
        self._enter("train")
        began, batch, before, trainer = time.monotonic(), self.state.batch, self.state.weights, self.config.trainer
        assert batch is not None and before is not None
        lesson = Lesson(
            batch.shards,
            lr=learning_rates(trainer, rollout_id, self.config.rollout.num_rollout),
            max_tokens=max(1, trainer.max_tokens_per_gpu >> self.state.shrunk.get("trainer", 0)),
            skip=self.state.skip or batch.set_aside == self.config.rollout.batch_size,
        )
        outcomes = await self._trainers.train(before, lesson)
        train_time = time.monotonic() - began
        if self._generating:
            if not self._generating.done():
                self._enter("generate")
            await self._generating
        self._commit(rollout_id, batch, lesson, outcomes[0], train_time)
        for notice in self._trends.stragglers([rank.processes[-1] for rank in self._ranks], outcomes):
            self._fleet.report(notice)

    async def evaluate_if_due(self) -> None:
        if self._evaluation_is_due:
            weights = await self.update_weights()
            self._enter("eval")
            await self._rollouts.evaluate(weights)
            metrics_file.write_last(self._layout, self.state)

    def export_if_due(self) -> None:
        """It goes on beside the next rollout, and is done before the weights change."""
        self._exports.begin_if_due(self._tasks, self._saved_now)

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
        await self._exports.finish()

    async def checkpoint(self, weights: WeightVersion | None) -> None:
        """Saves from a trainer's snapshot while the loop goes on, and then clears out what that makes needless."""
        async with self._one_save:
            if weights and weights.steps > self.state.saved_steps:
                name = f"rollout-{weights.steps - 1:08d}-{self.state.lineage}-{self._fleet.turn[0]}"
                if saved := await self._trainers.save(weights, name):
                    paths = folder.listing(self._layout)
                    self._journal.append(saved)
                    await asyncio.to_thread(folder.remove, folder.garbage(self._layout, paths, self.state))

    def recycle_leakers(self) -> None:
        if leakers := self._trends.leakers():
            raise TroubleError(Trouble(leakers[0]))

    def _commit(self, rollout_id: int, batch: Batch, lesson: Lesson, outcome: Outcome, train_time: float) -> None:
        state, now = self.state, time.time()
        step_time, times = now - (state.step_began_at or now), (batch.metrics["perf/rollout_time"], train_time)
        metrics = {"rollout_id": rollout_id, "time": now, **batch.metrics, **outcome.metrics}
        metrics |= {"train/lr": lesson.rates[-1], "train/skipped": lesson.skip}
        metrics |= {"perf/train_time": train_time, "perf/step_time": step_time}
        for name, value in (state.baseline or {}).items() if rollout_id == 0 else ():
            metrics[name.replace("eval", "eval_before", 1)] = value
        metrics = {name: float(value) for name, value in metrics.items()}
        kept = state.useful_seconds(step_time, max(times) if self.config.rollout.ahead else sum(times))
        end = state.metrics_end + len(metrics_file.row(metrics))
        step = events.Step(
            lesson, outcome.weights, batch.end, end, state.kept_seconds + kept, state.exact, batch.put_back
        )
        self._journal.append(events.Committed(step, metrics))
        metrics_file.write_last(self._layout, self.state)

    async def _saved_now(self) -> Checkpoint:
        await self._restored
        await self.checkpoint(self.state.weights)
        if self.state.saved_steps != self.state.steps:
            raise Interrupted
        return self.state.checkpoints[-1]

    def _enter(self, phase: Phase) -> None:
        if self.state.phase != phase:
            self._journal.append(events.Entered(phase), durable=False)

    async def _restore(self) -> None:
        await self._inherited
        await self._trainers.restore(lambda: self._turns.wait_for("trainers"))
        await self.save_if_due()

    async def _route(self) -> None:
        await self._rollouts.route(self._engines.endpoints)

    async def _ready_to_compute(self) -> None:
        await self._turns.give("trainers")
        await self._restored

    async def _release_trainers(self) -> None:
        await self._inherited
        await self._trainers.release()

    async def _pack(self) -> Packed:
        """An engine's restart should neither put the others to sleep nor wait for a step that is under way."""
        weights, form = self.state.weights, self._engines.form
        in_use = self._turns.holder == "engines" or (self.config.rollout.ahead and not self._synced.is_set())
        if in_use and weights and (packed := await self._trainers.packed(weights, form)):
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
        own = [rank for rank in self._ranks if rank.birth and rank.birth.node_id == agent.pinned_to]
        await agent.call("keep", {rank.index: await rank.call("snapshot_paths") for rank in own})

    async def _start_engines(self) -> None:
        if self._turns.shared and not await self._engines.are_up():
            await self._turns.wait_for("engines")
        await self._engines.start()

    async def _heal(self, generating: bool) -> None:
        await asyncio.gather(*(agent.call("start") for agent in self._fleet.of("agent")))
        await asyncio.wait([self._restored, self._rollouts_up, self._engines_up])
        await asyncio.gather(*map(self._entrust, self._fleet.of("agent")))
        if generating:
            await self._synced.wait()
        if any(incident.recovered_at is None for incident in self.state.incidents) and not self._fleet.troubles:
            self._journal.append(events.Recovered())
