"""Before a job is started: what kind it is, what its secrets are, and whether it can be wrapped at all."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence

from health.faults import Refusal
from orchestrator.wrapping import slime, trinity
from orchestrator.wrapping.dialect import Dialect

SHELLS = ("bash", "sh", "zsh", "dash")
_KINDS = {"slime": slime.Slime, "trinity": trinity.Trinity, "generic": Dialect}
_SECRET = re.compile(
    r"""(?ix) ([\w-]*(?:key|token|secret|password|passwd|credentials?)) \\?["']?
    (?:\s*[=:]\s*|\0) \\?["']? ([^\s"'\\&,}\0]{4,})"""
)
_COLUMN = re.compile(r"(input|label|metadata|tool|reward|prompt|response|eos|bos|pad)[-_](key|token)$", re.IGNORECASE)
_SWEEPING = re.compile(r"\b(pkill|killall)\b[^\n;&|]*\b(python|ray)|\bray +stop\b")
_SUBMITTING = re.compile(r"\bray +job +submit\b")
_HOW = """Put `slime-run wrap` around the training command itself, at the end of the script:

  ray job submit ... -- slime-run wrap --run-dir DIR -- python3 train.py FLAGS..."""


def secrets_in(command: Sequence[str]) -> dict[str, str]:
    """Their names, by value: in flags, in NAME=VALUE, in URLs and in JSON."""
    pairs = _SECRET.findall("\0".join(command))
    pairs += re.findall(r"--([\w-]*(?:key|token|secret|password)) +[\"']?([^\s\"']{4,})", " ".join(command))
    return {value: name.lstrip("-") for name, value in pairs if not _COLUMN.search(name) and not value.startswith("--")}


def dialect_of(command: Sequence[str], kind: str | None, progress: str | None) -> Dialect:
    if not command or not shutil.which(command[0]):
        raise Refusal(f"There is no command {command[0]!r} to run." if command else "wrap needs a command after --.")
    text = _text_of(command)
    if sweeping := _SWEEPING.search(text):
        raise Refusal(f"The script runs `{sweeping[0]}`, which would end slime-run and other jobs too. {_HOW}")
    if _SUBMITTING.search(text):
        raise Refusal(f"The command only submits a Ray job, whose flags and processes wrap cannot reach. {_HOW}")
    try:
        pattern = re.compile(progress) if progress else None
    except re.error as error:
        raise Refusal(f"--progress is not a regular expression: {error}.") from error
    kind = kind or ("trinity" if trinity.looks_like(command) else "slime" if slime.looks_like(command) else "generic")
    return _KINDS[kind](command, pattern)


def hides_slime(command: Sequence[str]) -> bool:
    return "--rollout-batch-size" in _text_of(command)


def _text_of(command: Sequence[str]) -> str:
    """The command, and the shell script that it names, without comments."""
    texts = [" ".join(command)]
    shell = os.path.basename(command[0]) in SHELLS
    for path in [word for word in command[1:] if not word.startswith("-")][:1] if shell else [shutil.which(command[0])]:
        with contextlib.suppress(OSError, ValueError), open(path or "", "rb") as file:
            text = file.read(2**20).decode(errors="replace")
            texts += [text] * bool(shell or re.match(r"#!.*\b(ba|z|da)?sh\b", text) or str(path).endswith(".sh"))
    return re.sub(r"(?m)(^|\s)#.*", "", "\n".join(texts))
