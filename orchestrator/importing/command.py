"""The command: the config goes to standard output or a file, and what was left out to standard error."""

import io
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from health.faults import Refusal
from orchestrator import config as configs
from orchestrator.config import Settings
from orchestrator.exits import FINISHED
from orchestrator.importing import flags
from orchestrator.importing.conversion import Conversion
from orchestrator.paths import anchor
from orchestrator.progress import say


def import_args(words: Sequence[str], output: Path | None) -> int:
    """The words may begin with the rest of slime's command, which tells `train_async.py` from `train.py`."""
    last = max((place for place, word in enumerate(words) if word == "--"), default=-1)
    command, given = flags.split(words[last + 1 :])
    conversion = Conversion(given, asynchronous=any(word.endswith("train_async.py") for word in command))
    text = _yaml(anchor(conversion.settings, [Path.cwd()]))
    try:
        if output:
            with output.open("x", encoding="utf-8") as file:
                file.write(text)
        else:
            sys.stdout.buffer.write(text.encode())
    except OSError as error:
        raise Refusal(f"Cannot write {output or 'the config'}: {error.strerror}.") from error
    for paragraph in _remarks(conversion):
        say(textwrap.fill(paragraph, 120, subsequent_indent="  ", break_on_hyphens=False), sys.stderr)
    return FINISHED


def _remarks(conversion: Conversion) -> Iterator[str]:
    for reason, names in conversion.dropped.items():
        yield f"Dropped, as {reason}: {' '.join(names)}"
    yield from (f"Note: {note}" for note in conversion.notes)


def _yaml(settings: Settings) -> str:
    """In the manual's order, and without the switches and lists that are as they would be anyway."""
    tree: dict[str, Any] = {}
    for key, field in configs.KEYS.items():
        if key in settings and (settings[key] or settings[key] not in (field.default, {})):
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = settings[key]
    writer, text = YAML(), io.StringIO()
    writer.width = 4096
    writer.dump(tree, text)
    return text.getvalue()
