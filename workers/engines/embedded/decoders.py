"""Running a model so that a sequence's logits do not depend, in any bit, on what is run with it.

A kernel's rounding depends on the shapes that it is given, and on where in them a row lies. So a prompt is always
run alone; decoding always runs `LANES` rows, with a sequence always in the same row; and see `caches`.
"""

import copy
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import transformers

from workers.engines.embedded.caches import Cache, Tile
from workers.engines.messages import LANES
from workers.models import attention, linear
from workers.models.weights import empty_model

_ATTENTION = "slime_run_tiled"

Lanes = dict[int, tuple[Any, list[int]]]
"""Each lane's cache and tokens. The cache holds all but the last."""


class Decoder(Protocol):
    model: Any

    def prefill(self, tokens: list[int]) -> tuple[Any, torch.Tensor]:
        """The prompt's cache, and the logits that follow it."""

    def fork(self, cache: Any) -> Any:
        """A cache that one sequence may extend."""

    def decode(self, tiles: list[Lanes]) -> Iterator[dict[int, torch.Tensor]]:
        """Tile by tile, the logits that follow. It is given all that run, none in a later tile than before."""

    def release(self) -> None:
        """Frees what it keeps from one `decode` to the next."""


def make_decoder(config: Any, device: str) -> Decoder:
    return TiledDecoder(config, device) if attention.is_plain(config) else SerialDecoder(config, device)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    filling: Cache | None = None,
    tile: Tile | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if filling is not None:
        filling.layers.append(torch.cat([key, value]))
        return attention.causal(query, key, value, scaling, sliding_window), None
    assert tile is not None
    # The query heads that share a key head are run as if they were several positions of it.
    queries = query.reshape(LANES, key.shape[1], -1, query.shape[3]).contiguous()
    entries, scale = torch.stack([key[:, :, 0], value[:, :, 0]], dim=1), scaling or query.shape[3] ** -0.5
    output = tile.attend(module.layer_idx, queries, entries, scale, sliding_window)
    return output.reshape(LANES, 1, query.shape[1], -1), None


transformers.AttentionInterface.register(_ATTENTION, _attention)


class TiledDecoder:
    def __init__(self, config: Any, device: str) -> None:
        self.model = empty_model(config, device, attn_implementation=_ATTENTION)
        self._device = device
        self._tiles: list[Tile] = []
        if device == "cpu":
            linear.speed_up(self.model)

    def prefill(self, tokens: list[int]) -> tuple[Cache, torch.Tensor]:
        cache = Cache([])
        return cache, self._run([tokens], [list(range(len(tokens)))], filling=cache)[0]

    def fork(self, cache: Cache) -> Cache:
        return Cache(list(cache.layers))

    def decode(self, tiles: list[Lanes]) -> Iterator[dict[int, torch.Tensor]]:
        self._tiles = [*self._tiles, *(Tile() for _ in tiles)][: len(tiles)]
        for lanes, tile in zip(tiles, self._tiles, strict=True):
            rows = [lanes[lane][1] if lane in lanes else [0] for lane in range(LANES)]
            tile.prepare({lane: (cache, len(tokens) - 1) for lane, (cache, tokens) in lanes.items()})
            logits = self._run([row[-1:] for row in rows], [[len(row) - 1] for row in rows], tile=tile)
            yield {lane: logits[lane] for lane in lanes}

    def release(self) -> None:
        self._tiles = []

    def _run(self, tokens: list[list[int]], positions: list[list[int]], **caches: Any) -> torch.Tensor:
        output = self.model(
            input_ids=torch.tensor(tokens, device=self._device),
            position_ids=torch.tensor(positions, device=self._device),
            use_cache=False,
            logits_to_keep=1,
            **caches,
        )
        return output.logits[:, -1].cpu()


class SerialDecoder:
    """For any other model, such as one whose experts see a varying number of rows: one sequence at a time."""

    def __init__(self, config: Any, device: str) -> None:
        self.model = empty_model(config, device)
        self._device = device

    def prefill(self, tokens: list[int]) -> tuple[Any, torch.Tensor]:
        return self._run(tokens, None)

    def fork(self, cache: Any) -> Any:
        return copy.deepcopy(cache)

    def decode(self, tiles: list[Lanes]) -> Iterator[dict[int, torch.Tensor]]:
        for tile in tiles:  # A model that keeps no cache is given the whole sequence again.
            yield {lane: self._run(ids if kept is None else ids[-1:], kept)[1] for lane, (kept, ids) in tile.items()}

    def release(self) -> None:
        pass

    def _run(self, tokens: list[int], cache: Any) -> tuple[Any, torch.Tensor]:
        output = self.model(input_ids=torch.tensor([tokens], device=self._device), cache=cache, use_cache=True)
        return getattr(output, "cache", None), output.logits[0, -1].to("cpu", copy=True)
