"""Settings for detection and metrics, and the pieces that every config section is made of."""

from typing import Annotated

from msgspec import Meta, Struct

# The upper bounds also refuse infinity and NaN.
Count = Annotated[int, Meta(ge=1, le=2**31)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e38)]
NonNegative = Annotated[float, Meta(ge=0, le=1e38)]
Name = Annotated[str, Meta(min_length=1)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """One section of the config file."""


class HealthConfig(Section, frozen=True):
    """Deadlines, in seconds, and how much a worker may leak."""

    frozen_timeout: Annotated[float, Meta(ge=2, le=1e9)] = 8.0
    stall_timeout: Annotated[float, Meta(ge=2, le=1e9)] = 60.0
    startup_timeout: Positive = 600.0
    capacity_timeout: Positive = 600.0
    disk_timeout: NonNegative = 60.0
    grace_period: Positive = 25.0
    lease: Annotated[float, Meta(ge=5, le=1e9)] = 300.0
    max_leak_mib: Count = 2048


class MetricsConfig(Section, frozen=True):
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 9400
    tensorboard: bool = False
    wandb_project: Name | None = None
