"""Prompts: checked once and copied into the run folder, then drawn in an order that depends on the seed alone."""

import difflib
import itertools
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from health.config import Count, Name, Section
from health.faults import Fault, FaultError, Refusal
from workers.records import checksum, write_whole

MAX_ROW_CHARACTERS = 2**24
_ENTRY = struct.Struct("<QQQ")  # A row's offset, length and checksum.


class DataConfig(Section, frozen=True):
    path: Name
    input_key: Name = "prompt"
    label_key: Name | None = "label"
    metadata_key: Name = "metadata"
    apply_chat_template: bool = False
    shuffle: bool = True
    max_prompt_len: Count | None = None


class Row(NamedTuple):
    line: int
    prompt: str | list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]


def read_rows(config: DataConfig, *, need_label: bool) -> Iterator[Row]:
    path, number, empty = Path(config.path), 0, True
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if line.strip() or len(line) > MAX_ROW_CHARACTERS:
                    empty = False
                    yield _parse(config, number, line, need_label)
    except OSError as error:
        raise Refusal(f"Cannot read data.path, {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8, with one JSON object a line.") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}, line {number}: {error}.") from error
    if empty:
        raise Refusal(f"{path} has no rows.")


def _parse(config: DataConfig, number: int, line: str, need_label: bool) -> Row:
    if len(line) > MAX_ROW_CHARACTERS:
        raise ValueError(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.pos + 1}. Each line must be one JSON object") from error
    if not isinstance(fields, dict):
        raise ValueError("each line must be one JSON object")
    prompt = _field(fields, config.input_key, "data.input_key")
    if isinstance(prompt, list) and prompt and all(isinstance(m, dict) and "role" in m for m in prompt):
        if not config.apply_chat_template:
            raise ValueError("the prompt is a list of messages, which needs data.apply_chat_template: true")
    elif not isinstance(prompt, str) or not prompt.strip():
        raise ValueError(f"{config.input_key!r} must be text that is not empty, or a list of messages with roles")
    label = None
    # A plug-in may need no label, but a key that the user named has to be there.
    if config.label_key and (need_label or config.label_key != "label" or fields.get("label") is not None):
        label = _field(fields, config.label_key, "data.label_key")
    if need_label and (isinstance(label, bool) or not isinstance(label, str | int | float) or not str(label).strip()):
        raise ValueError(f"the maths reward needs text or a number in {config.label_key!r}")
    metadata = fields.get(config.metadata_key) or {}
    if not isinstance(metadata, dict):
        raise ValueError(f"{config.metadata_key!r} must be a JSON object")
    if "\\ud" in line.lower():
        try:
            json.dumps([prompt, label], ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError("the text holds half of a surrogate pair, which is no character") from error
    return Row(number, prompt, label, metadata)


def _field(fields: dict[str, Any], key: str, setting: str) -> Any:
    if key not in fields:
        nearest = ", ".join(map(repr, difflib.get_close_matches(key, fields, n=8, cutoff=0))) or "none"
        raise ValueError(f"there is no key {key!r}. Set {setting} to one of the row's keys: {nearest}")
    return fields[key]


def store_rows(rows: Iterator[Row], folder: Path) -> str:
    """Copies the rows into `folder`. Returns a digest of what they mean, which blank lines and the like leave alone."""
    index = bytearray()
    meaning = xxhash.xxh3_128()

    def lines() -> Iterator[bytes]:
        offset = 0
        for row in rows:
            content = json.dumps(row[1:]).encode()
            meaning.update(content)
            line = b"[%d, %s\n" % (row.line, content[1:])
            index.extend(_ENTRY.pack(offset, len(line), xxhash.xxh3_64_intdigest(line)))
            offset += len(line)
            yield line

    source, draft = lines(), folder / "draft"
    write_whole(draft, iter(lambda: b"".join(itertools.islice(source, 1024)), b""))
    digest = meaning.hexdigest()
    write_whole(folder / f"{digest}.index", [bytes(index)])
    draft.replace(folder / f"{digest}.jsonl")
    return digest


class Prompts:
    """The endless sequence of drawn prompts: every row once an epoch."""

    def __init__(self, folder: Path, digest: str, seed: int, *, shuffle: bool) -> None:
        self._rows, self._index = folder / f"{digest}.jsonl", folder / f"{digest}.index"
        self._count = self._index.stat().st_size // _ENTRY.size
        self._seed = seed if shuffle else None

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
