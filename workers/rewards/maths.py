"""The maths reward: 1 if the response's final answer equals the label's, as math-verify judges it."""

import decimal
import functools
import logging
from typing import Any

import math_verify

from workers.samples import Sample

# Its own timeouts would turn a slow check into a score of 0. Ours kill the process, and score nothing.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def score(_: object, sample: Sample) -> float:
    expected = _expected(sample.label)
    if not expected:
        raise ValueError(f"no answer can be read from the label {sample.label!r}")
    answer = math_verify.parse(
        sample.response.rpartition("</think>")[2].replace("####", "\nFinal answer:"), parsing_timeout=None
    )
    return float(math_verify.verify(expected, answer, timeout_seconds=None))


@functools.lru_cache(maxsize=256, typed=True)
def _expected(label: str | float) -> list[Any]:
    """A label is an answer, or a worked solution that ends in `#### answer` or holds a \\boxed one."""
    text = label.rpartition("####")[2].strip() if isinstance(label, str) else f"{decimal.Decimal(str(label)):f}"
    marked = "\\boxed" in text or (text.startswith("$") and text.endswith("$"))
    return math_verify.parse(text if marked else f"\\boxed{{{text}}}", parsing_timeout=None)
