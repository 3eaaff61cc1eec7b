from typing import Annotated, Literal

from msgspec import Meta

from health.config import Count, Name, Natural, Positive, Section


class RewardConfig(Section, frozen=True):
    type: Literal["math"] | None = None
    path: Name | None = None
    python_path: tuple[Name, ...] = ()
    timeout: Positive = 60.0
    retries: Natural = 2
    outage: Positive = 30.0
    max_processes: Count = 64
    max_set_aside: Annotated[float, Meta(ge=0, le=1)] = 0.25

    def __post_init__(self) -> None:
        if (self.type is None) == (self.path is None):
            raise ValueError("needs either `type: math` or `path: my_reward.py:score`, and not both")
