"""Tiny configs of many architectures."""

import transformers

SHAPE = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
OPTIONS = {
    "mistral": {"sliding_window": 5},
    "phi3": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **WINDOWED},
    "qwen3": {"use_sliding_window": True, **WINDOWED},
    "smollm3": {"use_sliding_window": True, **WINDOWED},
    "gemma3_text": WINDOWED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": WINDOWED,
    "mamba": {},
    "bloom": {},
    "opt": {"ffn_dim": 70, "word_embed_proj_dim": 48},
}


def tiny_config(family, **changes):
    return transformers.AutoConfig.for_model(family, **SHAPE | changes | OPTIONS.get(family, {}))
