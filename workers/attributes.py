"""What plug-ins set on a sample, as JSON that gives the same values back. Nothing is pickled."""

import base64
import contextlib
import enum
import math
from collections.abc import Callable
from typing import Any

from workers.samples import Sample

_TAG = "__is__"
_OF_THE_RESPONSE = ("response", "tokens", "response_length", "rollout_log_probs", "loss_mask", "status")
_HELD_APART = frozenset(["index", "group_index", "evaluation", *_OF_THE_RESPONSE])
_MAKERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "float": float,
    "bytes": base64.b64decode,
}


class Unstorable(TypeError):
    pass


def of(sample: Sample) -> dict[str, Any]:
    """Packed, without those that a completion has fields for."""
    packed = {}
    for name in (name for name in vars(sample) if name not in _HELD_APART):
        try:
            packed[name] = pack(getattr(sample, name))
        except (Unstorable, RecursionError) as error:
            advice = "Use numbers, text, lists and dicts, or delete it before returning"
            raise Unstorable(f"sample.{name} cannot be stored: {error}. {advice}") from None
    return packed


def storable(sample: Sample) -> dict[str, Any]:
    """The same, without those that cannot be."""
    return storable_items({name: value for name, value in vars(sample).items() if name not in _HELD_APART})


def storable_items(values: dict[Any, Any]) -> dict[str, Any]:
    packed = {}
    for name, value in values.items():
        with contextlib.suppress(Unstorable, RecursionError):
            packed[pack(str(name))] = pack(value)
    return packed


def changes(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in now.items() if name not in before or before[name] != value}


def pack(value: Any) -> Any:
    match value:
        case enum.Enum():
            return pack(value.value)
        case None | bool():
            return value
        case int():
            return int(value)
        case float():
            return float(value) if math.isfinite(value) else {_TAG: "float", "of": str(float(value))}
        case str():
            return value.encode(errors="replace").decode()
        case bytes():
            return {_TAG: "bytes", "of": base64.b64encode(value).decode()}
        case list():
            return list(map(pack, value))
        case tuple():
            return {_TAG: "tuple", "of": list(map(pack, value))}
        case set() | frozenset():
            return {_TAG: "set" if isinstance(value, set) else "frozenset", "of": sorted(map(pack, value), key=repr)}
        case dict() if all(isinstance(key, str) for key in value) and _TAG not in value:
            return {pack(key): pack(each) for key, each in value.items()}
        case dict():
            return {_TAG: "dict", "of": [[pack(key), pack(each)] for key, each in value.items()]}
    if hasattr(value, "tolist"):  # numpy and torch
        return pack(value.tolist())
    raise Unstorable(f"it holds a {type(value).__name__}")


def unpack(value: Any) -> Any:
    if isinstance(value, dict):
        if _TAG in value:
            return _MAKERS[value[_TAG]](unpack(value["of"]))
        return {key: unpack(each) for key, each in value.items()}
    return list(map(unpack, value)) if isinstance(value, list) else value
