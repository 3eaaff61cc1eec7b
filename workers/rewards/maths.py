"""The maths rewards. They differ in where they look for the answer; math-verify says whether it is the label's."""

import decimal
import functools
import logging
import re
from typing import Any

import math_verify

# Its own timeouts would turn a slow check into a score of 0. Ours kill the process, and score nothing.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</s>|<eos>|<end_of_turn>")
_UNITS = re.compile(r"(?<=\d)( +[a-z]{2,}){1,2}$")
_DAPO_TAIL = 300


def lenient(response: str, label: str | float) -> float:
    """The final answer, however it is marked."""
    text = _SPECIAL_TOKEN.sub("", response.rpartition("</think>")[2]).replace("####", "\nFinal answer:")
    return _equal(label, math_verify.parse(text, parsing_timeout=None))


def boxed(response: str, label: str | float) -> float:
    return _equal(label, _read(last_boxed(response)))


def deepscaler(response: str, label: str | float) -> float:
    """Only once the reasoning has been closed."""
    mark = next((mark for mark in ("</think>", "###Response") if mark in response), None)
    return boxed(response.rpartition(mark)[2] if mark else "", label)


def dapo(response: str, label: str | float) -> dict[str, Any]:
    """The last `Answer:` line, near the end."""
    answers = re.findall(r"answer\s*:\s*(.+)", _SPECIAL_TOKEN.sub("", response[-_DAPO_TAIL:]), re.IGNORECASE)
    answer = answers[-1].strip() if answers else "[INVALID]"
    bare = _UNITS.sub("", answer.rpartition("=")[2].replace("$", "").strip(" .*"))
    right = bool(answers and _equal(label, _read(bare)))
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer}


def last_boxed(text: str) -> str:
    """What the last \\boxed{} holds. Nothing, if there is none or it is not closed."""
    _, mark, rest = text.rpartition("\\boxed")
    depth, rest = 0, rest.lstrip()
    for brace in re.finditer(r"\\.|[{}]", rest) if mark and rest.startswith("{") else ():
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return rest[1 : brace.start()]
    return ""


def _equal(label: str | float, answer: list[Any]) -> float:
    if not (expected := _expected(label)):
        raise ValueError(f"no answer can be read from the label {label!r}")
    return float(math_verify.verify(expected, answer, timeout_seconds=None))


def _read(answer: str) -> list[Any]:
    if not answer.strip():
        return []
    marked = "\\boxed" in answer or (answer.startswith("$") and answer.endswith("$"))
    return math_verify.parse(answer if marked else f"\\boxed{{{answer}}}", parsing_timeout=None)


@functools.lru_cache(maxsize=256, typed=True)
def _expected(label: str | float) -> list[Any]:
    """A label is an answer, or a worked solution that ends in `#### 18` or `A: 18`, or holds a \\boxed one."""
    if not isinstance(label, str):
        return _read(f"{decimal.Decimal(str(label)):f}")
    return _read(re.split(r"####|\nA:(?=.*\Z)", label.strip())[-1].strip())
