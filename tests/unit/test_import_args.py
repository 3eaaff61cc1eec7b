"""slime's flags as a config."""

import json
import shlex

import pytest

from orchestrator import cli
from orchestrator import config as configs
from orchestrator.slime_flags import KEYS

NEEDED = "--hf-checkpoint org/name --prompt-data d.jsonl --rm-type math --num-rollout 9 --rollout-batch-size 4"
# A maths recipe for Qwen3-4B on one node, with the flags that slime's example has.
QWEN3 = """
--actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate --swiglu --num-layers 36 --hidden-size 2560
--ffn-hidden-size 9728 --num-attention-heads 32 --group-query-attention --num-query-groups 8 --kv-channels 128
--use-rotary-position-embeddings --disable-bias-linear --normalization RMSNorm --norm-epsilon 1e-6 --qk-layernorm
--rotary-base 1000000 --vocab-size 151936 --hf-checkpoint {model} --ref-load /nowhere/converted --load /nowhere/saved
--save /nowhere/saved --save-interval 20 --prompt-data {data} --input-key prompt --label-key label --apply-chat-template
--rollout-shuffle --rm-type deepscaler --num-rollout 3000 --rollout-batch-size 32 --n-samples-per-prompt 8
--rollout-max-response-len 8192 --rollout-temperature 1 --global-batch-size 256 --balance-data --optimizer adam
--lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98 --advantage-estimator grpo
--use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl --entropy-coef 0.00 --eps-clip 0.2 --eps-clip-high 0.28
--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 1 --context-parallel-size 1
--expert-model-parallel-size 1 --expert-tensor-parallel-size 1 --recompute-granularity full --recompute-method uniform
--recompute-num-layers 1 --use-dynamic-batch-size --max-tokens-per-gpu 9216 --eval-interval 20
--eval-prompt-data aime {data} --n-samples-per-eval-prompt 16 --eval-max-response-len 16384 --eval-top-p 1
--rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7 --attention-dropout 0.0 --hidden-dropout 0.0
--accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend flash
"""


@pytest.fixture
def convert(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, code=0):
        """The config if there is one, and what was said."""
        assert cli.main(["import-args", "--", *shlex.split(flags)]) == code, capfd.readouterr().err
        out, said = capfd.readouterr()
        (path := tmp_path / "out.yaml").write_text(out)
        assert "hunter2" not in out + said and bool(out) == (code == 0)
        return None if code else configs.build(configs.read_file(path)), " ".join(said.split())

    return run


def test_a_maths_recipe_converts_and_passes_a_dry_run(convert, job, assets):
    config, said = convert(QWEN3.format(model=assets / "model", data=assets / "data.jsonl"))
    trainer, engine, (_, aime) = config.trainer, config.engine, config.tasks
    assert (trainer.backend, trainer.world_size, trainer.tensor_model_parallel_size, trainer.bf16) == (
        "megatron",
        8,
        2,
        True,
    )
    assert (engine.backend, engine.count, engine.tensor_parallel_size, config.colocate) == ("sglang", 4, 2, True)
    assert (trainer.lr, trainer.eps_clip_high, trainer.num_steps_per_rollout, trainer.recompute) == (
        1e-6,
        0.28,
        1,
        True,
    )
    assert (aime.name, aime.rollout.n_samples_per_prompt, aime.rollout.max_response_len) == ("aime", 16, 16384)
    assert all(flag in said for flag in ("--balance-data", "--ref-load", "--swiglu", "--save"))
    done = job.command("launch", job.home / "out.yaml", "--dry-run")
    assert (done.returncode, "The config is sound" in done.stdout) == (0, True), done.stderr


