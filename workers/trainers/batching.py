"""From groups to each step's examples, and from those to each rank's micro-batches."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from workers.samples import Group
from workers.trainers.advantages import advantages
from workers.trainers.config import TrainerConfig

_PADDING = 3
"""How many times the budget a tree's examples may fill, side by side."""


class Example(NamedTuple):
    tokens: list[int]
    places: Sequence[int]
    """Where in `tokens` those lie that the loss is on."""
    log_probs: list[float]
    """The engine's, for those. NaN if a plug-in gave none."""
    advantage: float


def probe_example(tokens: list[int]) -> Example:
    """One in which every token that follows another is scored."""
    return Example(tokens, range(1, len(tokens)), [0.0] * (len(tokens) - 1), 0.0)


FILLER = probe_example([0, 0])
"""For a rank that has to take part in the others' collectives. It has no weight."""


def steps(groups: list[Group], config: TrainerConfig) -> list[list[Example]]:
    """The batch, cut in prompt order."""
    batch, count = [], config.num_steps_per_rollout
    pairs = [(group, completion) for group in groups for completion in group.completions]
    for (group, completion), advantage in zip(pairs, advantages(groups, config), strict=True):
        prompt, trainable = completion.prompt_tokens or group.prompt_tokens, completion.trainable
        sampled = [completion.log_probs[place] if completion.log_probs else math.nan for place in trainable]
        tokens = prompt + completion.tokens[: trainable[-1] + 1 if trainable else 0]
        batch.append(Example(tokens, [len(prompt) + place for place in trainable], sampled, advantage))
    return [batch[len(batch) * step // count : len(batch) * (step + 1) // count] for step in range(count)]


def with_a_gradient(batch: list[Example], config: TrainerConfig) -> list[Example]:
    """The others add nothing to the loss, and need not be run."""
    regularised = config.kl_loss_coef or config.entropy_coef
    return [example for example in batch if example.places and (example.advantage or regularised)]


def divisor(batch: list[Example], config: TrainerConfig) -> int:
    """What the loss is averaged over."""
    return max(1, sum(len(example.places) for example in batch) if config.calculate_per_token_loss else len(batch))


def micro_batches(batch: list[Example], replicas: int, max_tokens: int) -> list[list[list[Example]]]:
    """Each replica's. Longest first, each within `max_tokens` with its padding, unless one example alone is longer."""
    loads, shares = [0] * replicas, [list[list[Example]]() for _ in range(replicas)]
    for example in sorted(batch, key=lambda example: -len(example.tokens)):
        lightest = loads.index(min(loads))
        loads[lightest] += len(example.tokens)
        share = shares[lightest]
        if not share or (len(share[-1]) + 1) * len(share[-1][0].tokens) > max_tokens:
            share.append([])
        share[-1].append(example)
    return shares


def in_common(first: Example, second: Example) -> int:
    """How many of the tokens that are run they begin with alike."""
    return sum(itertools.takewhile(bool, map(operator.eq, first.tokens[:-1], second.tokens[:-1])))


def trees(batch: list[Example], replicas: int, max_tokens: int) -> list[list[list[Example]]]:
    """As `micro_batches`, where tokens that an example has in common with the one before it cost nothing."""
    ordered = sorted(batch, key=lambda example: example.tokens)
    shared = [0, *itertools.starmap(in_common, itertools.pairwise(ordered))]
    costs = [len(example.tokens) - common for example, common in zip(ordered, shared, strict=False)]
    shares, spent, whole, size, width = [list[list[Example]]() for _ in range(replicas)], 0, sum(costs), 0, 0
    for example, cost in zip(ordered, costs, strict=True):
        share, length = shares[(2 * spent + cost) * replicas // (2 * whole)], len(example.tokens)
        spent, size, width = spent + cost, size + cost, max(width, length)
        if not share or size > max_tokens or (len(share[-1]) + 1) * width > _PADDING * max_tokens:
            share.append([])
            size = width = length
        share[-1].append(example)
    return shares
