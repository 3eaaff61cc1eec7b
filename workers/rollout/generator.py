"""A generator process: runs a user's `generate` for many samples at once. Its actor speaks to the engines for it."""

import asyncio
import contextvars
import inspect
import itertools
import socket
from typing import Any

import msgspec
from msgspec import Struct, structs

from health.diagnosis import of_exception
from workers import attributes, plugins
from workers.engines.messages import Chunk
from workers.forking import wire
from workers.forking.inside import owner
from workers.models.source import ModelFacts
from workers.rewards.scorer import to_score
from workers.rollout.messages import Task
from workers.rollout.sampler import Sampling
from workers.samples import Completion, Sample, Status, WeightVersion

_OF_THE_TEXT = ("skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens")
_NEUTRAL = {"n": 1, "min_p": 0, "min_new_tokens": 0, "repetition_penalty": 1, "ignore_eos": False}
_NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0}


class Episode(Struct, frozen=True):
    task: Task
    sample: Sample
    weights: WeightVersion


_CURRENT = contextvars.ContextVar[tuple[int, Episode]]("episode")


class Generator:
    """It is sent ("begin", key, episode), ("answer", number, chunk) and ("cancel", key, None).

    It sends (key, "ask", (number, tokens, sampling)), and last (key, "done", completion) or (key, "failed", fault).
    """

    def __init__(self, host: plugins.Host, facts: ModelFacts, needs_log_probs: bool, first: str | None) -> None:
        self._plugins, self._facts, self._needs_log_probs = plugins.Plugins(host), facts, needs_log_probs
        self._plugins.args.generate, self._tokenizer = self._generate, self._plugins.args.tokenizer
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._questions: dict[int, asyncio.Future[Chunk]] = {}
        self._numbers = itertools.count()
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        self._loop = loop
        if first:
            self._plugins.load(first)

    def serve(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=owner.descriptors[0]))
        while message := await wire.read(reader):
            match message:
                case ("begin", key, episode):
                    self._tasks[key] = asyncio.create_task(self._run(key, episode))
                    await asyncio.sleep(0)  # A task that is cancelled before it has begun would say nothing.
                case ("answer", number, chunk) if number in self._questions and not self._questions[number].done():
                    self._questions[number].set_result(chunk)
                case ("cancel", key, _) if key in self._tasks:
                    self._tasks[key].cancel()

    async def _run(self, key: int, episode: Episode) -> None:
        _CURRENT.set((key, episode))
        try:
            self._writer.write(wire.frame((key, "done", await self._play(episode))))
        except BaseException as error:  # A plug-in may call sys.exit.
            fault = of_exception(error)
            if not isinstance(error, asyncio.CancelledError):
                print(fault.evidence)
            self._writer.write(wire.frame((key, "failed", fault)))
        finally:
            del self._tasks[key]

    async def _play(self, episode: Episode) -> Completion:
        sample, config = episode.sample, episode.task.rollout
        index, before = sample.index, attributes.of(sample)
        function = self._plugins.load(config.custom_generate_function or "")
        options = {"evaluation": sample.evaluation} if "evaluation" in inspect.signature(function).parameters else {}
        sample = await function(self._plugins.args, sample, _defaults(episode.task), **options)
        if not isinstance(sample, Sample):
            raise TypeError(f"it must return the one sample that it was given, not a {type(sample).__name__}")
        completion = self._completion(index, sample, episode.weights)
        reward, sample.reward = sample.reward, None
        changed = attributes.changes(attributes.of(sample), before)
        if reward is not None and not episode.task.reward.group:
            score = to_score(reward, episode.task.reward, changed)
            return structs.replace(completion, reward=score.reward, attributes=score.attributes)
        if reward is not None:  # The group's reward will see it, and replace it.
            changed["reward"] = attributes.pack(reward)
        return structs.replace(completion, attributes=changed)

    def _completion(self, index: int, sample: Sample, weights: WeightVersion) -> Completion:
        tokens, length = self._checked(sample.tokens, "sample.tokens"), int(sample.response_length)
        if (status := Status(getattr(sample.status, "value", sample.status))) == Status.ABORTED:
            raise ValueError("it gave the sample the status aborted")
        if not 0 <= length < len(tokens):
            raise ValueError(f"sample.tokens has {len(tokens)}: too few for a prompt and a response of {length}")
        if len(tokens) > self._facts.context_length:
            raise ValueError(f"sample.tokens has {len(tokens)}, and the context is {self._facts.context_length}")
        mask = None if sample.loss_mask is None else [int(on) for on in sample.loss_mask]
        log_probs = [] if sample.rollout_log_probs is None else [float(value) for value in sample.rollout_log_probs]
        if mask is not None and (len(mask) != length or list(sample.loss_mask or ()) != mask or set(mask) - {0, 1}):
            raise ValueError(f"sample.loss_mask must have a 0 or a 1 for each of the response's {length} tokens")
        if (log_probs or (self._needs_log_probs and not sample.evaluation)) and len(log_probs) != length:
            raise ValueError(f"sample.rollout_log_probs has {len(log_probs)}, for a response of {length} tokens")
        if not all(abs(value) < 1e30 for value in log_probs) or not isinstance(sample.response, str):
            raise ValueError("sample.rollout_log_probs must be finite, and sample.response text")
        status, cut = Status.COMPLETED if status == Status.PENDING else status, len(tokens) - length
        text = attributes.pack(sample.response)
        return Completion(index, weights, tokens[cut:], log_probs, status, text, None, mask, tokens[:cut])

    async def _generate(self, payload: dict[str, Any]) -> dict[str, Any]:
        """`args.generate`: the request and the reply of SGLang's /generate."""
        from workers.models.text import decode

        key, episode = _CURRENT.get()
        params = _defaults(episode.task) | (payload.get("sampling_params") or {})
        unknown = payload.keys() - {"input_ids", "text", "sampling_params", "return_logprob"}
        unknown |= {n for n, value in params.items() if value is not None and _NEUTRAL.get(n, ...) != value}
        if unknown := unknown - {*Sampling.__struct_fields__, *_OF_THE_TEXT}:
            raise ValueError(f"args.generate does not support {', '.join(sorted(unknown))}")
        params |= {"temperature": 1.0, "top_k": 1} if params["temperature"] == 0 else {}
        sampling = msgspec.convert(
            {name: attributes.unpack(attributes.pack(params[name])) for name in Sampling.__struct_fields__}, Sampling
        )
        if (tokens := payload.get("input_ids")) is None:
            tokens = self._tokenizer.encode(payload["text"], add_special_tokens=False)
        tokens, number = self._checked(tokens, "input_ids"), next(self._numbers)
        self._questions[number] = answer = self._loop.create_future()
        self._writer.write(wire.frame((key, "ask", (number, tokens, sampling))))
        try:
            chunk = await answer
        finally:
            del self._questions[number]
        text = decode(self._tokenizer, chunk.tokens, params["skip_special_tokens"])
        found = [(text.index(string), string) for string in sampling.strings if string in text]
        ending: dict[str, Any] = {"type": chunk.finish}
        if chunk.finish == "stop":
            ending["matched"] = min(found)[1] if found else chunk.tokens[-1]
        return {
            "text": text[: min(found)[0]] if found and not params["no_stop_trim"] else text,
            "output_ids": chunk.tokens,
            "meta_info": {
                "finish_reason": ending,
                "output_token_logprobs": [[*pair, None] for pair in zip(chunk.log_probs, chunk.tokens, strict=True)],
                "prompt_tokens": len(tokens),
                "completion_tokens": len(chunk.tokens),
                "weight_version": episode.weights.digest,
            },
        }

    def _checked(self, tokens: Any, name: str) -> list[int]:
        numbers = [int(token) for token in tokens]
        if not numbers or not 0 <= min(numbers) <= max(numbers) < self._facts.vocabulary:
            raise ValueError(f"{name} must hold at least one token, and only those that the model has")
        return numbers


def _defaults(task: Task) -> dict[str, Any]:
    sampling = Sampling.of(task.rollout)
    lists = {"stop": list(sampling.strings) or None, "stop_token_ids": list(sampling.stop_token_ids or ()) or None}
    text = dict(zip(_OF_THE_TEXT, (task.rollout.skip_special_tokens, True, False), strict=True))
    return structs.asdict(sampling) | lists | text
