"""A trainer's state in host memory: two nameless safetensors files, which go when the last process that has them does.

A checkpoint is a copy of their bytes, so saving and loading need neither torch nor the trainer's process.
"""

import asyncio
import functools
import mmap
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from health.faults import Fault, FaultError
from workers.records import Bytes, checksum, sync_folder, write_whole
from workers.samples import WeightVersion
from workers.trainers.messages import Checkpoint

MODEL_FILE, OPTIMIZER_FILE = "model.safetensors", "optimizer.safetensors"
_CHUNK = 2**24


class Slot:
    def __init__(self, number: int, on_progress: Callable[[], None]) -> None:
        self.number = number
        self.descriptors = {
            name: os.memfd_create(f"slime-run-{number}-{name}") for name in (MODEL_FILE, OPTIMIZER_FILE)
        }
        self.version: WeightVersion | None = None
        """None while it is being written, and after a write that did not finish."""
        self.stamp = 0
        self.lock = asyncio.Lock()
        self._on_progress = on_progress

    @property
    def model_path(self) -> str:
        """Where other processes of this machine can read the weights."""
        return f"/proc/{os.getpid()}/fd/{self.descriptors[MODEL_FILE]}"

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
