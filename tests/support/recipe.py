"""Plug-ins around the calculator example. They wait where the test holds them, and misbehave where told to."""

import asyncio
import contextlib
import os
import runpy
from pathlib import Path

calculator = runpy.run_path(str(Path(__file__).parents[2] / "configs" / "calculator.py"))
CONTROL = Path(os.environ["TEST_CONTROL"])


async def generate(args, sample, sampling_params, evaluation=False):
    with contextlib.suppress(FileNotFoundError):
        while sample.index % 2 and _is_held(os.readlink(CONTROL / "hold"), sample, evaluation):
            (CONTROL / f"held-{os.readlink(CONTROL / 'hold')}").touch()
            await asyncio.sleep(0.02)
    sample = await calculator["generate"](args, sample, sampling_params)
    sample.trace = {sample.tool_calls: (len(sample.tokens), {b"set"})}
    if (twist := CONTROL / "twist.py").exists():
        exec(twist.read_text(), scope := {"sample": sample, "CONTROL": CONTROL, "pause": 0})
        await asyncio.sleep(scope["pause"])
    return sample


def _is_held(hold, sample, evaluation):
    """A hold is a group's index, or "eval"."""
    return evaluation if hold == "eval" else not evaluation and sample.group_index >= int(hold)


def score(args, sample):
    assert sample.trace == {sample.tool_calls: (len(sample.tokens), {b"set"})}
    with (CONTROL / "calls").open("a") as calls:
        calls.write(f"{sample.index}\n")
    digits = sum(map(str.isdigit, sample.response)) / (1 + len(sample.response))
    parts = calculator["score"](args, sample)
    return parts | {"score": 0.0 if int(sample.label) % 3 == 0 else digits, "used": sample.tool_calls > 0}


def rank(args, samples):
    """A group reward."""
    with (CONTROL / "calls").open("a") as calls:
        calls.write(f"{samples[0].group_index}\n")
    while samples[0].group_index == 9 and (CONTROL / "hold").is_symlink():
        (CONTROL / "held-9").touch()
    lengths = [sample.response_length for sample in samples]
    return [length / max(lengths) for length in lengths]


async def every_other(args, samples):
    """A filter."""
    return all(0 < sample.reward <= 1 for sample in samples) and samples[0].group_index % 2
