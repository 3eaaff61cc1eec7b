"""What flows through the RL loop. `Sample` is the one type that plug-ins meet."""

import enum
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from health.faults import Fault


class Status(enum.StrEnum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


@dataclass
class Sample:
    """One response to one prompt, as a reward function gets it. The names are slime's."""

    index: int
    """Unique in the run, and the same on a retry."""
    group_index: int
    prompt: str
    """The text that the model saw, after the chat template."""
    response: str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]
    """The prompt's, then the response's."""
    response_length: int
    rollout_log_probs: list[float]
    status: Status


class WeightVersion(Struct, frozen=True):
    steps: int
    """How many rollouts have been trained on."""
    digest: str


class Completion(Struct, frozen=True):
    """A response as it is stored."""

    index: int
    weights: WeightVersion
    tokens: list[int]
    log_probs: list[float]
    status: Status
    text: str
    reward: float | None = None


class Group(Struct, frozen=True):
    """A drawn prompt and its outcome: scored completions, or the reason why it was set aside."""

    index: int
    line: int
    """The prompt's line in the data file."""
    prompt: str
    prompt_tokens: list[int]
    completions: list[Completion]
    set_aside: Fault | None = None

    @property
    def rewards(self) -> list[float]:
        return [completion.reward for completion in self.completions if completion.reward is not None]


class Shard(Struct, frozen=True):
    """A file of groups."""

    name: str
    checksum: str


class Batch(Struct, frozen=True):
    """A rollout's groups, stored. They are the drawn prompts from `start` up to `end`."""

    start: int
    end: int
    shards: tuple[Shard, ...]
    set_aside: int
    metrics: dict[str, float]