def test_slimes_defaults_hold_where_ours_differ(convert, tmp_path):
    config, _ = convert(NEEDED)
    data, rollout, trainer = config.data, config.rollout, config.trainer
    assert (data.path, data.input_key, data.label_key, data.shuffle) == (f"{tmp_path}/d.jsonl", "input", None, False)
    assert (config.seed, config.reward.require_boxed, rollout.n_samples_per_prompt, rollout.ahead) == (
        42,
        True,
        1,
        False,
    )
    assert (trainer.lr_decay_style, trainer.weight_decay, trainer.weight_decay_vectors) == ("linear", 0.01, False)
    assert (trainer.kl_loss_type, trainer.lr_warmup_init, rollout.skip_special_tokens) == ("k1", 0, False)


def test_an_agent_recipe_converts(convert, tmp_path):
    (tmp_path / "own.yaml").write_text("max_turns: 3\nsearch_api_key: hunter2")
    sets = {"defaults": {"top_p": 0.7}, "datasets": [{"name": "g", "path": "g.jsonl", "n_samples_per_eval_prompt": 2}]}
    (tmp_path / "eval.yaml").write_text(json.dumps({"eval": sets}))
    config, said = convert(
        f"ray job submit --address=a -- python3 train_async.py {NEEDED} --n-samples-per-prompt 4 --global-batch-size=8"
        " --custom-generate-function-path agent.generate --custom-rm-path agent.reward --reward-key score"
        " --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
        " --rollout-stop '</a>' 'no' 7 --rollout-top-k -1 --apply-chat-template"
        " --apply-chat-template-kwargs '{\"t\": false}' --rollout-num-gpus 2"
        " --custom-config-path own.yaml --eval-config eval.yaml --eval-interval 5 --disable-grpo-std-normalization"
        " --wandb-key hunter2 --sglang-api-key hunter2 --sglang-cuda-graph-bs 1 2 --kl-loss-coef 0.1"
        " --save-interval 4 --save-hf hf/{rollout_id}"
    )
    rollout, trainer, (_, own) = config.rollout, config.trainer, config.tasks
    assert (rollout.ahead, rollout.dynamic_sampling_filter, rollout.over_sampling_batch_size) == (
        True,
        "nonzero_std",
        4,
    )
    assert (rollout.stop, config.data.apply_chat_template_kwargs) == (("</a>", "no", "7"), {"t": False})
    assert (trainer.num_steps_per_rollout, trainer.grpo_std_normalization, trainer.kl_loss_coef) == (2, False, 0)
    assert (config.plugin_args, config.reward.python_path) == ({"max_turns": 3}, (str(tmp_path),))
    assert (own.name, own.rollout.top_p, own.rollout.n_samples_per_prompt, own.reward.path) == (
        "g",
        0.7,
        2,
        "agent.reward",
    )
    assert (config.engine.args, config.engine.count, config.export.interval) == (("--cuda-graph-bs", "1", "2"), 2, 4)
    assert all(words in said for words in ("--wandb-key", "--kl-loss-coef", "search_api_key"))


@pytest.mark.parametrize(
    "flags",
    [
        "--advantage-estimator ppo",
        "--partial-rollout",
        "--optimizer muon",
        "--hidden-dropout 0.1",
        "--rm-type ifbench",
        "--global-batch-size 3",
        "--update-weights-interval 2",
        "--rollout-function-path my.rollout",
        "--custom-loss-function-path my.loss",
        "--kl-coef 0.1 --advantage-estimator reinforce_plus_plus_baseline",
        "--a-flag-of-a-later-slime hunter2",
        "--lr fast",
        "--colocate 1",
        "--lr",
    ],
)
def test_a_flag_that_would_change_what_is_learnt_is_refused(convert, flags):
    assert flags.split()[0] in convert(f"{NEEDED} {flags}", code=2)[1]


def test_a_trained_megatron_checkpoint_is_not_passed_over(convert, tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("19")
    assert "Megatron checkpoint" in convert(f"{NEEDED} --load {tmp_path}", code=2)[1]


def test_every_flag_names_a_setting():
    assert set(KEYS.values()) <= configs.KEYS.keys()
