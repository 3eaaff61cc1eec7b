"""Counting the prompts that are too long, before the run. Each is checked again when it is drawn."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from health.faults import Fault
from workers.data.corpus import Prompts
from workers.data.formats import where
from workers.rollout.messages import Task

_MOST_MEASURED, _FEW = 20_000, 100
_TEMPLATE_TOKENS = 1024


class Lengths(NamedTuple):
    too_long: int
    report: str = ""
    refusal: str = ""


def measure(task: Task, folder: Path, digest: str, encode: Callable[..., Any], context_length: int) -> Lengths:
    """A large set's count is estimated, from evenly spaced rows."""
    prompts, limit = Prompts(folder, digest, 0, shuffle=False), task.longest_prompt(context_length)
    all_fit = 2 * prompts.most_bytes() + _TEMPLATE_TOKENS < limit  # A token has at least a byte.
    total, long = len(prompts), list[str]()
    count = min(total, _FEW if all_fit else _MOST_MEASURED)
    for row in (prompts[number * total // count] for number in range(count)):
        place = where(row.file or task.data.paths[0], row.line)
        if isinstance(encoded := encode(row, task.data), Fault):
            return Lengths(0, refusal=f"{place}: {encoded.cause}")
        if len(encoded[1]) > limit:
            long.append(f"{place}, with {len(encoded[1])}")
    if not long:
        return Lengths(0)
    too_long, whose = round(len(long) * total / count), f"prompts of {task.name}" if task.name else "prompts"
    text = f"{'' if count == total else 'about '}{too_long:,} of the {total:,} {whose} are too long "
    text += f"(over {limit} tokens), and are left out. The first is {long[0]}."
    advice = " Shorten them, or raise max_prompt_len."
    return Lengths(too_long, text, f"No prompt is left: {text}{advice}" if len(long) == count else "")
