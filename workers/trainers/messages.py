"""What trainer ranks are asked, and what they answer."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from workers.records import checksum
from workers.samples import Shard, WeightVersion


class Lesson(Struct, frozen=True):
    """All that decides one rollout's training, given the state before it. It is journalled for a replay."""

    shards: tuple[Shard, ...]
    lr: float | tuple[float, ...]
    """Of each optimizer step."""
    max_tokens: int
    skip: bool

    @property
    def rates(self) -> tuple[float, ...]:
        return self.lr if isinstance(self.lr, tuple) else (self.lr,)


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


class Form(Struct, frozen=True):
    """How the engines want the weights."""

    dtype: str = "float32"
    foreign: bool = False
    """For another maker's engine, which also needs the probe's log-probabilities to be checked against."""


class Packed(Struct, frozen=True):
    """The whole model in one file."""

    checksum: str
    probe: list[float]


class Sums(Struct, frozen=True):
    """The checksums of one rank's files."""

    model: str
    optimizer: str


class Checkpoint(Struct, frozen=True):
    name: str
    weights: WeightVersion
    optimizer: str
    """The digest of the optimizer's files, as the weights' is of the model's."""
    shards: tuple[Sums, ...] = ()
    """If it has a pair of files for each rank."""

    def files(self, kind: Literal["model", "optimizer"]) -> dict[str, str]:
        """Their names, with their checksums."""
        shards = self.shards or (Sums(self.weights.digest, self.optimizer),)
        return {file_name(kind, rank, len(shards)): getattr(sums, kind) for rank, sums in enumerate(shards)}


def file_name(kind: str, rank: int, shards: int) -> str:
    return f"{kind}-{rank:05d}.safetensors" if shards > 1 else f"{kind}.safetensors"


def digest_of(checksums: Sequence[str]) -> str:
    return checksums[0] if len(checksums) == 1 else checksum(each.encode() for each in checksums)
