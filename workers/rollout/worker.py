"""The rollout actor: works on its share of the drawn prompts, says how each turned out, and stores those wanted."""

import asyncio
from typing import Any

import tenacity
from msgspec import structs

from health.faults import Fault
from health.limits import spare_descriptors
from health.probes import TICK
from health.processes import Process
from workers.context import Context
from workers.engines.messages import Endpoint
from workers.engines.router import Router
from workers.forking.child import Child, ChildGone
from workers.forking.pool import Pool
from workers.forking.wire import Activity
from workers.rewards.judge import Judge
from workers.rollout.episodes import MOST_ALONE, Episodes
from workers.rollout.groups import Groups, Means
from workers.rollout.messages import Assignment, RolloutSetup, Verdict
from workers.rollout.sampler import Sampler
from workers.samples import Group, Shard
from workers.shell import Notice, Shell
from workers.store import SampleLog, write_shard

_DESCRIPTORS_A_CHILD = 2

_Making = asyncio.Task[tuple[Group, Verdict]]


class RolloutWorker(Shell):
    POLLS = frozenset(["generate"])

    def __init__(self, identity: Process, context: Context, address: str, setup: RolloutSetup) -> None:
        super().__init__(identity, context, address)
        self._config, reward = setup.training.rollout, setup.training.reward
        self._router = Router(self, self._config.max_concurrency)
        self._scorers = max(1, min(reward.max_processes, spare_descriptors(0) // 16))
        own = range(identity.index, identity.index + 1)
        self._tokenizer = Pool(self, "tokenizer", own, "workers.models.text:Tokenizer", context.model)
        sampler = Sampler(self._router, context.facts, lambda: self._tokenize("definition"))
        judge = Judge(self, reward, setup.host, self._scorers)
        self._means = Means(self, self._tokenize, sampler, Episodes(self, setup), judge)
        self._work: tuple[Assignment, Groups, SampleLog] | None = None
        self._making: dict[int, _Making] = {}
        self._switching = asyncio.Lock()

    def activity(self) -> tuple[Activity, Process]:
        """Engines and plug-ins have deadlines of their own."""
        for process, child in self.children.items():
            if not child.started:
                return "starting", process
            if process.role == "tokenizer" and child.is_busy:
                return "working", process
        return "idle", self.identity

    def on_death(self, child: Child, fault: Fault) -> None:
        self.post(Notice(fault, child.process, "restart worker" if child.started else None))
        if child.started:
            self._means.judge.pool.replenish()
            self._tokenizer.replenish()

    async def start(self) -> None:
        await asyncio.gather(self._tokenizer.start(), self._means.judge.pool.start(), self._means.episodes.start())

    async def route(self, endpoints: list[Endpoint]) -> None:
        config = self._config
        generators = 2 * (config.generate_processes + MOST_ALONE) if config.custom_generate_function else 0
        await self._router.route(endpoints, config.workers, _DESCRIPTORS_A_CHILD * (self._scorers + generators))

    async def generate(self, assignment: Assignment, positions: range) -> dict[int, Verdict]:
        """Sees to it that its share of these is under way. Answers within a tick, with those that have ended."""
        making = await self._draw(assignment, positions)
        return {position: task.result()[1] for position, task in (await self._wait(making, TICK)).items()}

    async def store(self, assignment: Assignment, end: int, filtered: list[int]) -> Shard:
        """Writes its share of the groups before `end`, and gives the others up."""
        made = await self._wait(await self._draw(assignment, range(assignment.start, end)), None)
        await self._give_up([position for position in self._making if position >= end])
        groups, dropped = [], set(filtered)
        for position, task in made.items():
            changes: dict[str, Any] = {"completions": []} if position in dropped else {"filtered": None}
            groups.append(structs.replace(task.result()[0], **changes))
        return await asyncio.to_thread(write_shard, self.context.layout, assignment.prefix, groups)

    async def _draw(self, assignment: Assignment, positions: range) -> dict[int, _Making]:
        async with self._switching:
            if self._work is None or self._work[0] != assignment:
                await self._give_up(list(self._making))
                if self._work:
                    self._work[2].close()
                self._work = None
                log = await asyncio.to_thread(SampleLog, self.context.layout, assignment.prefix)
                self._work = assignment, Groups(self._means, assignment, log), log
            own = positions[(self.identity.index - positions.start) % self._config.workers :: self._config.workers]
            for position in own:
                if position not in self._making:
                    self._making[position] = asyncio.create_task(self._work[1].make(position))
            return {position: self._making[position] for position in own}

    async def _wait(self, making: dict[int, _Making], seconds: float | None) -> dict[int, _Making]:
        """Those that have ended. After an error, the next call begins again from what is stored."""
        if making:
            await asyncio.wait(making.values(), timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        ended = {position: task for position, task in making.items() if task.done() and not task.cancelled()}
        for task in ended.values():
            if error := task.exception():
                async with self._switching:
                    if self._work and task in self._making.values():
                        await self._give_up(list(self._making))
                        self._work[2].close()
                        self._work = None
                raise error
        if seconds is None and len(ended) < len(making):
            raise asyncio.CancelledError
        return ended

    async def _give_up(self, positions: list[int]) -> None:
        tasks = [self._making.pop(position) for position in positions]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ChildGone), stop=tenacity.stop_after_attempt(5), reraise=True
    )
    async def _tokenize(self, method: str, *args: Any) -> Any:
        async with self._tokenizer.borrow() as child:
            return await child.call(method, *args)
