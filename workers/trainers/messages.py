"""What trainer ranks are asked, and what they answer."""

from msgspec import Struct

from workers.samples import Shard, WeightVersion


class Lesson(Struct, frozen=True):
    """All that decides one step, given the state before it. It is journalled, so a replay does the same."""

    shards: tuple[Shard, ...]
    lr: float
    max_tokens: int
    skip: bool


class Outcome(Struct, frozen=True):
    weights: WeightVersion
    metrics: dict[str, float]
    tokens: int
    seconds: float
    """This rank's own tokens, and the time that they took it."""


class Holding(Struct, frozen=True):
    group: str | None
    versions: list[WeightVersion]
    stepping_from: WeightVersion | None
    """The state from which the last step began, even if that step has overwritten it."""


class Checkpoint(Struct, frozen=True):
    name: str
    weights: WeightVersion
    optimizer: str
    """The optimizer file's checksum. The model file's is the weights' digest."""
