"""Keys and values, and attention over them in shapes that no other sequence has a say in.

A sequence's first positions lie in its lane of a tile's blocks, where one product serves every lane. A block that it
has not reached adds exact zeros. From `_TILED` on it has tensors of its own, so that a tile's memory is bounded.
"""

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from workers.engines.messages import LANES

_BLOCK, _TILED, _GROWTH = 64, 384, 128


class Cache:
    """One sequence's."""

    def __init__(self, layers: list[torch.Tensor]) -> None:
        self.layers = layers
        """For each layer, a tensor of [2, heads, positions, size]; or none while it sits in a tile."""
        self.tile: Tile | None = None

    def append(self, layer: int, position: int, entry: torch.Tensor) -> torch.Tensor:
        held = self.layers[layer]
        if position == held.shape[2]:  # A prompt's tensors are exactly full, so the shared ones are never written.
            held = self.layers[layer] = pad(held, (0, 0, 0, _GROWTH))
        held[:, :, position] = entry
        return held

    def take_out(self, lane: int, length: int) -> torch.Tensor:
        """As [layers, 2, heads, positions, size]."""
        if self.tile is None:
            return torch.stack(self.layers)
        return torch.cat([block[:, :, lane] for block in self.tile.blocks], dim=3)[:, :, :, :length]


class Tile:
    def __init__(self) -> None:
        self.blocks: list[torch.Tensor] = []
        """Each of [layers, 2, lanes, heads, positions, size]."""

    def prepare(self, lanes: dict[int, tuple[Cache, int]]) -> None:
        """Before a step, with each lane's position. One that comes from another tile must still be whole there."""
        self._apart = {lane: own for lane, own in lanes.items() if own[1] >= _TILED}
        seated = {lane: position for lane, (_, position) in lanes.items() if position < _TILED}
        for lane, (cache, position) in lanes.items():
            if lane in self._apart and cache.tile:
                cache.layers, cache.tile = list(cache.take_out(lane, position)), None
            elif lane in seated and cache.tile is not self:
                self._seat(lane, cache.take_out(lane, position))
                cache.layers, cache.tile = [], self
        needed = max(seated.values(), default=-1) // _BLOCK + 1
        del self.blocks[needed:]
        self.blocks += (torch.zeros_like(self.blocks[0]) for _ in range(needed - len(self.blocks)))
        if seated:
            self._positions = torch.tensor([seated.get(lane, 0) for lane in range(LANES)], device=self.blocks[0].device)
            self._hidden: dict[int | None, tuple[torch.Tensor, ...]] = {}
            self._writes = []
            for number in {position // _BLOCK for position in seated.values()}:
                own = self._positions.new_tensor([lane for lane, at in seated.items() if at // _BLOCK == number])
                self._writes.append((self.blocks[number], own, self._positions[own] % _BLOCK))

    def attend(
        self, layer: int, queries: torch.Tensor, entries: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        """`queries` is [lanes, key heads, their query heads, size], and `entries` is [lanes, 2, key heads, size]."""
        output = self._together(layer, queries * scale, entries, window) if self.blocks else torch.zeros_like(queries)
        for lane, (cache, position) in self._apart.items():
            first = max(0, position + 1 - window) if window else 0
            held = cache.append(layer, position, entries[lane])[:, :, first : position + 1]
            output[lane] = scaled_dot_product_attention(queries[lane][None], held[:1], held[1:], scale=scale)[0]
        return output

    def _seat(self, lane: int, held: torch.Tensor) -> None:
        layers, _, heads, length, size = held.shape
        while len(self.blocks) * _BLOCK <= length:
            self.blocks.append(held.new_zeros(layers, 2, LANES, heads, _BLOCK, size))
        for block, part in zip(self.blocks, held.split(_BLOCK, dim=3), strict=False):
            block[:, :, lane, :, : part.shape[3]] = part  # What lies beyond is finite, and gets no weight.

    def _together(self, layer: int, queries: torch.Tensor, entries: torch.Tensor, window: int | None) -> torch.Tensor:
        for block, lanes, places in self._writes:
            block[layer][:, lanes, :, places] = entries[lanes]
        if window not in self._hidden:
            age = self._positions[:, None, None, None] - torch.arange(len(self.blocks) * _BLOCK, device=queries.device)
            self._hidden[window] = ((age < 0) | (age >= (window or _TILED))).split(_BLOCK, dim=3)
        scores = [
            (queries @ block[layer, 0].transpose(2, 3)).masked_fill_(hidden, -torch.inf)
            for block, hidden in zip(self.blocks, self._hidden[window], strict=True)
        ]
        top = torch.cat(scores, dim=3).amax(dim=3, keepdim=True)
        output, total = torch.zeros_like(queries), torch.zeros_like(top)
        for block, own in zip(self.blocks, scores, strict=True):
            total += own.sub_(top).exp_().sum(dim=3, keepdim=True)
            output += own @ block[layer, 1]
        return output.div_(total)
