"""Where each element of a Megatron parameter lies in the transformers model. Import, export and resharding follow."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state

from workers.models import pieces
from workers.models.pieces import Corner
from workers.models.weights import Tensors

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
}
# Transformer Engine fuses a norm into the linear layer after it.
_UNSPLIT = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_SPLIT_BY_COLUMN = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.weight(\d*)")


class Block(NamedTuple):
    """A run of a parameter's elements that is a box in a transformers tensor, or in its padding."""

    name: str
    corner: Corner
    shape: Corner


def blocks_of(model: Any, name: str, shape: Corner) -> list[Block]:
    """In the order in which they lie in the parameter."""
    rank, origin, config = parallel_state.get_tensor_model_parallel_rank(), (0,) * len(shape), model.config

    def by_rows(whole: str, rows: int, index: int) -> Block:
        return Block(whole, (index * rows, *origin[1:]), (rows, *shape[1:]))

    if name in _OUTSIDE_LAYERS:
        tied = model.share_embeddings_and_output_weights
        return [by_rows("model.embed_tokens.weight" if tied else _OUTSIDE_LAYERS[name], shape[0], rank)]
    if name == "decoder.final_layernorm.weight":
        return [Block("model.norm.weight", origin, shape)]
    _, _, index, part = name.split(".", 3)
    layer = f"model.layers.{model.decoder.layers[int(index)].layer_number - 1}"
    if part in _UNSPLIT:
        return [Block(f"{layer}.{_UNSPLIT[part]}", origin, shape)]
    if part in _SPLIT_BY_COLUMN:
        return [Block(f"{layer}.{_SPLIT_BY_COLUMN[part]}", (0, rank * shape[1]), shape)]
    if part == "mlp.linear_fc1.weight":
        return [by_rows(f"{layer}.mlp.{half}_proj.weight", shape[0] // 2, rank) for half in ("gate", "up")]
    if expert := _EXPERT.fullmatch(part):
        own = config.num_moe_experts // config.expert_model_parallel_size
        number = parallel_state.get_expert_model_parallel_rank() * own + int(expert[1] or expert[3])
        whole = "gate_up_proj" if expert[2] == "1" else "down_proj"
        return [Block(f"{layer}.mlp.experts.{whole}", (number, 0, 0), (1, *shape))]
    kind = {"self_attention.linear_qkv.weight": "weight", "self_attention.linear_qkv.bias": "bias"}[part]
    groups = config.num_query_groups // config.tensor_model_parallel_size
    heads = {"q": config.num_attention_heads // config.num_query_groups, "k": 1, "v": 1}
    return [
        by_rows(f"{layer}.self_attn.{letter}_proj.{kind}", count * config.kv_channels, rank * groups + group)
        for group in range(groups)
        for letter, count in heads.items()
    ]


def cut(flat: torch.Tensor, first: int, blocks: list[Block], whole: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """`flat` holds a parameter's elements from `first` on. Yields its pieces, as views, and leaves out the padding."""
    start = 0
    for block in blocks:
        end = start + math.prod(block.shape)
        own = flat[max(0, start - first) : max(0, end - first)]
        for corner, view in pieces.boxes(own, max(0, first - start), block.corner, block.shape):
            real = [slice(max(0, size - at)) for size, at in zip(whole[block.name].shape, corner, strict=True)]
            if view[tuple(real)].numel():
                yield pieces.key_of(block.name, corner), view[tuple(real)]
        start = end
