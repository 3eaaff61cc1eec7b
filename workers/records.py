"""Files that can be cut off at any byte: checksummed lines, and whole files that appear in one step."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import xxhash

Bytes = bytes | memoryview
CHUNK = 2**24


def checksum(chunks: Iterable[Bytes]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def is_intact(path: Path, expected: str, on_progress: Callable[[], None] = lambda: None) -> bool:
    def chunks() -> Iterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                yield chunk
                on_progress()

    try:
        return checksum(chunks()) == expected
    except FileNotFoundError:
        return False


def to_line(value: object) -> bytes:
    body = msgspec.json.encode(value)
    return b"%s %s\n" % (xxhash.xxh3_64_hexdigest(body).encode(), body)


def from_lines(data: bytes) -> Iterator[tuple[bytes | None, int]]:
    """Each finished line's JSON, or None if its checksum is wrong, with the offset at which the line ends."""
    end = 0
    for line in data.split(b"\n")[:-1]:
        end += len(line) + 1
        claimed, _, body = line.partition(b" ")
        yield (body if xxhash.xxh3_64_hexdigest(body).encode() == claimed else None), end


def write_all(descriptor: int, data: Bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _write_directly(descriptor: int, data: Bytes) -> None:
    """Past the page cache. What the file system will not take so, such as a ragged end, goes the usual way."""
    flags, done = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        done = os.write(descriptor, data)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    write_all(descriptor, memoryview(data)[done:])


def write_whole(path: Path, chunks: Iterable[Bytes], *, direct: bool = False) -> str:
    """Writes a file durably, or not at all. Returns its checksum. `direct` spares the CPU, for whole pages."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")

    def written(descriptor: int) -> Iterator[Bytes]:
        for chunk in chunks:
            (_write_directly if direct else write_all)(descriptor, chunk)
            yield chunk

    try:
        with draft.open("xb", buffering=0) as file:
            digest = checksum(written(file.fileno()))
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)
    return digest


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
