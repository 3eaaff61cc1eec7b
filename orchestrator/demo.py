"""`demo`: a small real model learns to add while its workers are killed."""

import itertools
import json
import statistics
from pathlib import Path

from orchestrator.drill import describe, measure, workspace
from orchestrator.exits import FAILED, FINISHED
from orchestrator.injector import Strike, Target
from orchestrator.progress import say

CONFIG = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: sums.jsonl}
reward: {path: workers.rewards.first_number.score}
rollout: {num_rollout: 12, batch_size: 4, n_samples_per_prompt: 8, max_response_len: 8}
trainer: {lr: 2.0e-5}
checkpoint: {keep: 1}
"""
_STRIKES = (
    Strike("kill", "rollout", rollout_id=1, phase="generate"),
    Strike("kill", "engine", rollout_id=3, phase="generate"),
    Strike("kill", "trainer", rollout_id=5, phase="train"),
)


def write_task(home: Path) -> Path:
    """Returns the config file."""
    sums = [{"prompt": f"Q: {a} plus {b}?\nA:", "label": a + b} for a, b in itertools.product(range(1, 10), repeat=2)]
    (home / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums))
    (config := home / "sums.yaml").write_text(CONFIG)
    return config


def demo(keep: Path | None) -> int:
    with workspace(keep, "demo") as home:
        say("SmolLM2-135M learns to add. On the way, three of its workers get SIGKILL.")
        with Target(["launch", write_task(home), "--run-dir", home / "run"], home / "run") as target:
            for hit in target.attack(_STRIKES):
                say(f"          >>> kill -9 {hit.process.pid}: the {hit.process.role}, in the {hit.phase} phase")
            if code := target.launcher.wait():
                return code
        results = measure(_STRIKES, target.hits, target.layout)
        rewards = [json.loads(line)["rollout/raw_reward"] for line in target.layout.metrics.read_text().splitlines()]
    say(f"\n{describe(results)}\n")
    say(f"The reward went from {rewards[0]:.2f} to {statistics.fmean(rewards[-3:]):.2f} (the last three rollouts).")
    return FINISHED if all(result.recover_seconds is not None for result in results) else FAILED
