"""The rollout actor: draws prompts, has them completed and scored, and stores each sample as it finishes."""

import asyncio
import contextlib
from typing import Any

import tenacity
from msgspec import structs

from health.faults import Fault, FaultError
from health.limits import spare_descriptors
from health.processes import Process
from workers.context import Context
from workers.data import Prompts, Row
from workers.engines.messages import Endpoint, Request
from workers.engines.router import Router
from workers.forking.child import Child, ChildGone
from workers.forking.pool import Pool
from workers.forking.wire import Activity
from workers.layout import rollout_prefix
from workers.records import checksum
from workers.rewards.judge import Judge
from workers.rollout.messages import Assignment, Harvest, RolloutSetup
from workers.samples import Completion, Group, Sample, Status, WeightVersion
from workers.shell import Notice, Shell
from workers.store import SampleLog, write_shard

_DESCRIPTORS_A_CHILD = 2


class RolloutWorker(Shell):
    def __init__(self, identity: Process, context: Context, address: str, setup: RolloutSetup) -> None:
        super().__init__(identity, context, address)
        self._setup, self._config = setup, setup.rollout
        self._prompts = Prompts(context.layout.data, setup.data_digest, context.seed, shuffle=setup.data.shuffle)
        self._router = Router(self, self._config.max_concurrency)
        self._scorers = max(1, min(setup.reward.max_processes, spare_descriptors(0) // 16))
        self._judge = Judge(self, setup.reward, setup.settings, self._scorers)
        own, target = range(identity.index, identity.index + 1), "workers.models.text:Tokenizer"
        self._tokenizer = Pool(self, "tokenizer", own, target, context.model, setup.data.apply_chat_template)
        self._first_seed = int(checksum([str(context.seed).encode()]), 16) % 2**22 << 40
        self._work: tuple[Assignment, asyncio.Task[Harvest]] | None = None

    def activity(self) -> tuple[Activity, Process]:
        """Engines and rewards have deadlines of their own."""
        for process, child in self.children.items():
            if not child.started:
                return "starting", process
            if process.role == "tokenizer" and child.is_busy:
                return "working", process
        return "idle", self.identity

    def on_death(self, child: Child, fault: Fault) -> None:
        self.post(Notice(fault, child.process, "restart worker" if child.started else None))
        if child.started:
            self._judge.pool.replenish()
            self._tokenizer.replenish()

    async def start(self) -> None:
        await asyncio.gather(self._tokenizer.start(), self._judge.pool.start())

    async def route(self, endpoints: list[Endpoint]) -> None:
        await self._router.route(endpoints, self._config.workers, _DESCRIPTORS_A_CHILD * self._scorers)

    async def generate(self, assignment: Assignment) -> Harvest:
        if self._work is None or self._work[0] != assignment or _has_failed(self._work[1]):
            if self._work:
                self._work[1].cancel()
            self._work = assignment, asyncio.create_task(self._harvest(assignment))
        return await self._work[1]

    async def _harvest(self, assignment: Assignment) -> Harvest:
        layout, prefix = self.context.layout, rollout_prefix(assignment.lineage, assignment.weights.steps)
        with contextlib.closing(await asyncio.to_thread(SampleLog, layout, prefix)) as log:
            async with asyncio.TaskGroup() as tasks:
                pending = [tasks.create_task(self._group(p, assignment, log)) for p in assignment.positions]
        groups = [task.result() for task in pending]
        completions = [completion for group in groups for completion in group.completions]
        return Harvest(
            await asyncio.to_thread(write_shard, layout, prefix, groups),
            [group.rewards for group in groups if not group.set_aside],
            [len(completion.tokens) for completion in completions],
            sum(completion.status is Status.TRUNCATED for completion in completions),
            [group.set_aside for group in groups if group.set_aside],
        )

    async def _group(self, position: int, assignment: Assignment, log: SampleLog) -> Group:
        row = self._prompts[position]
        encoded: tuple[str, list[int]] | Fault = await self._tokenize("encode", row.prompt)
        if isinstance(encoded, Fault):
            return self._set_aside(Group(position, row.line, "", [], []), encoded)
        group = Group(position, row.line, *encoded, [])
        longest = min(self._setup.data.max_prompt_len or 2**62, self.context.facts.context_length - 1)
        if not 0 < len(group.prompt_tokens) <= longest:
            cause = f"the prompt has {len(group.prompt_tokens)} tokens, and must have from 1 to {longest}"
            advice = "Shorten or remove such prompts, or raise data.max_prompt_len."
            return self._set_aside(group, Fault("sample", cause, advice=advice))
        size = self._config.n_samples_per_prompt
        async with asyncio.TaskGroup() as tasks:
            indices = range(position * size, (position + 1) * size)
            pending = [tasks.create_task(self._sample(i, group, row, assignment.weights, log)) for i in indices]
        for task in pending:
            if isinstance(outcome := task.result(), Fault):
                return self._set_aside(group, outcome)
            group.completions.append(outcome)
        return group

    def _set_aside(self, group: Group, fault: Fault) -> Group:
        fault = structs.replace(fault, cause=f"line {group.line} of the data: {fault.cause}")
        return structs.replace(group, completions=[], set_aside=fault if fault.role else fault.of(self.identity))

    async def _sample(
        self, index: int, group: Group, row: Row, weights: WeightVersion, log: SampleLog
    ) -> Completion | Fault:
        if (completion := log.recorded.get(index)) is None:
            try:
                completion = await self._complete(index, group, weights)
            except FaultError as error:
                if error.fault.kind != "sample":
                    raise
                return error.fault
            await log.append(completion)
        if completion.reward is None:
            sample = Sample(
                index=index,
                group_index=group.index,
                prompt=group.prompt,
                response=completion.text,
                label=row.label,
                metadata=row.metadata,
                tokens=group.prompt_tokens + completion.tokens,
                response_length=len(completion.tokens),
                rollout_log_probs=completion.log_probs,
                status=completion.status,
            )
            if isinstance(reward := await self._judge.score(sample), Fault):
                return reward
            await log.append(completion := structs.replace(completion, reward=reward))
            self.progress += 1
        return completion

    async def _complete(self, index: int, group: Group, weights: WeightVersion) -> Completion:
        config, facts = self._config, self.context.facts
        request = Request(
            id=f"{index:016d}",
            weights=weights.digest,
            input_ids=group.prompt_tokens,
            max_new_tokens=min(config.max_response_len, facts.context_length - len(group.prompt_tokens)),
            temperature=config.temperature,
            seed=self._first_seed + index,  # Consecutive, so that a rollout fills the engine's lanes evenly.
            stop_tokens=facts.stop_tokens,
        )
        result = await self._router.generate(request, affinity=group.index)
        text = await self._tokenize("decode", result.tokens, config.skip_special_tokens)
        status = Status.COMPLETED if result.finish == "stop" else Status.TRUNCATED
        return Completion(index, weights, result.tokens, result.log_probs, status, text)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ChildGone), stop=tenacity.stop_after_attempt(5), reraise=True
    )
    async def _tokenize(self, method: str, *args: Any) -> Any:
        async with self._tokenizer.borrow() as child:
            return await child.call(method, *args)


def _has_failed(task: asyncio.Task[Harvest]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)
