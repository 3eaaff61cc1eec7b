import math
from typing import Annotated, Literal

from msgspec import Meta

from health.config import Count, Natural, NonNegative, Positive, Section
from workers.trainers.messages import Form

Beta = Annotated[float, Meta(ge=0, lt=1)]


class TrainerConfig(Section, frozen=True):
    backend: Literal["torch", "megatron"] = "torch"
    world_size: Count = 1
    fsdp: bool = False
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    expert_model_parallel_size: Count = 1
    bf16: bool = False
    recompute: bool = False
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
        if self.backend == "megatron" and self.fsdp:
            raise ValueError("fsdp is for backend: torch. Megatron shards its optimizer by itself")
        tensor, pipeline = self.tensor_model_parallel_size, self.pipeline_model_parallel_size
        if self.backend == "torch" and tensor * pipeline * self.expert_model_parallel_size > 1:
            raise ValueError("tensor, pipeline and expert parallelism need backend: megatron")
        for kind, size in (("tensor", tensor), ("expert", self.expert_model_parallel_size)):
            if self.world_size % (size * pipeline):
                raise ValueError(
                    f"world_size, {self.world_size}, must be a multiple of {kind}_model_parallel_size "
                    f"times pipeline_model_parallel_size, {size * pipeline}"
                )

    @property
    def sharded(self) -> bool:
        """Whether each rank holds a part of the state, and not all of it."""
        return self.fsdp or self.backend == "megatron"

    @property
    def shards(self) -> int:
        return self.world_size if self.sharded else 1

    @property
    def rank_class(self) -> str:
        if self.backend == "megatron":
            return "workers.trainers.megatron.rank:MegatronRank"
        return "workers.trainers.fsdp_rank:FsdpRank" if self.fsdp else "workers.trainers.torch_rank:TorchRank"

    def needs_no_packing(self, form: Form) -> bool:
        return not self.sharded and form == Form()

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
