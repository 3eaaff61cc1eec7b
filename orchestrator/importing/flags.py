"""A slime command line, as its flags and their values."""

import re
from collections.abc import Sequence

Flags = dict[str, list[str]]
"""By their names in slime's `args`."""


def split(words: Sequence[str]) -> tuple[list[str], Flags]:
    """The words before the first flag, and the flags. As in argparse, the last of a repeated flag counts."""
    flags: Flags = {}
    current = before = list[str]()
    for word in words:
        if found := re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            flags[found[1].replace("-", "_")] = current = [] if found[2] is None else [found[2]]
        else:
            current.append(word)
    return before, flags


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
