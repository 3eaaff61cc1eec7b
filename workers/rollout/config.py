from typing import Annotated

from msgspec import Meta, field

from health.config import Count, Name, Natural, Positive, Section

MOST_SAMPLES = 2**20
BUILT_IN_FILTERS = ("nonzero_std", "nonzero_std_with_fallback")

TopP = Annotated[float, Meta(gt=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]


class RolloutConfig(Section, frozen=True):
    num_rollout: Count = 20
    num_epoch: Count | None = None
    batch_size: Count = 4
    n_samples_per_prompt: Count = 8
    max_response_len: Count = 256
    temperature: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    top_p: TopP = 1.0
    top_k: TopK = -1
    stop: Name | tuple[Name, ...] = ()
    stop_token_ids: tuple[Natural, ...] = ()
    skip_special_tokens: bool = True
    ahead: bool = field(default=False, name="async")
    dynamic_sampling_filter: Name | None = None
    over_sampling_batch_size: Count | None = None
    max_filtered: Positive = 50.0
    custom_generate_function: Name | None = None
    tool_timeout: Positive = 300.0
    generate_processes: Count = 2
    workers: Count = 1
    max_concurrency: Count = 1024
    resources: dict[str, Positive] = {}

    def __post_init__(self) -> None:
        if (self.over_sampling_batch_size or self.batch_size) * self.n_samples_per_prompt > MOST_SAMPLES:
            raise ValueError(f"batch_size times n_samples_per_prompt is past the limit of {MOST_SAMPLES:,}")
        if (self.over_sampling_batch_size or self.batch_size) < self.batch_size:
            raise ValueError("over_sampling_batch_size is below batch_size")
        if self.dynamic_sampling_filter == "nonzero_std" and self.n_samples_per_prompt == 1:
            raise ValueError("with n_samples_per_prompt: 1, the filter nonzero_std would pass no group")

    @property
    def filter_path(self) -> str | None:
        return None if self.dynamic_sampling_filter in BUILT_IN_FILTERS else self.dynamic_sampling_filter
