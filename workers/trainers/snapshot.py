"""A trainer's state in host memory: two nameless safetensors files, which go when the last process that has them does.

A checkpoint is a copy of their bytes, so saving and loading need neither torch nor the trainer's process.
"""

import asyncio
import functools
import mmap
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from health.faults import Fault, FaultError
from health.processes import path_of
from workers.records import Bytes, checksum, from_lines, sync_folder, to_line, write_whole
from workers.samples import WeightVersion
from workers.trainers.messages import Checkpoint

MODEL_FILE, OPTIMIZER_FILE = "model.safetensors", "optimizer.safetensors"
FILES = (MODEL_FILE, OPTIMIZER_FILE, "label")
_CHUNK = 2**24
_LABEL_BYTES = 256


class Slot:
    def __init__(self, number: int, on_progress: Callable[[], None], inherited: Sequence[str] = ()) -> None:
        """`inherited` are the `paths` of a slot whose actor has died."""
        files = [os.open(path, os.O_RDWR) for path in inherited]
        files = files or [os.memfd_create(f"slime-run-{number}-{name}") for name in FILES]
        self.number, self.lock = number, asyncio.Lock()
        self.stamp = -1 - number
        """No two contents, of any of a rank's slots, have the same."""
        self.descriptors, self._label = {MODEL_FILE: files[0], OPTIMIZER_FILE: files[1]}, files[2]
        self._on_progress = on_progress

    @property
    def version(self) -> WeightVersion | None:
        """None while it is being written, and after a write that did not finish."""
        label, _ = next(from_lines(os.pread(self._label, _LABEL_BYTES, 0)), (None, 0))
        return msgspec.json.decode(label or b"null", type=WeightVersion | None)

    @version.setter
    def version(self, version: WeightVersion | None) -> None:
        os.pwrite(self._label, to_line(version), 0)

    @property
    def paths(self) -> list[str]:
        """Where other processes of this machine can open `FILES`."""
        return [path_of(descriptor) for descriptor in (*self.descriptors.values(), self._label)]

    @property
    def model_path(self) -> str:
        return self.paths[0]

    def digest(self) -> str:
        return checksum(self._chunks(MODEL_FILE))

    def write_model(self, path: Path, version: WeightVersion) -> None:
        if write_whole(path, self._chunks(MODEL_FILE)) != version.digest:
            self.version = None
            raise FaultError(Fault("checkpoint", "the weights in memory have changed since their step"))

    def save(self, folder: Path, version: WeightVersion) -> Checkpoint:
        try:
            folder.mkdir(exist_ok=True)
            self.write_model(folder / MODEL_FILE, version)
            optimizer = write_whole(folder / OPTIMIZER_FILE, self._chunks(OPTIMIZER_FILE))
            sync_folder(folder.parent)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return Checkpoint(folder.name, version, optimizer)

    def load(self, folder: Path, checkpoint: Checkpoint) -> None:
        for name, expected in ((MODEL_FILE, checkpoint.weights.digest), (OPTIMIZER_FILE, checkpoint.optimizer)):
            path, header = folder / checkpoint.name / name, self._header(name)
            if not path.exists() or checksum(self._fill(name, path)) != expected:
                self._memory[name][: len(header)] = header  # Whatever fills it next writes only the tensors.
                raise FaultError(Fault("checkpoint", f"{path} is damaged or missing"))

    @functools.cached_property
    def _memory(self) -> dict[str, memoryview]:
        """The trainer's process gives the files their size, once."""
        return {name: memoryview(mmap.mmap(descriptor, 0)) for name, descriptor in self.descriptors.items()}

    def _header(self, name: str) -> bytes:
        memory = self._memory[name]
        return bytes(memory[: 8 + int.from_bytes(memory[:8], "little")])

    def _chunks(self, name: str) -> Iterator[memoryview]:
        for start in range(0, len(self._memory[name]), _CHUNK):
            yield self._memory[name][start : start + _CHUNK]
            self._on_progress()

    def _fill(self, name: str, path: Path) -> Iterator[Bytes]:
        with path.open("rb") as file:
            for chunk in self._chunks(name):
                yield chunk[: file.readinto(chunk)]
