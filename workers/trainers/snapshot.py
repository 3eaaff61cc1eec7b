"""A rank's state in host memory: two nameless safetensors files, which go when the last process that has them does.

A checkpoint is a copy of their bytes, so saving needs neither torch nor the trainer's process.
"""

import asyncio
import functools
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from health.faults import Fault, FaultError
from health.processes import path_of
from workers.records import CHUNK, checksum, from_lines, sync_folder, to_line, write_whole
from workers.samples import WeightVersion
from workers.trainers.messages import Sums, file_name

FILES_A_SLOT = 3
_LABEL_BYTES = 256


class MemoryFile:
    def __init__(self, name: str, on_progress: Callable[[], None], inherited: str | None = None) -> None:
        self.descriptor = os.open(inherited, os.O_RDWR) if inherited else os.memfd_create(f"slime-run-{name}")
        self.path = path_of(self.descriptor)
        """Where other processes of this machine can open it."""
        self._on_progress = on_progress

    def checksum(self) -> str:
        return checksum(self._chunks())

    def write(self, path: Path, expected: str | None = None) -> str:
        if (written := write_whole(path, self._chunks(), direct=True)) != (expected or written):
            path.unlink()
            raise FaultError(Fault("checkpoint", "the weights in memory have changed since their step"))
        return written

    @functools.cached_property
    def _memory(self) -> memoryview:
        """The trainer's process gives the file its size, once."""
        return memoryview(mmap.mmap(self.descriptor, 0))

    def _chunks(self) -> Iterator[memoryview]:
        for start in range(0, len(self._memory), CHUNK):
            yield self._memory[start : start + CHUNK]
            self._on_progress()


class Label(Struct, frozen=True):
    version: WeightVersion
    checksum: str
    """Of this rank's model file."""


class Slot:
    def __init__(self, number: int, on_progress: Callable[[], None], inherited: Sequence[str | None] = ()) -> None:
        """`inherited` are the `paths` of a slot whose actor has died."""
        files = zip(("model", "optimizer", "label"), inherited or [None] * FILES_A_SLOT, strict=True)
        self.model, self.optimizer, self._label = (MemoryFile(f"{number}-{n}", on_progress, path) for n, path in files)
        self.number, self.lock = number, asyncio.Lock()
        self.stamp = -1 - number
        """No two contents, of any of a rank's slots, have the same."""

    @property
    def label(self) -> Label | None:
        """None while it is being written, and after a write that did not finish."""
        line, _ = next(from_lines(os.pread(self._label.descriptor, _LABEL_BYTES, 0)), (None, 0))
        return msgspec.json.decode(line or b"null", type=Label | None)

    @label.setter
    def label(self, label: Label | None) -> None:
        os.pwrite(self._label.descriptor, to_line(label), 0)

    @property
    def version(self) -> WeightVersion | None:
        return label.version if (label := self.label) else None

    @property
    def descriptors(self) -> list[int]:
        return [self.model.descriptor, self.optimizer.descriptor]

    @property
    def paths(self) -> list[str]:
        return [file.path for file in (self.model, self.optimizer, self._label)]

    def save(self, folder: Path, rank: int, shards: int) -> Sums:
        model, optimizer = (folder / file_name(kind, rank, shards) for kind in ("model", "optimizer"))
        label = self.label
        assert label is not None
        try:
            folder.mkdir(exist_ok=True)
            sums = Sums(self.model.write(model, label.checksum), self.optimizer.write(optimizer))
            sync_folder(folder.parent)
        except BaseException:
            for path in (model, optimizer):
                path.unlink(missing_ok=True)
            raise
        return sums
