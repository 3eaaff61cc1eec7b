"""Sharded state. A piece is a box within one of the model's tensors, and its key says which: `name@row,column`.

A whole tensor is a piece under its plain name. So any layout can be filled from any other.
"""

import collections
import math
from collections.abc import Iterable, Iterator

import torch
from safetensors import safe_open

from workers.models.weights import Tensors

Corner = tuple[int, ...]


def key_of(name: str, corner: Corner) -> str:
    return f"{name}@{','.join(map(str, corner))}"


def name_of(key: str) -> str:
    return key.partition("@")[0]


def corner_of(key: str, dimensions: int) -> Corner:
    return tuple(map(int, key.partition("@")[2].split(","))) if "@" in key else (0,) * dimensions


@torch.no_grad()
def copy_overlap(target_key: str, target: torch.Tensor, source_key: str, source: torch.Tensor) -> int:
    """Copies what two pieces of one tensor have in common. Returns the number of elements."""
    for axis, (ours, theirs) in enumerate(
        zip(*(corner_of(key, target.ndim) for key in (target_key, source_key)), strict=True)
    ):
        first, end = max(ours, theirs), min(ours + target.shape[axis], theirs + source.shape[axis])
        if first >= end:
            return 0
        target, source = (
            target.narrow(axis, first - ours, end - first),
            source.narrow(axis, first - theirs, end - first),
        )
    return target.copy_(source).numel()


def fill(targets: Tensors, sources: Iterable[tuple[str, torch.Tensor]]) -> None:
    wanted, copied = collections.defaultdict(list), collections.Counter[str]()
    for key in targets:
        wanted[name_of(key)].append(key)
    for source_key, source in sources:
        for key in wanted[name_of(source_key)]:
            copied[key] += copy_overlap(key, targets[key], source_key, source)
    if lacking := [key for key, target in targets.items() if copied[key] < target.numel()]:
        raise ValueError(f"the weights do not fit the model: they lack {name_of(lacking[0])}, or a part of it")


def read(paths: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """The files are mapped, so only what is copied is read."""
    for path in paths:
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.offset_keys())


def boxes(flat: torch.Tensor, offset: int, corner: Corner, shape: Corner) -> Iterator[tuple[Corner, torch.Tensor]]:
    """`flat` holds a box's elements from `offset` on, in row order. Yields views of it that are boxes themselves."""
    row = math.prod(shape[1:])
    while len(flat):
        index, within = divmod(offset, row)
        if within == 0 and len(flat) >= row:
            taken = len(flat) // row * row
            yield (corner[0] + index, *corner[1:]), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), row - within)
            for inner, view in boxes(flat[:taken], within, corner[1:], shape[1:]):
                yield (corner[0] + index, *inner), view[None]
        flat, offset = flat[taken:], offset + taken
