from typing import Annotated

from msgspec import Meta

from health.config import Count, Positive, Section

MOST_SAMPLES = 2**20


class RolloutConfig(Section, frozen=True):
    num_rollout: Count = 20
    batch_size: Count = 4
    n_samples_per_prompt: Count = 8
    max_response_len: Count = 256
    temperature: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    skip_special_tokens: bool = True
    workers: Count = 1
    max_concurrency: Count = 1024
    resources: dict[str, Positive] = {}

    def __post_init__(self) -> None:
        if self.batch_size * self.n_samples_per_prompt > MOST_SAMPLES:
            raise ValueError(f"batch_size times n_samples_per_prompt is past the limit of {MOST_SAMPLES:,}")
