"""From one drawn prompt to its outcome. Each sample is stored when it is generated, and again when it is scored."""

import asyncio
import collections
import statistics
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import structs

from health.faults import Fault, FaultError
from workers import attributes
from workers.data.corpus import Prompts
from workers.data.formats import where
from workers.data.rows import Row
from workers.engines.messages import Chunk
from workers.records import checksum
from workers.rewards.judge import Judge
from workers.rewards.scorer import Ruling
from workers.rollout.episodes import Episodes
from workers.rollout.generator import Episode
from workers.rollout.messages import Assignment, Verdict
from workers.rollout.sampler import Sampler, Sampling
from workers.samples import Completion, Group, Sample, Status
from workers.shell import Shell
from workers.store import SampleLog

_SAME_REWARD = 1e-6


class Means(NamedTuple):
    """What an actor has for all of its assignments."""

    shell: Shell
    tokenize: Callable[..., Awaitable[Any]]
    sampler: Sampler
    episodes: Episodes
    judge: Judge


class Groups:
    def __init__(self, means: Means, assignment: Assignment, log: SampleLog) -> None:
        self._means, self._assignment, self._log, self._task = means, assignment, log, assignment.task
        self._context = context = means.shell.context
        self._prompts = Prompts(context.layout.data, assignment.digest, context.seed, shuffle=self._task.data.shuffle)

    async def make(self, position: int) -> tuple[Group, Verdict]:
        row, place = self._prompts[position], position - self._assignment.start
        group = Group(self._assignment.first_group + place, row.line, "", [], [], file=row.file)
        try:
            if isinstance(encoded := await self._means.tokenize("encode", row, self._task.data), Fault):
                raise FaultError(encoded)
            group = structs.replace(group, prompt=encoded[0], prompt_tokens=encoded[1])
            if (length := len(group.prompt_tokens)) > self._task.longest_prompt(self._context.facts.context_length):
                return structs.replace(group, prompt_tokens=[], filtered=f"too long: {length}"), Verdict("too long")
            completions = await self._complete_all(place, group, row)
            ruling = await self._filter(group, row, completions)
        except FaultError as error:
            if error.fault.kind != "sample":
                raise
            fault = structs.replace(error.fault, cause=f"{where(row.file, row.line)}: {error.fault.cause}")
            fault = fault if fault.role else fault.of(self._means.shell.identity)
            return structs.replace(group, set_aside=fault), Verdict("set aside", fault=fault)
        group = structs.replace(group, completions=completions, filtered=None if ruling.keep else ruling.reason)
        return group, Verdict(
            "kept" if ruling.keep else "spare" if ruling.keep_when_insufficient else "filtered",
            group.rewards,
            [len(completion.tokens) for completion in completions],
            sum(completion.status is Status.TRUNCATED for completion in completions),
            _parts(completions),
        )

    async def _complete_all(self, place: int, group: Group, row: Row) -> list[Completion]:
        """One sample's failure does not cut its neighbours short, so a mended run need not ask for them again."""

        async def one(number: int) -> Completion | FaultError:
            try:
                completion = await self._complete(number, group, row)
                return completion if self._task.reward.group else (await self._score([completion], group, row))[0]
            except FaultError as error:
                if error.fault.kind != "sample":
                    raise
                return error

        size = self._task.rollout.n_samples_per_prompt
        async with asyncio.TaskGroup() as tasks:
            pending = [tasks.create_task(one(number)) for number in range(place * size, (place + 1) * size)]
        completions = []
        for task in pending:
            if isinstance(outcome := task.result(), FaultError):
                raise outcome
            completions.append(outcome)
        return await self._score(completions, group, row)

    async def _complete(self, number: int, group: Group, row: Row) -> Completion:
        assignment, config, means = self._assignment, self._task.rollout, self._means
        if (index := assignment.first_sample + number) in self._log.recorded:
            return self._log.recorded[index]

        async def respond(tokens: list[int], sampling: Sampling, salt: int = 0) -> Chunk:
            # The low bits are consecutive, so that a rollout fills the engine's lanes evenly.
            high = (int(checksum([str(self._context.seed).encode()]), 16) + salt) % 2**22
            seed = (high << 40) + assignment.first_seed + number
            return await means.sampler.respond(assignment.weights.digest, tokens, sampling, seed, group.index)

        if config.custom_generate_function:
            episode = Episode(self._task, self._blank(index, group, row), assignment.weights)
            completion = await means.episodes.play(episode, respond)
            if completion.prompt_tokens == group.prompt_tokens:
                completion = structs.replace(completion, prompt_tokens=None)
        else:
            result = await respond(group.prompt_tokens, Sampling.of(config))
            text = await means.tokenize("decode", result.tokens, config.skip_special_tokens)
            status = Status.COMPLETED if result.finish == "stop" else Status.TRUNCATED
            completion = Completion(index, assignment.weights, result.tokens, result.log_probs, status, text)
        await self._log.append([completion])
        return completion

    async def _score(self, completions: list[Completion], group: Group, row: Row) -> list[Completion]:
        if all(completion.reward is not None for completion in completions):
            return completions
        samples = [self._sample(completion, group, row) for completion in completions]
        scores = await self._means.judge.score(self._task.reward, samples)
        scored = [
            structs.replace(each, reward=score.reward, attributes=_unscored(each.attributes) | score.attributes)
            for each, score in zip(completions, scores, strict=True)
        ]
        await self._log.append(scored)
        self._means.shell.progress += 1
        return scored

    async def _filter(self, group: Group, row: Row, completions: list[Completion]) -> Ruling:
        config = self._task.rollout
        if config.filter_path:
            samples = [self._sample(completion, group, row) for completion in completions]
            return await self._means.judge.filter(config.filter_path, samples)
        if not config.dynamic_sampling_filter:
            return Ruling(keep=True)
        rewards = [completion.reward or 0.0 for completion in completions]
        varied = len(rewards) > 1 and statistics.stdev(rewards) > _SAME_REWARD
        return Ruling(varied, "equal rewards", config.dynamic_sampling_filter.endswith("fallback"))

    def _blank(self, index: int, group: Group, row: Row) -> Sample:
        metadata = row.metadata | ({"tools": row.tools} if row.tools else {})
        return Sample(index, group.index, group.prompt, "", row.label, metadata, evaluation=bool(self._task.name))

    def _sample(self, completion: Completion, group: Group, row: Row) -> Sample:
        """Always from what is stored, so that a restart changes nothing that a plug-in sees."""
        sample = self._blank(completion.index, group, row)
        sample.tokens = (completion.prompt_tokens or group.prompt_tokens) + completion.tokens
        sample.response, sample.response_length = completion.text, len(completion.tokens)
        sample.rollout_log_probs, sample.loss_mask = completion.log_probs or None, completion.loss_mask
        sample.status, sample.reward = completion.status, completion.reward
        vars(sample).update({name: attributes.unpack(value) for name, value in completion.attributes.items()})
        return sample


def _unscored(packed: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in packed.items() if name != "reward"}


def _parts(completions: list[Completion]) -> dict[str, float]:
    numbers = collections.defaultdict(list)
    for completion in completions:
        for name, value in completion.attributes.get("reward", {}).items():
            if isinstance(value, int | float) and abs(value) < 1e30:
                numbers[name].append(value)
    return {name: statistics.fmean(values) for name, values in numbers.items()}
