"""Which models the Megatron trainer takes. It imports no Megatron, so that a dry run can ask on any machine."""

from collections.abc import Iterator
from typing import Any

from workers.trainers.config import TrainerConfig

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_STATIC_ROPE = ("default", "linear", "llama3")


def check(model: Any, config: TrainerConfig) -> None:
    """`model` is transformers' config."""
    if lack := next(_unsupported(model), None):
        raise ValueError(
            f"the Megatron trainer does not support {lack}. Use trainer.backend: torch with trainer.fsdp: true, "
            "or keep your own Megatron job and protect it with `slime-run wrap`"
        )
    if (layers := model.num_hidden_layers) % config.pipeline_model_parallel_size:
        raise ValueError(f"trainer.pipeline_model_parallel_size must divide its {layers} layers")
    if (experts := experts_of(model) or 1) % config.expert_model_parallel_size:
        has = f"divide its {experts} experts" if experts > 1 else "be 1, since it has no experts"
        raise ValueError(f"trainer.expert_model_parallel_size must {has}")


def experts_of(model: Any) -> int | None:
    return model.num_experts if model.model_type == "qwen3_moe" else None


def _unsupported(model: Any) -> Iterator[str]:
    if model.model_type not in FAMILIES:
        yield f"{model.model_type} models, only {', '.join(FAMILIES)}"
    if (rope := model.rope_parameters["rope_type"]) not in _STATIC_ROPE:
        yield f"{rope} RoPE"
    if model.hidden_act != "silu":
        yield f"the activation {model.hidden_act}"
    for option in ("attention_bias", "mlp_bias", "use_sliding_window", "mlp_only_layers"):
        if getattr(model, option, None):
            yield option
    if getattr(model, "decoder_sparse_step", 1) != 1:
        yield "decoder_sparse_step"
