"""Asking the engines for a response, with a run's or a plug-in's sampling settings."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct
from tokenizers import Tokenizer

from health.config import Name, Natural, Positive
from workers.engines.messages import Chunk, Request
from workers.engines.router import Router
from workers.engines.stops import Stops
from workers.models.source import ModelFacts
from workers.rollout.config import RolloutConfig, TopK, TopP


class Sampling(Struct, frozen=True):
    """The names are SGLang's."""

    temperature: Positive
    top_p: TopP
    top_k: TopK
    max_new_tokens: Natural
    stop: Name | tuple[Name, ...] | None
    stop_token_ids: tuple[Natural, ...] | None

    @classmethod
    def of(cls, config: RolloutConfig) -> "Sampling":
        stops = config.stop or None, config.stop_token_ids or None
        return cls(config.temperature, config.top_p, config.top_k, config.max_response_len, *stops)

    @property
    def strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()


class Sampler:
    def __init__(self, router: Router, facts: ModelFacts, definition: Callable[[], Awaitable[str]]) -> None:
        """`definition` gives the tokenizer's."""
        self._router, self._facts, self._definition = router, facts, definition
        self._tokenizer: Tokenizer | None = None
        self._loading = asyncio.Lock()

    async def respond(self, weights: str, tokens: list[int], sampling: Sampling, seed: int, group: int) -> Chunk:
        if (room := min(sampling.max_new_tokens, self._facts.context_length - len(tokens))) <= 0:
            return Chunk(finish="length")
        request = Request(
            id=f"{seed:019d}",
            weights=weights,
            input_ids=tokens,
            max_new_tokens=room,
            temperature=sampling.temperature,
            seed=seed,
            stop_tokens=(*self._facts.stop_tokens, *(sampling.stop_token_ids or ())),
            top_p=sampling.top_p,
            top_k=sampling.top_k or -1,
        )
        stops = Stops(await self._load_tokenizer(), sampling.strings) if sampling.strings else None
        return await self._router.generate(request, group, stops)

    async def _load_tokenizer(self) -> Tokenizer:
        async with self._loading:
            self._tokenizer = self._tokenizer or Tokenizer.from_str(await self._definition())
            return self._tokenizer
