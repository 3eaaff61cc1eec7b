"""From the ranks' pieces to one safetensors file of the whole model, one tensor at a time."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from workers.forking.inside import owner
from workers.models import pieces, weights
from workers.models.weights import Tensors
from workers.trainers.group import ProcessGroup
from workers.trainers.messages import Form


def write_whole_model(
    descriptor: int, own: Tensors, architecture: Any, form: Form, group: ProcessGroup, device: str
) -> None:
    """Every rank calls it, and rank 0 writes."""
    model, dtype = weights.empty_model(architecture, "meta"), getattr(torch, form.dtype)
    shapes = {n: t.to(dtype) if t.is_floating_point() else t for n, t in weights.tensors_of(model).items()}

    def named(tensors: Tensors) -> Tensors:
        """Other engines want the tensors as a Hugging Face folder stores them, such as one for each expert."""
        return revert_weight_conversion(model, tensors) if form.foreign else tensors

    file = weights.map_file(descriptor, named(shapes)) if group.rank == 0 else {}
    for name, whole in _gather(own, shapes, group, device):
        for stored, tensor in named({name: whole}).items():
            file[stored].copy_(tensor)


def _gather(own: Tensors, shapes: Tensors, group: ProcessGroup, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each whole tensor on rank 0, and nothing on the others."""
    holders = collections.defaultdict[str, dict[int, dict[str, torch.Size]]](dict)
    seen = set()
    for rank, held in enumerate(group.everyones({key: tensor.shape for key, tensor in own.items()})):
        for key, shape in held.items():
            if (key, shape) not in seen:
                seen.add((key, shape))
                holders[pieces.name_of(key)].setdefault(rank, {})[key] = shape
    for name, like in owner.counting(shapes.items()):
        found: list[tuple[str, torch.Tensor]] = []
        for rank, held in holders[name].items():
            if rank == group.rank == 0:
                found += [(key, own[key]) for key in held]
            elif rank == group.rank:
                group.to_first(torch.cat([own[key].to(like.dtype).flatten() for key in held]), rank)
            elif group.rank == 0:
                sizes = [math.prod(shape) for shape in held.values()]
                group.to_first(flat := torch.empty(sum(sizes), dtype=like.dtype, device=device), rank)
                found += [(key, part.view(held[key])) for key, part in zip(held, flat.split(sizes), strict=True)]
        if group.rank == 0:
            pieces.fill({name: (whole := torch.empty_like(like, device=device))}, found)
            yield name, whole
