"""A slime command line, as its flags and their values."""

import re
from collections.abc import Collection, Sequence

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)

Flags = dict[str, list[str]]
"""By their names in slime's `args`."""


def split(words: Sequence[str]) -> tuple[list[str], Flags]:
    """The words before the first flag, and the flags. As in argparse, the last of a repeated flag counts."""
    flags: Flags = {}
    current = before = list[str]()
    for word in words:
        if found := _FLAG.fullmatch(word):
            flags[found[1].replace("-", "_")] = current = [] if found[2] is None else [found[2]]
        else:
            current.append(word)
    return before, flags


def without(words: Sequence[str], names: Collection[str]) -> list[str]:
    """The command line, less these flags and their values."""
    kept, dropping = [], False
    for word in words:
        if found := _FLAG.fullmatch(word):
            dropping = found[1].replace("-", "_") in names
        if not dropping:
            kept.append(word)
    return kept


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
