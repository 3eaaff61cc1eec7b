"""The work that slime-run and its peers are given. Its reward is graded, so that hardly a group has no gradient."""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES = 4, 8


class Work(NamedTuple):
    name: str
    tokens: int
    lr: float
    chat: bool


SHORT, LONG = Work("short", 8, 3e-6, False), Work("long", 160, 1e-6, True)


def closeness(response, label):
    numbers = re.findall(r"\d{1,9}", response.replace(",", ""))
    return max((1 / (1 + abs(int(number) - label) / 10) for number in numbers[-2:]), default=0.0)


def score(args, sample):
    return closeness(sample.response, sample.label)


def rows(work, gsm8k=None):
    """Sums of two digits' numbers; or GSM8K's problems, from a file of its JSON lines."""
    if work is SHORT:
        pairs = [random.Random(n).sample(range(10, 100), 2) for n in range(2000)]
        return [{"prompt": f"Q: {a} plus {b}?\nA:", "label": a + b} for a, b in pairs]
    problems = map(json.loads, Path(gsm8k).read_text().splitlines())
    return [{"prompt": p["question"], "label": int(p["answer"].split("#### ")[1].replace(",", ""))} for p in problems]


def write(home, work=SHORT, gsm8k=None):
    """Returns a config that sets the work, and leaves all else at its default."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(work, gsm8k)))
    config = {
        "model": MODEL,
        "data": {"path": "data.jsonl", "apply_chat_template": work.chat, "shuffle": False},
        "reward": {"path": f"{__file__}:score"},
        "rollout": {"num_rollout": 9999, "batch_size": PROMPTS, "n_samples_per_prompt": SAMPLES},
        "trainer": {"lr": work.lr},
        "metrics": {"port": 0},
    }
    config["rollout"]["max_response_len"] = work.tokens
    (path := home / "config.yaml").write_text(json.dumps(config))
    return path


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
