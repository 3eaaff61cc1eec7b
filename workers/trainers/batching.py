"""From groups to each rank's micro-batches."""

import statistics
from typing import NamedTuple

from workers.samples import Group


class Example(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    """The engine's, for the response: the last `len(log_probs)` tokens."""
    advantage: float


def advantages(rewards: list[float]) -> list[float]:
    """GRPO's: the distance from the group's mean, in sample standard deviations."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def examples(groups: list[Group]) -> list[Example]:
    return [
        Example(group.prompt_tokens + completion.tokens, completion.log_probs, advantage)
        for group in groups
        for completion, advantage in zip(group.completions, advantages(group.rewards), strict=True)
    ]


FILLER = Example([0, 0], [0.0], 0.0)
"""For a rank that has to take part in the others' collectives."""


def micro_batches(batch: list[Example], replicas: int, max_tokens: int) -> list[list[list[Example]]]:
    """Each replica's. Longest first, each within `max_tokens` with its padding, unless one example alone is longer.

    An example with no advantage adds nothing to the loss or the gradient, and is left out.
    """
    loads, shares = [0] * replicas, [list[list[Example]]() for _ in range(replicas)]
    for example in sorted((e for e in batch if e.advantage), key=lambda e: -len(e.tokens)):
        lightest = loads.index(min(loads))
        loads[lightest] += len(example.tokens)
        share = shares[lightest]
        if not share or (len(share[-1]) + 1) * len(share[-1][0].tokens) > max_tokens:
            share.append([])
        share[-1].append(example)
    return shares
