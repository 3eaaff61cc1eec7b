"""slime's flags that are settings here. `import-args` reads the table one way, and a plug-in's `args` the other."""

import msgspec

from orchestrator import config as configs
from orchestrator.config import Config
from workers.models.source import Model
from workers.plugins import Host

_SAME_NAME = {
    "data": "input_key label_key metadata_key tool_key apply_chat_template apply_chat_template_kwargs",
    "rollout": "num_rollout num_epoch n_samples_per_prompt over_sampling_batch_size",
    "trainer": """
        tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size max_tokens_per_gpu
        lr min_lr lr_decay_style lr_decay_iters lr_warmup_iters lr_warmup_fraction lr_warmup_init lr_wsd_decay_iters
        lr_wsd_decay_style adam_beta1 adam_beta2 adam_eps weight_decay clip_grad num_steps_per_rollout
        advantage_estimator normalize_advantages calculate_per_token_loss eps_clip eps_clip_high eps_clip_c
        use_rollout_logprobs use_tis tis_clip tis_clip_low entropy_coef kl_loss_coef kl_loss_type use_unbiased_kl
    """,
}
_PREFIXED = {
    "rollout": "batch_size max_response_len temperature top_p top_k stop stop_token_ids skip_special_tokens",
    "eval": "interval temperature top_p top_k max_response_len max_prompt_len input_key label_key tool_key reward_key",
}

KEYS = {
    **{name: f"{section}.{name}" for section, names in _SAME_NAME.items() for name in names.split()},
    **{f"{section}_{name}": f"{section}.{name}" for section, names in _PREFIXED.items() for name in names.split()},
    "hf_checkpoint": "model",
    "rollout_seed": "seed",
    "colocate": "colocate",
    "prompt_data": "data.path",
    "rollout_shuffle": "data.shuffle",
    "rollout_max_prompt_len": "data.max_prompt_len",
    "rm_type": "reward.type",
    "rm_url": "reward.url",
    "custom_rm_path": "reward.path",
    "reward_key": "reward.key",
    "group_rm": "reward.group",
    "custom_generate_function_path": "rollout.custom_generate_function",
    "dynamic_sampling_filter_path": "rollout.dynamic_sampling_filter",
    "n_samples_per_eval_prompt": "eval.n_samples_per_prompt",
    "rollout_num_gpus_per_engine": "engine.tensor_parallel_size",
    "sglang_mem_fraction_static": "engine.memory_fraction",
    "sglang_max_running_requests": "engine.max_running_requests",
    "sglang_enable_deterministic_inference": "deterministic",
    "save_interval": "checkpoint.interval",
    "save_hf": "export.path",
}
"""By each flag's name in slime's `args`."""


def plugin_host(config: Config, model: Model | None, context_length: int) -> Host:
    settings, rollout = configs.flat(config), config.rollout
    flags = {name: settings[key] for name, key in KEYS.items()} | {
        "rollout_max_context_len": context_length,
        "global_batch_size": rollout.batch_size * rollout.n_samples_per_prompt // config.trainer.num_steps_per_rollout,
        "context_parallel_size": 1,
        "partial_rollout": False,
    }
    return Host(msgspec.to_builtins(config), flags | config.plugin_args, model)
