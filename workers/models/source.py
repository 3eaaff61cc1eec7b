"""Finding a model's files, and telling whether they are still the same ones."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from health.faults import Refusal
from workers.records import checksum

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_DOWNLOADS = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_MEANINGFUL = (*_WEIGHTS, "config.json", "generation_config.json", "tokenizer*", "chat_template.*")
_ENDS = 2**20


class Model(Struct, frozen=True):
    name: str
    revision: str | None
    """The hub commit, or None for a folder."""
    fingerprint: str
    family: str

    def folder(self) -> str:
        """Its files on this node."""
        return str(_fetch(self.name, self.revision)) if self.revision else self.name


class ModelFacts(Struct, frozen=True):
    """What only transformers can tell."""

    context_length: int
    stop_tokens: tuple[int, ...]
    weight_bytes: int
    probe: tuple[int, ...] = ()
    """The tokens of a text on which an engine must agree with the trainer."""
    vocabulary: int = 2**31

    @property
    def snapshot_bytes(self) -> int:
        """The weights and AdamW's two moments."""
        return 3 * self.weight_bytes


def guess_facts(name: str) -> ModelFacts | None:
    """From a size in the name, such as the 1.7B of Qwen3-1.7B."""
    if found := re.search(r"(?<![\w.])(\d+(?:\.\d+)?)([BM])(?![a-z])", name, re.IGNORECASE):
        return ModelFacts(0, (), int(4 * float(found[1]) * {"b": 1e9, "m": 1e6}[found[2].lower()]))
    return None


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


class HubUnreachable(Refusal):
    """It has not said that there is no such model."""


def find_model(name: str, known: Model | None = None, *, sketch: bool = False) -> Model:
    """`name` is an absolute path or a hub name. A hub model that the run knows stays at the commit that it had.

    For a `sketch`, no weights are downloaded, and the model serves only to be inspected.
    """
    on_hub, revision = is_hub_name(name), known.revision if known and known.name == name else None
    folder = _fetch(name, revision, weights=not sketch) if on_hub else Path(name)
    if not folder.is_dir():
        raise Refusal(
            f"There is no model folder {name}. Set `model` to a folder, or to a name on the Hugging Face hub."
        )
    try:
        family = str(json.loads((folder / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"The model {name} has no readable config.json that names a model_type: {error}.") from error
    if on_hub and sketch:
        return Model(str(folder), None, "", family)
    if not _has_weights(folder):
        raise Refusal(f"The model {name} lacks its weights (*.safetensors), or some of them.")
    return Model(name, folder.name if on_hub else None, checksum(_sketch(folder)), family)


def _has_weights(folder: Path) -> bool:
    if (index := folder / "model.safetensors.index.json").exists():
        return all((folder / part).exists() for part in re.findall(r'"([^"]+\.safetensors)"', index.read_text("utf-8")))
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _sketch(folder: Path) -> Iterator[bytes]:
    """The size and both ends of each file. All of the weights are checked when they are loaded."""
    for path in sorted({path for pattern in _MEANINGFUL for path in folder.glob(pattern) if path.is_file()}):
        length = path.stat().st_size
        with path.open("rb") as file:
            yield f"{path.name}/{length}".encode() + file.read(_ENDS)
            file.seek(max(0, length - _ENDS))
            yield file.read()


def _fetch(name: str, revision: str | None, *, weights: bool = True) -> Path:
    """The cached copy if it is whole, so that nothing leaves the machine. Otherwise a download."""
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import (
        EntryNotFoundError,
        HFValidationError,
        LocalEntryNotFoundError,
        RepositoryNotFoundError,
    )

    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str):
            folder = Path(cached).parent
            if _has_weights(folder) and any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
                return folder
        ignored = ["*/*"] if weights else ["*/*", *_WEIGHTS]
        # The commit that the files come from. A caching mirror's API may name another, which it cannot list.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=_DOWNLOADS, ignore_patterns=ignored))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        absent = isinstance(error, RepositoryNotFoundError | EntryNotFoundError | HFValidationError)
        uncached = isinstance(error, LocalEntryNotFoundError)  # Raised when the hub gave no answer.
        kind = Refusal if absent and not uncached else HubUnreachable
        raise kind(f"The model {name} is not a folder here, and could not be had from the hub: {reason}") from error
