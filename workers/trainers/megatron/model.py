"""Megatron's GPT model in the shape of a transformers one.

Heads, feed-forward units and tokens that do not divide among the tensor-parallel ranks are padded with zeros. They get
no gradient, so they stay zero, and they are in no checkpoint.
"""

import importlib.util
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from workers.trainers.config import TrainerConfig
from workers.trainers.log_probs import Padded, cooled, in_chunks
from workers.trainers.megatron.support import experts_of


class Policy(GPTModel):  # type: ignore[misc]
    """Its forward pass ends before the output layer."""

    def __init__(self, source: Any, trainer: TrainerConfig, device: str) -> None:
        fused = device == "cuda" and importlib.util.find_spec("transformer_engine") is not None
        config = _transformer_config(source, trainer, device, fused=fused)
        super().__init__(
            config,
            _layer_spec(config, fused=fused),
            _padded(source.vocab_size, config.tensor_model_parallel_size),
            source.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope",
            share_embeddings_and_output_weights=source.tie_word_embeddings,
        )
        self.to(device, config.params_dtype)
        for parameter in self.parameters():
            parameter.detach().zero_()
        self.rotary_pos_emb.inv_freq = _frequencies(source).to(device)
        self._real_vocabulary = source.vocab_size
        self._entropy_grad = trainer.entropy_coef != 0
        self._pad_token = source.pad_token_id
        if self.pre_process and self._pad_token is not None:
            self.embedding.register_forward_hook(self._spare_the_pad_token, with_kwargs=True)

    def _spare_the_pad_token(self, _: Any, __: Any, inputs: dict[str, Any], embedded: torch.Tensor) -> torch.Tensor:
        """In transformers, looking it up gives its embedding no gradient."""
        is_pad = (inputs["input_ids"] == self._pad_token).T.contiguous()
        if self.config.sequence_parallel:
            is_pad = is_pad.split(len(embedded))[parallel_state.get_tensor_model_parallel_rank()]
        return torch.where(is_pad.unsqueeze(2), embedded.detach(), embedded)

    def _postprocess(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        return hidden_states

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """Over this tensor-parallel rank's part of the vocabulary."""
        tied = self.share_embeddings_and_output_weights
        logits = functional.linear(rows, self.shared_embedding_or_output_weight() if tied else self.output_layer.weight)
        real = self._real_vocabulary - parallel_state.get_tensor_model_parallel_rank() * logits.shape[1]
        if real < logits.shape[1]:
            logits[:, max(0, real) :] = -torch.inf
        return logits

    def scores(self, hidden: torch.Tensor, padded: Padded, temperature: float) -> torch.Tensor:
        """For each target: its log-probability, and the entropy at its place."""

        def score(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            logits = cooled(self.logits(rows), temperature)
            entropy = _entropy(logits if self._entropy_grad else logits.detach())  # First: they are overwritten next.
            return torch.stack([-tensor_parallel.vocab_parallel_cross_entropy(logits, targets), entropy], dim=1)

        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        # Its rows are by position, then by sample. Transposed, they would get a gradient that is not contiguous,
        # which megatron-core 0.16 leaves unreduced without a word.
        width, samples, _ = hidden.shape
        by_position = padded._replace(places=padded.places % width * samples + padded.places // width)
        return in_chunks(score, by_position.predicting(hidden), padded.targets, self.vocab_size)


def _entropy(logits: torch.Tensor) -> torch.Tensor:
    """Over the whole vocabulary, of which each tensor-parallel rank has a part."""
    top = logits.detach().amax(dim=1, keepdim=True)
    torch.distributed.all_reduce(top, torch.distributed.ReduceOp.MAX, parallel_state.get_tensor_model_parallel_group())
    shifted = (logits - top).clamp(min=-1e4)  # The padding's are infinite.
    masses = shifted.exp()
    sums = torch.stack([masses.sum(dim=1), torch.linalg.vecdot(masses, shifted)])
    total, weighted = tensor_parallel.reduce_from_tensor_model_parallel_region(sums)
    return total.log() - weighted / total


class _Attention(torch.nn.Module):
    """Megatron's own, without Transformer Engine, holds every head's whole square of scores."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True).permute(2, 0, 1, 3).flatten(2)


class _Norm(torch.nn.RMSNorm):
    """Megatron's own, without Transformer Engine, refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


def _layer_spec(config: Any, *, fused: bool) -> Any:
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=fused, normalization="RMSNorm")
    if not fused:
        moe_utils.te_general_gemm = None  # megatron-core 0.16 reads the name without having defined it.
        block.layer_norm = _Norm
        for layer in (spec.submodules for spec in block.layer_specs):
            attention = layer.self_attention.submodules
            layer.input_layernorm, layer.pre_mlp_layernorm, attention.core_attention = _Norm, _Norm, _Attention
            if config.qk_layernorm:
                attention.q_layernorm = attention.k_layernorm = _Norm
    return block


def _transformer_config(source: Any, trainer: TrainerConfig, device: str, *, fused: bool) -> Any:
    ways, dtype = trainer.tensor_model_parallel_size, torch.bfloat16 if trainer.bf16 else torch.float32
    groups, options = _padded(source.num_key_value_heads, ways), dict[str, Any]()
    if experts := experts_of(source):
        options |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": source.moe_intermediate_size,
            "moe_router_topk": source.num_experts_per_tok,
            "moe_router_pre_softmax": not source.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
            "moe_grouped_gemm": fused,
            "expert_model_parallel_size": trainer.expert_model_parallel_size,
            "expert_tensor_parallel_size": 1,
            "sequence_parallel": ways > 1,
        }
    if trainer.recompute:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=source.num_hidden_layers,
        hidden_size=source.hidden_size,
        ffn_hidden_size=_padded(source.intermediate_size, ways),
        num_attention_heads=groups * source.num_attention_heads // source.num_key_value_heads,
        num_query_groups=groups,
        kv_channels=getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads,
        normalization="RMSNorm",
        layernorm_epsilon=source.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        add_qkv_bias=source.model_type == "qwen2",
        qk_layernorm=source.model_type.startswith("qwen3"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # With perform_initialization off, split tensors are not marked so, and the gradient's norm leaves parts out.
        init_method=_leave_as_it_is,
        embedding_init_method=_leave_as_it_is,
        output_layer_init_method=_leave_as_it_is,
        use_cpu_initialization=device == "cpu",
        bf16=trainer.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=ways,
        pipeline_model_parallel_size=trainer.pipeline_model_parallel_size,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        **options,
    )


def _leave_as_it_is(_: torch.Tensor) -> None:
    pass


def _frequencies(source: Any) -> torch.Tensor:
    """transformers' own, so that any static RoPE scaling is the same."""
    return LlamaRotaryEmbedding(source).inv_freq.clone()


def _padded(count: int, ways: int) -> int:
    return -(-count // ways) * ways
