"""A micro-batch as a tree of tokens: what its examples begin with alike is run once, and no padding is run.

Only attention sees the examples apart. It gathers them from the tree, and hands each token's result back to it.
"""

from typing import Any

import torch
import transformers

from workers.models import attention
from workers.trainers.batching import Example, in_common
from workers.trainers.log_probs import Padded

ATTENTION = "slime_run_shared"


class Tree:
    def __init__(self, batch: list[Example], device: str) -> None:
        width = max(len(example.tokens) for example in batch) - 1
        tokens, homes, rows, places, targets = list[int](), list[int](), list[list[int]](), list[int](), list[int]()
        for row, example in enumerate(batch):
            shared, own = in_common(batch[row - 1], example) if row else 0, example.tokens[:-1]
            path = [*(rows[-1][:shared] if row else ()), *range(len(tokens), len(tokens) + len(own) - shared)]
            tokens += own[shared:]
            homes += range(row * width + shared, row * width + len(own))
            rows.append(path + [0] * (width - len(path)))
            places += (path[place - 1] for place in example.places)
            targets += (example.tokens[place] for place in example.places)
        self.flat = Padded(*(torch.tensor(values, device=device) for values in ([tokens], places, targets)))
        self.rows, self.homes = torch.tensor(rows, device=device), torch.tensor(homes, device=device)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"position_ids": self.homes[None] % self.rows.shape[1], "tree": self}


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    tree: Tree | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if tree is None:
        return attention.causal(query, key, value, scaling, sliding_window), None
    query, key, value = (
        each[0].transpose(0, 1).index_select(0, tree.rows.flatten()).unflatten(0, tree.rows.shape).transpose(1, 2)
        for each in (query, key, value)
    )
    output = attention.causal(query, key, value, scaling, sliding_window)
    return output.flatten(0, 1).index_select(0, tree.homes)[None], None


transformers.AttentionInterface.register(ATTENTION, _attention)
