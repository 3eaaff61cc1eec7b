"""The journal: numbered segments, each written by one process, each beginning with the fold of all before it.

A writer creates its segment exclusively, and only then reads its predecessor. An append counts only if no successor
exists after its fsync. So whatever an old writer was told had counted, its successor has read, and what it writes
later lies past the length at which the successor sealed it.
"""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from health.faults import Fenced, Refusal
from orchestrator.events import Event
from orchestrator.state import State
from workers.records import from_lines, sync_folder, to_line, write_all

_ROLL_AT_BYTES = 2**20


class Entry(Struct, frozen=True):
    """One line. Its events count together or not at all."""

    time: float
    events: tuple[Event, ...]


class _Header(Struct, frozen=True):
    predecessor: int
    sealed_at: int
    state: State


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:08d}.log"


def _numbers(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.log") if path.stem.isdecimal())


def _lines(path: Path, start: int = 0, stop: int | None = None) -> Iterator[tuple[bytes, int]]:
    """The sound lines. Damage at the end is a write that was cut off; damage before a sound line is not."""
    with path.open("rb") as file:
        file.seek(start)
        data = file.read(-1 if stop is None else max(0, stop - start))
    sound, damaged = start, False
    for body, end in from_lines(data):
        if body is None:
            damaged = True
        elif damaged:
            raise Refusal(
                f"The journal {path} is damaged at byte {sound}. Restore it from a backup, "
                f"or go on from before the damage by cutting the file to {sound} bytes."
            )
        else:
            yield body, (sound := start + end)


def _header(path: Path) -> tuple[_Header, int] | None:
    for body, end in _lines(path):
        return msgspec.json.decode(body, type=_Header), end
    return None


def _entries(path: Path, start: int, stop: int | None = None) -> Iterator[tuple[Entry, int]]:
    return ((msgspec.json.decode(body, type=Entry), end) for body, end in _lines(path, start, stop))


def _chain(folder: Path, after: int = 0, before: float = float("inf")) -> Iterator[tuple[int, _Header, int]]:
    """The segments that count, newest first, each with its header and the offset at which that ends."""
    for number in reversed(_numbers(folder)):
        if after < number < before and (found := _header(_path(folder, number))):
            yield number, *found
            before = found[0].predecessor + 1


def history(folder: Path, *only: type[Event]) -> Iterator[Entry]:
    """Every entry that counts, from the run's first; or much more quickly, `only` those with such an event."""
    spans: list[tuple[Path, int, int | None]] = []
    stop = None
    for number, header, start in _chain(folder):
        spans.append((_path(folder, number), start, stop))
        stop = header.sealed_at
    wanted = re.compile("|".join(f'"event":"{kind.__name__}"' for kind in only).encode())
    bodies = (body for span in reversed(spans) for body, _ in _lines(*span))
    return (msgspec.json.decode(body, type=Entry) for body in bodies if wanted.search(body))


class Follower:
    """Keeps up with whoever writes."""

    def __init__(self, folder: Path, before: float = float("inf")) -> None:
        self.state, self.segment, self.offset = State(), 0, 0
        self._folder = folder
        for self.segment, header, self.offset in _chain(folder, before=before):
            self.state = header.state
            break
        self._read()

    def poll(self) -> list[Entry]:
        """The entries since the last poll."""
        news = []
        if _path(self._folder, self.segment + 1).exists():
            for number, header, start in reversed(list(_chain(self._folder, after=self.segment))):
                if header.predecessor == self.segment:
                    news += self._read(header.sealed_at)
                self.state, self.segment, self.offset = header.state, number, start
        return news + self._read()

    def _read(self, stop: int | None = None) -> list[Entry]:
        news = []
        if self.segment:
            for entry, self.offset in _entries(_path(self._folder, self.segment), self.offset, stop):  # noqa: B020
                for event in entry.events:
                    self.state.apply(event, entry.time)
                news.append(entry)
        return news


class Journal:
    def __init__(self, folder: Path, number: int) -> None:
        """Becomes the writer of that segment, or raises `Fenced`."""
        self._folder = folder
        self._failure: Exception = Fenced()
        self._open(number)

    @classmethod
    def take_over(cls, folder: Path) -> "Journal":
        """Fences whoever writes now."""
        while True:
            try:
                return cls(folder, max(_numbers(folder), default=0) + 1)
            except Fenced:
                continue

    def append(self, *events: Event, durable: bool = True) -> None:
        """When this returns, the events count. After an error, this writer writes no more."""
        if self._file.closed:
            raise self._failure
        try:
            if self._file.tell() > self._roll_at:
                self._file.close()
                self._open(self.number + 1)
            entry = Entry(time.time(), events)
            line = to_line(entry)
            for event in events:  # First, so that an event which breaks an invariant never reaches the disk.
                self.state.apply(event, entry.time)
            self._write(line, durable=durable)
        except Exception as error:
            self._failure = error
            self._file.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _open(self, number: int) -> None:
        try:
            self._file = _path(self._folder, number).open("xb", buffering=0)
        except FileExistsError:
            raise Fenced from None
        self.number = number
        try:
            before = Follower(self._folder, before=number)
            self.state = before.state
            self._write(to_line(_Header(before.segment, before.offset, before.state)), durable=True)
            sync_folder(self._folder)
        except BaseException:
            self._file.close()
            raise
        self._roll_at = max(_ROLL_AT_BYTES, 4 * self._file.tell())

    def _write(self, line: bytes, *, durable: bool) -> None:
        write_all(self._file.fileno(), line)
        if durable:
            os.fdatasync(self._file.fileno())
        # Listing, since NFS may answer for a name from its cache of names that did not exist.
        if _path(self._folder, self.number + 1).name in os.listdir(self._folder):
            raise Fenced
