from typing import Annotated, Literal

from msgspec import Meta

from health.config import Count, Name, Natural, NonNegative, Positive, Section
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
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "constant"
    lr_decay_iters: Count | None = None
    lr_warmup_iters: Natural = 0
    lr_warmup_fraction: Annotated[float, Meta(ge=0, le=1)] | None = None
    lr_warmup_init: NonNegative | None = None
    lr_wsd_decay_iters: Count | None = None
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    weight_decay_vectors: bool = True
    clip_grad: NonNegative = 1.0
    num_steps_per_rollout: Count = 1
    advantage_estimator: Literal["grpo", "gspo", "cispo", "reinforce_plus_plus_baseline"] = "grpo"
    rewards_normalization: bool = True
    grpo_std_normalization: bool = True
    normalize_advantages: bool = False
    calculate_per_token_loss: bool = False
    eps_clip: Positive = 0.2
    eps_clip_high: Positive | None = None
    eps_clip_c: Annotated[float, Meta(gt=1, le=1e38)] | None = None
    use_rollout_logprobs: bool = False
    use_tis: bool = False
    tis_clip: Positive = 2.0
    tis_clip_low: NonNegative = 0.0
    entropy_coef: Annotated[float, Meta(ge=-1e38, le=1e38)] = 0.0
    kl_loss_coef: NonNegative = 0.0
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] = "low_var_kl"
    use_unbiased_kl: bool = False
    ref_model: Name | None = None
    max_tokens_per_gpu: Count = 2048
    threads: Count | None = None
    resources: dict[str, Positive] = {}

    def __post_init__(self) -> None:
        if self.min_lr > self.lr:
            raise ValueError("min_lr is above lr")
        if self.lr_warmup_iters and self.lr_warmup_fraction is not None:
            raise ValueError("takes lr_warmup_iters or lr_warmup_fraction, and not both")
        if self.lr_decay_style == "WSD" and self.lr_wsd_decay_iters is None:
            raise ValueError("lr_decay_style: WSD needs lr_wsd_decay_iters")
        if self.use_tis and self.use_rollout_logprobs:
            raise ValueError("use_tis and use_rollout_logprobs would correct for the engine twice. Choose one")
        if self.tis_clip_low > self.tis_clip:
            raise ValueError("tis_clip_low is above tis_clip")
        if self.ref_model and not self.kl_loss_coef:
            raise ValueError("ref_model does nothing without kl_loss_coef")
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
    def steps_in_place(self) -> bool:
        """Whether, on a CPU, it can compute in its snapshots, and so needs no third copy of the state."""
        return not self.sharded and self.num_steps_per_rollout == 1

    @property
    def needs_engine_log_probs(self) -> bool:
        return self.use_tis or self.use_rollout_logprobs

    @property
    def rank_class(self) -> str:
        if self.backend == "megatron":
            return "workers.trainers.megatron.rank:MegatronRank"
        return "workers.trainers.fsdp_rank:FsdpRank" if self.fsdp else "workers.trainers.torch_rank:TorchRank"

    def needs_no_packing(self, form: Form) -> bool:
        return not self.sharded and form == Form()
