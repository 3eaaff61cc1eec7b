"""slime's and Megatron's flags that have no setting here, and whether leaving one out changes what is learnt."""

import fnmatch

_HARMLESS = {
    "the model's shape comes from its config.json": """
        swiglu num_layers hidden_size ffn_hidden_size num_attention_heads group_query_attention num_query_groups
        kv_channels use_rotary_position_embeddings position_embedding_type no_position_embedding rotary_* rope_*
        disable_bias_linear add_qkv_bias normalization norm_epsilon vocab_size padded_vocab_size qk_layernorm
        make_vocab_size_divisible_by untie_embeddings_and_output_weights max_position_embeddings seq_length spec
        num_experts moe_ffn_hidden_size moe_layer_freq moe_router_topk* moe_router_score_function moe_router_pre_softmax
        moe_router_num_groups moe_router_group_topk moe_router_enable_expert_bias moe_shared_expert_* model_name
        multi_latent_attention *_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim mscale* apply_layernorm_1p
        use_gated_attention attention_output_gate post_*_layernorm mtp_num_layers tokenizer_* enable_experimental
        use_rope_scaling
    """,
    "only speed, memory or rounding depends on it": """
        sequence_parallel context_parallel_size allgather_cp expert_tensor_parallel_size decoder_*_pipeline_num_layers
        num_layers_per_virtual_pipeline_stage recompute_* micro_batch_size use_dynamic_batch_size balance_* log_probs_*
        data_pad_size_multiplier attention_backend attention_softmax_in_fp32 accumulate_allreduce_grads_in_fp32 bf16
        use_distributed_optimizer use_precision_aware_optimizer optimizer_cpu_offload overlap_* no_*_fusion
        transformer_impl use_flash_attn moe_token_dispatcher_type moe_grouped_gemm moe_permute_fusion moe_router_dtype
        moe_enable_deepep moe_token_drop_policy offload* no_offload_* release_train num_gpus_per_node distributed_*
        update_weight_* rollout_data_transport use_distributed_post prefill_num_servers qwen_gdn_backend
        deterministic_mode sglang_speculative_* sglang_router_* router_* sglang_server_concurrency
        sglang_disaggregation_* sglang_watchdog_timeout megatron_to_hf_mode
    """,
    "the run folder and the supervisor do that": """
        save async_save no_save_* no_load_* finetune ckpt_format use_fault_tolerance rollout_health_check_*
        check_weight_update_equal no_check_for_nan_in_loss_and_grad sglang_api_key sglang_admin_api_key sglang_host
        sglang_port override_opt_param_scheduler use_checkpoint_opt_param_scheduler
    """,
    "it is for logging or debugging": """
        use_wandb wandb_* disable_wandb_random_suffix use_tensorboard tb_* tensorboard_* log_* save_debug_* dump_details
        memory_* record_memory_history profile* use_pytorch_profiler ci_* custom_*log_function_path use_rollout_entropy
        get_mismatch_metrics
    """,
    "workers take the launcher's environment, or `forward_env`": "train_env_vars http_proxy",
    "it does nothing in this recipe": """
        seed gamma lambd value_clip critic_* num_critic_only_steps opsm_delta opd_kl_coef mtp_loss_scaling_factor
        loss_mask_type eval_max_context_len
    """,
}

NEUTRAL = {
    "train_backend": "megatron",
    "optimizer": "adam",
    "loss_type": "policy_loss",
    "attention_dropout": "0",
    "hidden_dropout": "0",
    "moe_aux_loss_coeff": "0",
    "moe_z_loss_coeff": "0",
    "moe_router_bias_update_rate": "0",
    "update_weights_interval": "1",
    "start_rollout_id": "0",
    "eval_min_new_tokens": "0",
    "weight_decay_incr_style": "constant",
    "rollout_function_path": "slime.rollout.sglang_rollout.generate_rollout",
    "eval_function_path": "slime.rollout.sglang_rollout.generate_rollout",
    "data_source_path": "slime.rollout.data_source.RolloutDataSourceWithBuffer",
}
"""The one value of each that is what happens here."""

_MISSING = """
    partial_rollout mask_offpolicy_in_partial_rollout multimodal_keys use_opd opd_* use_opsm *routing_replay fp16 fp8*
    custom_* *_path keep_old_actor ref_update_interval ref_ckpt_step ckpt_step enable_mtp_training *_params_name_list
    freeze_indexer reset_optimizer_states use_stateless_adam disable_* debug_* load_debug_* load_forge_* *_weight_decay
    rollout_buffer_url sglang_config moe_expert_capacity_factor
"""


def why_harmless(name: str) -> str | None:
    return next((reason for reason, patterns in _HARMLESS.items() if _matches(name, patterns)), None)


def is_missing(name: str) -> bool:
    """Whether it is known to be a feature that slime-run lacks."""
    return _matches(name, _MISSING)


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())
