"""The log-probabilities of the responses' tokens and their entropies, without ever holding all of their logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from workers.trainers.batching import Example

LOGITS_AT_ONCE = 2**27
_ROWS_IN_CACHE = 8


class Padded(NamedTuple):
    """Padding is on the right, where a causal model needs no mask."""

    inputs: torch.Tensor
    places: torch.Tensor
    """The positions that predict a response's tokens, counted through all the rows."""
    targets: torch.Tensor

    def predicting(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.flatten(0, 1).index_select(0, self.places)


def pad(batch: list[Example], device: str, multiple: int = 1) -> Padded:
    width = -(-(max(len(example.tokens) for example in batch) - 1) // multiple) * multiple
    inputs = [example.tokens[:-1] + [0] * (width + 1 - len(example.tokens)) for example in batch]
    places, targets = list[int](), list[int]()
    for row, example in enumerate(batch):
        places += (row * width + place - 1 for place in example.places)
        targets += (example.tokens[place] for place in example.places)
    return Padded(*(torch.tensor(values, device=device) for values in (inputs, places, targets)))


def cooled(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def scores_of(logits: torch.Tensor, targets: torch.Tensor, *, entropy_grad: bool) -> torch.Tensor:
    """For each row: its target's log-probability, and its entropy."""
    if logits.is_cpu and not entropy_grad and len(logits) > _ROWS_IN_CACHE:
        return _Scores.apply(logits, targets)
    log_probs = logits.log_softmax(dim=1)
    every = log_probs if entropy_grad else log_probs.detach()
    entropy = -torch.linalg.vecdot(every.exp(), every.clamp(min=-1e4))  # A model may rule tokens out.
    return torch.stack([log_probs.gather(1, targets.unsqueeze(1)).squeeze(1), entropy], dim=1)


class _Scores(torch.autograd.Function):
    """A few rows at a time, with one tensor of the logits' size in place of six."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(logits, targets)
        parts = zip(logits.split(_ROWS_IN_CACHE), targets.split(_ROWS_IN_CACHE), strict=True)
        return torch.cat([scores_of(*part, entropy_grad=False) for part in parts])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, targets = context.saved_tensors
        weights = gradient[:, :1]
        return logits.softmax(dim=1).mul_(-weights).scatter_add_(1, targets.unsqueeze(1), weights), None


def in_chunks(
    score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    targets: torch.Tensor,
    vocabulary: int,
) -> torch.Tensor:
    """`score(hidden, targets)`, a few rows at a time. Their logits are computed again in the backward pass."""
    rows = max(1, LOGITS_AT_ONCE // vocabulary)
    if len(hidden) <= rows:
        return score(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
