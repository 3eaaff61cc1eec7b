"""Running a model so that a sequence's logits do not depend, in any bit, on what is run with it.

A kernel's rounding depends on the shapes that it is given, and on where in them a row lies. So a prompt is always
run alone; decoding always runs `LANES` rows, with a sequence always in the same row; and attention is per sequence.
"""

import copy
from typing import Any, Protocol

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from workers.engines.messages import LANES
from workers.models import attention, linear
from workers.models.weights import empty_model

_ATTENTION = "slime_run_tiled"
_GROWTH = 128


class Decoder(Protocol):
    model: Any

    def prefill(self, tokens: list[int]) -> tuple[Any, torch.Tensor]:
        """The prompt's cache, and the logits that follow it."""

    def fork(self, cache: Any) -> Any:
        """A cache that one sequence may extend."""

    def decode(self, tile: dict[int, tuple[Any, list[int]]]) -> dict[int, torch.Tensor]:
        """The logits that follow each lane's tokens, of which its cache holds all but the last."""


def make_decoder(config: Any, device: str) -> Decoder:
    return TiledDecoder(config, device) if attention.is_plain(config) else SerialDecoder(config, device)


class _Cache:
    """One sequence's keys and values: for each layer, a tensor of [2, heads, positions, size]."""

    def __init__(self, layers: list[torch.Tensor]) -> None:
        self.layers = layers

    def append(self, layer: int, position: int, entry: torch.Tensor) -> torch.Tensor:
        held = self.layers[layer]
        if position == held.shape[2]:  # A prompt's tensors are exactly full, so the shared ones are never written.
            held = self.layers[layer] = torch.nn.functional.pad(held, (0, 0, 0, _GROWTH))
        held[:, :, position] = entry
        return held


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    filling: _Cache | None = None,
    lanes: dict[int, tuple[_Cache, int]] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if filling is not None:
        filling.layers.append(torch.cat([key, value]))
        return attention.causal(query, key, value, scaling, sliding_window), None
    assert lanes is not None
    # The query heads that share a key head are run as if they were several positions of it.
    queries = query.reshape(LANES, 1, key.shape[1], -1, query.shape[3])
    entries, output = torch.stack([key[:, :, 0], value[:, :, 0]], dim=1), torch.zeros_like(queries)
    for lane, (cache, position) in lanes.items():
        first = max(0, position + 1 - sliding_window) if sliding_window else 0
        held = cache.append(module.layer_idx, position, entries[lane])[:, :, first : position + 1]
        output[lane] = scaled_dot_product_attention(queries[lane], held[:1], held[1:], scale=scaling)
    return output.reshape(LANES, 1, query.shape[1], -1), None


transformers.AttentionInterface.register(_ATTENTION, _attention)


class TiledDecoder:
    def __init__(self, config: Any, device: str) -> None:
        self.model = empty_model(config, device, attn_implementation=_ATTENTION)
        self._device = device
        if device == "cpu":
            linear.speed_up(self.model)

    def prefill(self, tokens: list[int]) -> tuple[_Cache, torch.Tensor]:
        cache = _Cache([])
        return cache, self._run([tokens], [list(range(len(tokens)))], filling=cache)[0]

    def fork(self, cache: _Cache) -> _Cache:
        return _Cache(list(cache.layers))

    def decode(self, tile: dict[int, tuple[_Cache, list[int]]]) -> dict[int, torch.Tensor]:
        rows = [tile[lane][1] if lane in tile else [0] for lane in range(LANES)]
        lanes = {lane: (cache, len(tokens) - 1) for lane, (cache, tokens) in tile.items()}
        logits = self._run([row[-1:] for row in rows], [[len(row) - 1] for row in rows], lanes=lanes)
        return {lane: logits[lane] for lane in tile}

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

    def decode(self, tile: dict[int, tuple[Any, list[int]]]) -> dict[int, torch.Tensor]:
        # A model that keeps no cache is given the whole sequence again.
        return {lane: self._run(ids if kept is None else ids[-1:], kept)[1] for lane, (kept, ids) in tile.items()}

    def _run(self, tokens: list[int], cache: Any) -> tuple[Any, torch.Tensor]:
        output = self.model(input_ids=torch.tensor([tokens], device=self._device), cache=cache, use_cache=True)
        return getattr(output, "cache", None), output.logits[0, -1].to("cpu", copy=True)
