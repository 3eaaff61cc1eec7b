"""What every worker of one launch is told."""

from msgspec import Struct

from health.config import HealthConfig
from workers.layout import Layout
from workers.models.source import Model, ModelFacts


class Context(Struct, frozen=True):
    root: str
    launch: str
    secret: str
    model: Model
    facts: ModelFacts
    seed: int
    deterministic: bool
    device: str
    health: HealthConfig
    env: dict[str, str]
    reference: Model | None = None
    """For the KL term, if it is not the model."""

    @property
    def layout(self) -> Layout:
        return Layout(self.root)

    def __repr__(self) -> str:  # Ray and tracebacks print arguments, and these hold secrets.
        return f"Context({self.root})"
