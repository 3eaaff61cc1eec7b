"""The run's own copy of a set of prompts, and the order in which they are drawn."""

import itertools
import json
import struct
from collections.abc import Iterator
from pathlib import Path

import xxhash
from msgspec import Struct

from health.faults import Fault, FaultError
from workers.data.formats import MAX_ROW_CHARACTERS
from workers.data.rows import Row
from workers.records import checksum, write_whole

_ENTRY = struct.Struct("<QQQ")  # A row's offset, length and checksum.


class Corpus(Struct, frozen=True):
    digest: str
    rows: int
    stamp: str = ""
    """Of the settings and the files' times. While it stays the same, they are not read again."""
    too_long: int | None = None
    """None until they have been counted."""


def files_of(folder: Path, digest: str) -> tuple[Path, Path]:
    return folder / f"{digest}.jsonl", folder / f"{digest}.index"


def store_rows(rows: Iterator[Row], folder: Path) -> Corpus:
    """Copies the rows into `folder`. The digest is of what they mean, which blank lines and the like leave alone."""
    index = bytearray()
    meaning = xxhash.xxh3_128()

    def lines() -> Iterator[bytes]:
        offset = 0
        for row in rows:
            content = json.dumps(row[1:5] if row.tools else row[1:4]).encode()
            meaning.update(content)
            file = f"{'' if row.tools else ', null'}, {json.dumps(row.file)}" if row.file else ""
            line = b"[%d, %s%s]\n" % (row.line, content[1:-1], file.encode())
            index.extend(_ENTRY.pack(offset, len(line), xxhash.xxh3_64_intdigest(line)))
            offset += len(line)
            yield line

    source, draft = lines(), folder / "draft"
    write_whole(draft, iter(lambda: b"".join(itertools.islice(source, 1024)), b""))
    copy, index_file = files_of(folder, digest := meaning.hexdigest())
    write_whole(index_file, [bytes(index)])
    draft.replace(copy)
    return Corpus(digest, len(index) // _ENTRY.size)


class Prompts:
    """The endless sequence of drawn prompts: every row once an epoch."""

    def __init__(self, folder: Path, digest: str, seed: int, *, shuffle: bool) -> None:
        self._rows, self._index = files_of(folder, digest)
        self._count = self._index.stat().st_size // _ENTRY.size
        self._seed = seed if shuffle else None

    def __len__(self) -> int:
        """Of an epoch."""
        return self._count

    def most_bytes(self) -> int:
        return max(length for _, length, _ in _ENTRY.iter_unpack(self._index.read_bytes()))

    def __getitem__(self, position: int) -> Row:
        epoch, place = divmod(position, self._count)
        if self._seed is not None:
            place = permute(place, self._count, f"{self._seed}/{epoch}")
        offset, length, expected = _ENTRY.unpack(_read(self._index, place * _ENTRY.size, _ENTRY.size))
        line = _read(self._rows, offset, min(length, 16 * MAX_ROW_CHARACTERS))
        if xxhash.xxh3_64_intdigest(line) != expected:
            advice = "Put the data file back at data.path, and it will be copied again."
            raise FaultError(Fault("checkpoint", f"{self._rows} is damaged", advice=advice, retryable=False))
        return Row(*json.loads(line))


def permute(place: int, count: int, key: str) -> int:
    """A shuffle of range(count) that needs no table and no library's random stream: a Feistel network."""
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(8):
            left, right = right, left ^ int(checksum([f"{key}/{turn}/{right}".encode()]), 16) % (1 << bits)
        if (place := left << bits | right) < count:
            return place


def _read(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
