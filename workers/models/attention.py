"""The models whose attention can be taken over: the engine runs them in tiles, and the trainer shares their prompts."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

PLAIN_FAMILIES = frozenset(
    [
        "gemma",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "smollm3",
    ]
)
"""Those in which rows meet nowhere but in plain attention. The tests hold each against transformers' own logits."""

_STATIC_ROPE = {"default", "linear", "llama3", "yarn"}


def is_plain(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [part for part in rope.values() if isinstance(part, dict)] or [rope]
    odd = any(getattr(config, name, None) for name in ("attn_logit_softcapping", "use_bidirectional_attention"))
    static = all(kind.get("rope_type", "default") in _STATIC_ROPE for kind in kinds)
    return config.model_type in PLAIN_FAMILIES and static and not odd


def causal(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    """From [rows, heads, positions, size] to [rows, positions, heads, size]."""
    length, visible = query.shape[2], None
    if window and length > window:
        visible = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    if query.is_cuda:  # Of its kernels that hold no whole matrix of scores, the one for float32 takes no shared heads.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    shared = key.shape[1] != query.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, visible, is_causal=visible is None, scale=scale, enable_gqa=shared
    )
    return output.transpose(1, 2).contiguous()
