"""The run folder: making it, locking it, and clearing out what the journal no longer needs."""

import contextlib
import errno
import fcntl
import os
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct

from health.faults import Refusal
from health.processes import Process
from orchestrator.state import State
from workers.layout import Layout, rollout_prefix
from workers.records import write_whole

FORMAT = 2
"""Format 1 is a part of it, so such a folder only needs its marker raised before it is written to."""
RESERVE_BYTES = 2**20
_FLOCK = struct.Struct("hhqqi4x")
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class _Marker(Struct, frozen=True):
    format: int


class Holder(Struct, frozen=True):
    launch: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+$")]
    process: Process


def open_folder(path: Path) -> Layout:
    layout = Layout(path.absolute())
    try:
        found = msgspec.json.decode(layout.marker.read_bytes(), type=_Marker).format
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError) as error:
        raise Refusal(f"{path} is not a run folder: it has no readable {layout.marker.name}.") from error
    except OSError as error:
        raise Refusal(f"Cannot read the run folder {path}: {error.strerror}.") from error
    if not 1 <= found <= FORMAT:
        raise Refusal(f"{path} has format {found}, and this slime-run reads formats up to {FORMAT}. Upgrade slime-run.")
    return layout


class Claim:
    """The right to run in a folder. The kernel, or the NFS server, takes it back when this process ends."""

    def __init__(self, path: Path, holder: Holder) -> None:
        self.layout = layout = Layout(path.absolute())
        self._made = [folder for folder in (layout.root, *layout.root.parents) if not folder.exists()]
        try:
            layout.root.mkdir(parents=True, exist_ok=True)
            if layout.marker.exists():
                open_folder(path)
            elif strangers := [p.name for p in layout.root.iterdir() if not _precedes_marker(p, layout)]:
                raise Refusal(f"{path} is not a run folder, and holds {strangers[0]}. Give a new or an empty folder.")
            self._lock = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o666)
            self._take_lock(holder)
            self._undoable = not layout.marker.exists()
            if self._undoable:
                self.mark()
            for folder in layout.folders:
                folder.mkdir(exist_ok=True)
        except OSError as error:
            raise Refusal(f"Cannot use {path} as a run folder: {error.strerror}.") from error

    def mark(self) -> None:
        """From here on, a release that would misread the folder refuses it."""
        marker, text = self.layout.marker, msgspec.json.encode(_Marker(FORMAT)) + b"\n"
        if not marker.exists() or marker.read_bytes() != text:
            write_whole(marker, [text])

    def keep(self) -> None:
        self._undoable = False

    def undo(self) -> None:
        """Takes back a folder that this claim made, unless something has begun to run in it."""
        if self._undoable:
            layout = self.layout
            remove([*layout.folders, layout.reserve, layout.stop_request, layout.marker, layout.lock])
            with contextlib.suppress(OSError):
                for folder in self._made:
                    folder.rmdir()

    def _take_lock(self, holder: Holder) -> None:
        try:
            fcntl.fcntl(self._lock, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise Refusal(f"{self.layout.root} cannot hold a run, as it has no file locks: {error}.") from error
            other = read_holder(self.layout)
            who = f"process {other.process.pid} on {other.process.node}" if other else "another process"
            raise Refusal(f"{self.layout.root} is in use by {who}. `slime-run stop` ends that run.") from error
        self.predecessor = read_holder(self.layout)
        os.pwrite(self._lock, msgspec.json.encode(holder).ljust(1024), 0)
        os.fsync(self._lock)


def _precedes_marker(path: Path, layout: Layout) -> bool:
    return path == layout.lock or path.name == "lost+found" or path.match(f"{layout.marker.name}.*.part")


def is_locked(layout: Layout) -> bool:
    try:
        with layout.lock.open("rb") as file:
            return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] != fcntl.F_UNLCK)
    except FileNotFoundError:
        return False


def read_holder(layout: Layout) -> Holder | None:
    """Who took the lock last."""
    try:
        return msgspec.json.decode(layout.lock.read_bytes(), type=Holder)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def reserve_room(layout: Layout) -> None:
    """Holds some room back, so that a full disk can still be told of in the journal."""
    if not layout.reserve.exists():
        write_whole(layout.reserve, [os.urandom(RESERVE_BYTES)])


def listing(layout: Layout) -> list[Path]:
    """Take this before an append, and give it to `garbage` after: then even a fenced writer deletes nothing of use."""
    return [path for folder in (layout.checkpoints, layout.batches, layout.samples) for path in folder.iterdir()]


def garbage(layout: Layout, paths: Iterable[Path], state: State) -> list[Path]:
    batches = [step.lesson.shards for step in state.history] + [state.evaluation]
    batches += [batch.shards for batch in (state.batch, state.ahead) if batch]
    needed = {layout.batches / shard.name for shards in batches for shard in shards}
    needed |= {layout.checkpoints / checkpoint.name for checkpoint in state.checkpoints}
    unfinished = tuple(rollout_prefix(state.lineage, state.steps + ahead) for ahead in (0, 1))
    done = f"{unfinished[0]}eval-" if state.evaluated else "/"
    return [p for p in paths if p not in needed and (p.name.startswith(done) or not p.name.startswith(unfinished))]


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
