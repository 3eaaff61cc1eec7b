"""The tests' reward. It logs each call, waits while the test holds its rollout, and misbehaves where told to."""

import contextlib
import os
import time
from pathlib import Path


def score(args, sample):
    control = Path(os.environ["TEST_CONTROL"])
    rollout_id = sample.group_index // args.rollout.batch_size
    with contextlib.suppress(FileNotFoundError):
        while int(os.readlink(control / "hold")) <= rollout_id and sample.group_index % 2:
            (control / f"held-{rollout_id}").touch()
            time.sleep(0.02)
    with (control / "calls").open("a") as calls:
        calls.write(f"{sample.index}\n")
    scope = {"reward": sum(map(str.isdigit, sample.response)) / (1 + len(sample.response)), "sample": sample}
    if (twist := control / "twist.py").exists():
        exec(twist.read_text(), scope)
    return scope["reward"]
