"""Making other people's text safe to keep and to show."""

import os
import re

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER|S)|SECRET|PASSWORD|PASSWD|CREDENTIAL|API_?KEY|ACCESS_KEY|WEBHOOK|_KEY$", re.IGNORECASE
)
_SECRET_VALUE = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ALSO_HIDDEN: dict[str, str] = {}


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_secret(name: str, value: object) -> bool:
    """For a setting. A short `eos_token` or `answer_key` is none."""
    doubtful = re.search(r"(?<!api_)(?<!access_)key$|token", name, re.IGNORECASE)
    return is_secret_name(name) and isinstance(value, str) and len(value) >= (16 if doubtful else 1)


def hide(more: dict[str, str]) -> None:
    """From now on, `redact` hides these too. They are by value, with their names."""
    _ALSO_HIDDEN.update(more)


def secrets() -> dict[str, str]:
    """Their names, by value. The longest come first, as one may hold another."""
    found = {value: name for name, value in os.environ.items() if len(value) >= 8 and is_secret_name(name)}
    return dict(sorted((found | _ALSO_HIDDEN).items(), key=lambda item: -len(item[0])))


def redact(text: str, known: dict[str, str] | None = None) -> str:
    """Hides `secrets`, passwords in URLs and bearer tokens. The result can be encoded as UTF-8."""
    for value, name in (secrets() if known is None else known).items():
        text = text.replace(value, f"<{name}>")
    if "://" in text or "Bearer " in text:
        text = _SECRET_VALUE.sub("<hidden>", text)
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def size(count: float) -> str:
    """A number of bytes, for a person."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
