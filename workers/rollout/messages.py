"""What rollout actors are asked, and what they answer."""

from typing import Literal

from msgspec import Struct

from health.faults import Fault
from workers import plugins
from workers.data.config import DataConfig
from workers.rewards.config import RewardConfig
from workers.rollout.config import RolloutConfig
from workers.samples import WeightVersion


class Task(Struct, frozen=True):
    """A set of prompts, and how responses to them are sampled and scored."""

    name: str
    """An evaluation set's. Training has none."""
    data: DataConfig
    rollout: RolloutConfig
    reward: RewardConfig

    def longest_prompt(self, context_length: int) -> int:
        return min(self.data.max_prompt_len or context_length, context_length - 1)


class RolloutSetup(Struct, frozen=True):
    training: Task
    host: plugins.Host
    needs_log_probs: bool


class Assignment(Struct, frozen=True):
    """A rollout, or the evaluation of one set. The actors take its prompts in turn."""

    task: Task
    digest: str
    """The prompts'."""
    prefix: str
    """Of its files' names."""
    weights: WeightVersion
    start: int
    """The first prompt's position."""
    first_group: int
    first_sample: int
    first_seed: int


class Verdict(Struct, frozen=True):
    """How one prompt turned out. A `spare` is filtered, unless the batch would then be short."""

    outcome: Literal["kept", "spare", "filtered", "too long", "set aside"]
    rewards: list[float] = []
    lengths: list[int] = []
    truncated: int = 0
    parts: dict[str, float] = {}
    """The means of the numbers in rewards that are dicts."""
    fault: Fault | None = None
