from typing import Literal

from health.config import Count, Name, Positive, Section


class EngineConfig(Section, frozen=True):
    backend: Literal["embedded"] = "embedded"
    python: Name | None = None
    count: Count = 1
    max_running_requests: Count = 256
    threads: Count | None = None
    resources: dict[str, Positive] = {}
