"""What engines are asked, and what they answer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from health.config import Count, Natural, Positive
from health.processes import Process

LANES = 32
"""The embedded engine decodes this many sequences at once, each in the lane that its seed names."""

Finish = Literal["stop", "length", "abort"]


class Request(Struct, frozen=True):
    id: str
    weights: str
    """The digest of the weights that must serve it."""
    input_ids: Annotated[list[Natural], Meta(min_length=1)]
    max_new_tokens: Count
    temperature: Positive
    seed: Natural
    stop_tokens: tuple[int, ...] = ()
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: int = -1
    eager: bool = False
    """Whether each token is wanted as soon as it is there: to look for stop strings, or to go on from it elsewhere."""

    @property
    def lane(self) -> int:
        return self.seed % LANES


class Chunk(Struct):
    """The tokens since the chunk before. An empty one says that the request is still in hand."""

    tokens: list[int] = []
    log_probs: list[float] = []
    finish: Finish | None = None

    def extend(self, more: "Chunk") -> None:
        self.tokens += more.tokens
        self.log_probs += more.log_probs
        self.finish = more.finish


class Abort(Struct, frozen=True):
    id: str


class Update(Struct, frozen=True):
    path: str | None
    """None if the weights have come by a broadcast."""
    weights: str
    checksum: str
    """The file's."""
    probe: list[float] = []
    """The trainer's log-probabilities for the probe."""


class Health(Struct, frozen=True):
    weights: str | None
    pending: int
    progress: int


class Terms(Struct, frozen=True):
    """What an engine's actor is told of the rest of the run."""

    colocated: bool
    rounds: bool
    """Whether the trainer computes in less than float32."""


class Endpoint(Struct, frozen=True):
    process: Process
    url: str
    connections: int
    """How many it has descriptors for."""
    backend: str = "embedded"
    ranks: int = 1
    external: bool = False
