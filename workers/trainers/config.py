import math
from typing import Annotated, Literal

from msgspec import Meta

from health.config import Count, Natural, NonNegative, Positive, Section

Beta = Annotated[float, Meta(ge=0, lt=1)]


class TrainerConfig(Section, frozen=True):
    backend: Literal["torch"] = "torch"
    world_size: Count = 1
    lr: NonNegative = 1e-6
    min_lr: NonNegative = 0.0
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    lr_decay_iters: Count | None = None
    lr_warmup_iters: Natural = 0
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    clip_grad: NonNegative = 1.0
    eps_clip: Positive = 0.2
    eps_clip_high: Positive | None = None
    use_rollout_logprobs: bool = False
    max_tokens_per_gpu: Count = 2048
    threads: Count | None = None
    resources: dict[str, Positive] = {}

    def __post_init__(self) -> None:
        if self.min_lr > self.lr:
            raise ValueError("min_lr is above lr")

    def learning_rate(self, rollout_id: int, num_rollout: int) -> float:
        """Rises to `lr` at the last warm-up step, and from the next one falls towards `min_lr`."""
        if rollout_id < self.lr_warmup_iters:
            return self.lr * (rollout_id + 1) / self.lr_warmup_iters
        span = max(1, (self.lr_decay_iters or num_rollout) - self.lr_warmup_iters)
        done = min(1.0, (rollout_id - self.lr_warmup_iters) / span)
        match self.lr_decay_style:
            case "constant":
                return self.lr
            case "linear":
                return self.lr - (self.lr - self.min_lr) * done
            case "cosine":
                return self.lr - (self.lr - self.min_lr) * (1 - math.cos(math.pi * done)) / 2
