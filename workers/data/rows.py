"""From records to rows that a run can use. A bad one is refused, and never passed over."""

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from health.faults import Refusal
from workers.data import formats
from workers.data.config import DataConfig
from workers.rewards.config import RewardConfig

_MISSING: Any = object()


class Row(NamedTuple):
    line: int
    prompt: str | list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]
    tools: list[Any] | None = None
    file: str = ""
    """Unless the data is one file of text."""


def read_rows(config: DataConfig, reward: RewardConfig, *, raw_messages: bool = False) -> Iterator[Row]:
    """With `raw_messages`, a plug-in will make text of them."""
    sources = formats.sources(config)
    for source in sources:
        file, line = source.path if len(sources) > 1 or source.path.lower().endswith(".parquet") else "", 0
        try:
            for line, fields in formats.records(source, config):
                yield Row(line, *_parse(fields, config, reward, raw_messages), file)
        except (ValueError, RecursionError) as error:
            line = error.line if isinstance(error, formats.BadRow) else line
            raise Refusal(f"{source.where(line)}: {error}.") from error
        if not line:
            raise Refusal(f"{source.path} has no rows{'' if source.rows == slice(None) else ' in that range'}.")


def _parse(fields: Any, config: DataConfig, reward: RewardConfig, raw_messages: bool) -> tuple[Any, Any, Any, Any]:
    if not isinstance(fields, dict):
        raise ValueError("each line must be one JSON object, or a .json file one list of them")
    prompt = _required(fields, config.input_key, "data.input_key")
    if isinstance(prompt, list) and prompt and all(isinstance(m, dict) and "role" in m for m in prompt):
        if not (config.apply_chat_template or raw_messages):
            raise ValueError("the prompt is a list of messages, which needs data.apply_chat_template: true")
    elif not isinstance(prompt, str) or not prompt.strip():
        raise ValueError(f"{config.input_key!r} must be text that is not empty, or a list of messages with roles")
    metadata = _optional(fields, config.metadata_key, dict) or {}
    tools = _optional(fields, config.tool_key, list) if config.tool_key else None
    label, needed = None, reward.needs_label(metadata)
    if config.label_key:  # A plug-in may need no label, but a key that the user named has to be there.
        named = needed or config.label_key != "label"
        label = _required(fields, config.label_key, "data.label_key") if named else fields.get("label")
    if needed and not _is_answer(label):
        key = repr(config.label_key) if config.label_key else "a column that data.label_key names"
        inside = f". Name a key within it, as in {config.label_key}.KEY" if isinstance(label, dict) else ""
        raise ValueError(f"the {reward.type_of(metadata)} reward needs text or a number in {key}{inside}")
    try:
        msgspec.json.encode([prompt, label, tools])
    except UnicodeEncodeError as error:
        raise ValueError("the text holds half of a surrogate pair, which is no character") from error
    return prompt, label, metadata, tools


def _is_answer(label: Any) -> bool:
    is_scalar = isinstance(label, str | int | float) and not isinstance(label, bool)
    return is_scalar and label == label and bool(str(label).strip())  # pandas writes NaN for a missing one.


def _find(fields: Any, key: str) -> Any:
    """`a.b` is the key b within a, unless there is one of that very name."""
    if not isinstance(fields, dict):
        return _MISSING
    outer, dot, inner = key.partition(".")
    if key in fields or not dot or outer not in fields:
        return fields.get(key, _MISSING)
    return _find(formats.structured(within) if isinstance(within := fields[outer], str) else within, inner)


def _required(fields: dict[str, Any], key: str, setting: str) -> Any:
    if (value := _find(fields, key)) is _MISSING:
        nested = [f"{outer}.{inner}" for outer, held in fields.items() if isinstance(held, dict) for inner in held]
        nearest = ", ".join(map(repr, difflib.get_close_matches(key, [*fields, *nested], n=8, cutoff=0))) or "none"
        raise ValueError(f"there is no key {key!r}. Set {setting} to one of the row's keys: {nearest}")
    return value


def _optional(fields: dict[str, Any], key: str, kind: type) -> Any:
    if (value := _find(fields, key)) is _MISSING or not value:
        return None
    try:
        value = formats.structured(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"in {key!r}, {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{key!r} must be a JSON {'object' if kind is dict else 'list'}")
    return value or None
