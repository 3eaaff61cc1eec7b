"""TRL's GRPOTrainer on the same work: trl_grpo HOME short|long ROLLOUTS SEED. It writes HOME/trl/metrics.jsonl."""

import json
import sys
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import work as works

home, work = Path(sys.argv[1]), getattr(works, sys.argv[2].upper())
rows = [json.loads(line) for line in (home / "data.jsonl").read_text().splitlines()]
if work.chat:
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
NAMES = {
    "reward": "raw_reward",
    "frac_reward_zero_std": "zero_std_ratio",
    "completions/mean_length": "response_len/mean",
}


def reward(completions, label, **_):
    texts = [completion[0]["content"] for completion in completions] if work.chat else completions
    return list(map(works.closeness, texts, label))


class Record(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            row = {"time": time.time()} | {f"rollout/{ours}": logs[theirs] for theirs, ours in NAMES.items()}
            with (home / "trl/metrics.jsonl").open("a") as file:
                print(json.dumps(row), file=file)


pieces = 4 if work.chat else 1  # A quarter of a long batch takes 7.6 GB.
config = GRPOConfig(
    str(home / "trl"),
    max_steps=int(sys.argv[3]),
    seed=int(sys.argv[4]),
    per_device_train_batch_size=works.PROMPTS * works.SAMPLES // pieces,
    gradient_accumulation_steps=pieces,
    num_generations=works.SAMPLES,
    max_completion_length=work.tokens,
    learning_rate=work.lr,
    lr_scheduler_type="constant",
    loss_type="grpo",
    beta=0.0,
    shuffle_dataset=False,
    use_cpu=True,
    bf16=False,
    model_init_kwargs={"dtype": "float32"},
    gradient_checkpointing=False,
    optim="adamw_torch_fused",
    save_strategy="no",
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
)
GRPOTrainer(works.MODEL, reward, config, Dataset.from_list(rows), callbacks=[Record()]).train()
