"""The files that a server makes in /dev/shm. It removes them only if it ends in peace."""

import collections
import contextlib
import os
import re
from pathlib import Path

import psutil

_FOLDER = Path("/dev/shm")
_TRANSIENT = re.compile(r"psm_|sem\.|sglang_|sgl_shm_|vllm|nccl-|torch_|cuda\.shm")
_LOOKS = 5


class SharedFiles:
    """A file counts as theirs if it is new, is of a kind that such servers make, and a descendant has it mapped."""

    def __init__(self) -> None:
        self._looks = collections.Counter(dict.fromkeys(_listing(), _LOOKS))
        self._theirs: set[tuple[str, int]] = set()

    def look(self) -> None:
        self._theirs &= (files := _listing())
        if unknown := [file for file in files - self._theirs if self._looks[file] < _LOOKS]:
            self._looks.update(unknown)
            mapped = _mapped()
            self._theirs |= {(name, inode) for name, inode in unknown if inode in mapped}

    def remove(self) -> None:
        for name, _ in self._theirs & _listing():
            (_FOLDER / name).unlink(missing_ok=True)


def _listing() -> set[tuple[str, int]]:
    with contextlib.suppress(OSError), os.scandir(_FOLDER) as entries:
        return {(entry.name, entry.inode()) for entry in entries if _TRANSIENT.match(entry.name)}
    return set()


def _mapped() -> set[int]:
    """By inode, since a semaphore is mapped under a name that it no longer has."""
    inodes = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            inodes |= set(re.findall(rb" (\d+) +/dev/shm/", Path(f"/proc/{process.pid}/maps").read_bytes()))
    return set(map(int, inodes))
