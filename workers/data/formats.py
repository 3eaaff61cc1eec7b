"""The records of JSONL, JSON, CSV and Parquet files, each with its line."""

import ast
import csv
import glob
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from health.faults import Refusal
from workers.data.config import DataConfig, split_slice

MAX_ROW_CHARACTERS = 2**24
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
_SPACE = re.compile(r"\s*")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

Records = Iterator[tuple[int, Any]]


class BadRow(ValueError):
    def __init__(self, line: int, reason: object) -> None:
        super().__init__(reason)
        self.line = line


class Source(NamedTuple):
    path: str
    rows: slice

    def where(self, line: int) -> str:
        return where(self.path, line)


def where(path: str, line: int) -> str:
    if not path:
        return f"line {line} of the data"
    return f"{path}, {'row' if path.lower().endswith('.parquet') else 'line'} {line}"


def sources(config: DataConfig) -> list[Source]:
    """A pattern stands for its files in the order of their names."""
    found = []
    for path, bounds in map(split_slice, config.paths):
        rows = slice(*(int(bound) if bound else None for bound in bounds[2:-1].split(":")))
        files = [] if os.path.exists(path) else sorted(glob.glob(path))
        found += [Source(file, rows) for file in files or [path]]
    return found


def records(source: Source, config: DataConfig) -> Records:
    """Raises `BadRow` for what cannot be parsed."""
    path, rows = Path(source.path), source.rows
    try:
        if (rows.start or 0) < 0 or (rows.stop or 0) < 0:
            rows = slice(*rows.indices(sum(1 for _ in _read(path, config))))
        yield from itertools.islice(_read(path, config), rows.start, rows.stop)
    except IsADirectoryError as error:
        raise Refusal(f"{path} is a folder. Name its files, as in {path / '*.parquet'}.") from error
    except OSError as error:
        raise Refusal(f"Cannot read the data file {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8 JSONL, JSON or CSV, or as .parquet.") from error


def structured(text: str) -> Any:
    """A list or an object that a table holds as text: as JSON, or as pandas writes it."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return msgspec.to_builtins(ast.literal_eval(text.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"{text[:40]!r} is not JSON: {error.msg}") from None


def _read(path: Path, config: DataConfig) -> Records:
    if (suffix := path.suffix.lower()) == ".parquet":
        yield from _parquet(path, config)
        return
    readers: dict[str, Callable[[TextIO, DataConfig], Records]] = {".json": _json, ".csv": _table, ".tsv": _table}
    with path.open(encoding="utf-8-sig") as file:
        yield from readers.get(suffix, _json_lines)(file, config)


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(number, _TOO_LONG)
        yield line


def _json_lines(file: TextIO, _: DataConfig) -> Records:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                reason = f"{error.msg} at column {error.pos + 1}. Each line must be one JSON object"
                raise BadRow(number, f"{reason}, or a .json file one list of them") from error
            except (ValueError, RecursionError) as error:
                raise BadRow(number, error) from error


def _json(file: TextIO, config: DataConfig) -> Records:
    """A list of objects, or as many tools write under that name, an object a line."""
    is_list = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    return _json_list(file.read()) if is_list else _json_lines(file, config)


def _json_list(text: str) -> Records:
    def skip(offset: int) -> int:
        space = _SPACE.match(text, offset)
        assert space is not None
        return space.end()

    decoder, line, counted, at = json.JSONDecoder(), 1, 0, skip(text.index("[") + 1)
    try:
        while not text.startswith("]", at):
            line, counted = line + text.count("\n", counted, at), at
            value, end = decoder.raw_decode(text, at)
            if end - at > MAX_ROW_CHARACTERS:
                raise ValueError(_TOO_LONG)
            yield line, value
            if text.startswith(",", at := skip(end)):
                at = skip(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if (at := skip(at + 1)) < len(text):
            raise json.JSONDecodeError("There is more after the list", text, at)
    except json.JSONDecodeError as error:
        raise BadRow(error.lineno, f"{error.msg} at column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise BadRow(line, error) from error


def _table(file: TextIO, config: DataConfig) -> Records:
    """The header shows the separator. Cells are text, but for lists of messages."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first = next((line for line in _lines(file) if line.strip()), "")
    file.seek(0)
    unquoted, names, line = re.sub(r'"[^"]*"', "", first), list[str](), 1
    separator = max(",;\t", key=unquoted.count)
    reader = csv.reader(_lines(file), delimiter=separator, skipinitialspace=f"{separator} " in unquoted, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if names:
                    yield line, _cells_by_name(names, cells, config)
                else:
                    names = _header(cells, config)
            line = reader.line_num + 1
    except UnicodeDecodeError:
        raise
    except csv.Error as error:
        raise BadRow(line, f"{error}. Look for a quote that is not closed, or not doubled") from error
    except (ValueError, RecursionError) as error:
        raise BadRow(getattr(error, "line", line), error) from error


def _header(cells: list[str], config: DataConfig) -> list[str]:
    names = [cell.strip() for cell in cells]
    if not {config.input_key, config.input_key.partition(".")[0]} & set(names):
        shown = ", ".join(f"{name!r:.40}" for name in names[:12])
        raise ValueError(f"the first row must name the columns, with data.input_key, {config.input_key!r}: not {shown}")
    if twice := [key for key in config.keys if names.count(key) > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}")
    return names


def _cells_by_name(names: list[str], cells: list[str], config: DataConfig) -> dict[str, Any]:
    if any(map(str.strip, cells[len(names) :])) or {config.input_key, config.label_key} & set(names[len(cells) :]):
        raise ValueError(f"the row has {len(cells)} cells, and the header {len(names)}. Quote text with separators")
    row: dict[str, Any] = {name: cell or None for name, cell in zip(names, cells, strict=False)}
    if _MESSAGES.match(prompt := row.get(config.input_key) or ""):
        row[config.input_key] = structured(prompt)
    return row


def _parquet(path: Path, config: DataConfig) -> Records:
    import pyarrow.parquet

    number = 0
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            names = table.schema_arrow.names
            wanted = [name for name in names if any(name in (key, key.partition(".")[0]) for key in config.keys)]
            unread = dict.fromkeys(names)  # A message about a missing key lists them.
            for batch in table.iter_batches(1024, columns=wanted, use_threads=False):
                for row in msgspec.to_builtins(batch.to_pylist(maps_as_pydicts="strict")):
                    for key in {config.input_key, config.tool_key} & row.keys():
                        row[key] = _unpadded(row[key])
                    yield (number := number + 1), unread | row
    except (pyarrow.ArrowException, TypeError, KeyError) as error:
        raise BadRow(number + 1, f"it cannot be read as Parquet: {str(error).rstrip('.')}") from error


def _unpadded(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, and a chat template would show them."""
    if isinstance(value, dict):
        return {key: _unpadded(each) for key, each in value.items() if each is not None or key == "content"}
    return list(map(_unpadded, value)) if isinstance(value, list) else value
