"""Choosing a token. The noise is a function of the request's seed and the token's position, and of nothing else."""

import math

import torch
import xxhash

from health.faults import Fault, FaultError
from workers.engines.messages import Request

_FIRST_GUESS = 64


def noise(seed: int, position: int) -> float:
    """Uniform in [0, 1)."""
    return (xxhash.xxh3_64_intdigest(f"{seed}/{position}".encode()) >> 11) / 2**53


def sample(logits: torch.Tensor, request: Request, position: int) -> tuple[int, float]:
    """The token, and its log-probability after temperature alone. `logits` is one sequence's, on the CPU."""
    probs = torch.softmax(logits if request.temperature == 1 else logits / request.temperature, dim=0)
    cumulative = truncated(probs, request.top_k, request.top_p).cumsum(dim=0, dtype=torch.float64)
    if not (total := cumulative[-1].item()) > 0:
        advice = "Lower trainer.lr, and go back with `slime-run resume --from`."
        raise FaultError(Fault("numerical", "the model's logits are not finite", advice=advice))
    token = int(torch.searchsorted(cumulative, noise(request.seed, position) * total, right=True))
    return token, math.log(probs[token].item())


def truncated(probs: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    """Zero but for the top k, and of those the fewest that have `top_p` of their mass. Ties with the last stay."""
    if top_k <= 0 and top_p == 1:
        return probs
    top = probs.topk(min(len(probs), top_k if top_k > 0 else _FIRST_GUESS)).values.double()
    wanted = top_p * (top if top_k > 0 else probs).sum(dtype=torch.float64)
    while top_k <= 0 and top.sum() < wanted and len(top) < len(probs):  # Sorting them all would cost far more.
        top = probs.topk(min(len(probs), 8 * len(top))).values.double()
    last = min(len(top) - 1, int(torch.searchsorted(top.cumsum(0), wanted)))
    return probs * (probs >= top[last].float())
