"""From a batch's rewards to its samples' advantages."""

import math
import statistics

from workers.samples import Group
from workers.trainers.config import TrainerConfig


def advantages(groups: list[Group], config: TrainerConfig) -> list[float]:
    """One for each completion, in order."""
    values = [value for group in groups for value in within_group(group.rewards, config)]
    if config.normalize_advantages or config.advantage_estimator == "reinforce_plus_plus_baseline":
        return whitened(values, [len(each.trainable) for group in groups for each in group.completions])
    return values


def within_group(rewards: list[float], config: TrainerConfig) -> list[float]:
    if not config.rewards_normalization:
        return rewards
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    scaled = config.grpo_std_normalization and config.advantage_estimator != "reinforce_plus_plus_baseline"
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) + 1e-6 if scaled else 1.0
    return [(reward - mean) / spread for reward in rewards]


def whitened(values: list[float], tokens: list[int]) -> list[float]:
    """To a mean of 0 and a variance of 1 over the batch's tokens."""
    if (total := sum(tokens)) < 2:
        return [0.0] * len(values)
    mean = statistics.fmean(values, tokens)
    variance = statistics.fmean([(value - mean) ** 2 for value in values], tokens) * total / (total - 1)
    return [(value - mean) / math.sqrt(variance + 1e-8) for value in values]
