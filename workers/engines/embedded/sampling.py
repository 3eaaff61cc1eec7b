"""Choosing a token. The noise is a function of the request's seed and the token's position, and of nothing else."""

import torch
import xxhash

from health.faults import Fault, FaultError


def noise(seed: int, position: int) -> float:
    """Uniform in [0, 1)."""
    return (xxhash.xxh3_64_intdigest(f"{seed}/{position}".encode()) >> 11) / 2**53


def sample(logits: torch.Tensor, temperature: float, seed: int, position: int) -> tuple[int, float]:
    """The token, and its log-probability after temperature. `logits` is one sequence's, on the CPU."""
    log_probs = torch.log_softmax(logits / temperature, dim=0)
    cumulative = log_probs.exp().cumsum(dim=0, dtype=torch.float64)
    if not (total := cumulative[-1].item()) > 0:
        advice = "Lower trainer.lr, and go back with `slime-run resume --from`."
        raise FaultError(Fault("numerical", "the model's logits are not finite", advice=advice))
    token = int(torch.searchsorted(cumulative, noise(seed, position) * total, right=True))
    return token, log_probs[token].item()
