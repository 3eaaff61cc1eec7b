"""Writing trained weights as a Hugging Face folder."""

import glob
import itertools
import json
import os
import secrets
import shutil
from pathlib import Path

import torch

from health.faults import Fault, FaultError
from workers.forking.inside import owner
from workers.models import pieces, weights
from workers.models.source import Model
from workers.models.text import Tokenizer
from workers.records import is_intact, sync_folder
from workers.samples import WeightVersion

_NOTE = "slime-run.json"


class Exporter:
    def __init__(self, source: Model) -> None:
        self._source = source

    def write(self, paths: list[str], out: str, dtype: str = "float32") -> None:
        # Loaded in full, so that transformers knows the names under which the original stores its tensors.
        model = weights.pretrained_model(self._source.folder(), getattr(torch, dtype))
        pieces.fill(weights.tensors_of(model), owner.counting(pieces.read(paths)))
        model.save_pretrained(out)
        Tokenizer(self._source).inner.save_pretrained(out)

    def publish(self, files: dict[str, str], version: WeightVersion, wanted: str, dtype: str) -> str:
        """The folder appears whole, and replaces nothing: if its name is taken by other weights, it gets a number."""
        note = json.dumps({"rollout_id": version.steps - 1, "weights": version.digest, "dtype": dtype}).encode()
        names = (Path(f"{wanted}.{number}" if number else wanted) for number in itertools.count())
        out = next(name for name in names if not os.path.lexists(name) or _note_in(name) == note)
        for stale in out.parent.glob(f".{glob.escape(out.name)}.????????.part"):
            shutil.rmtree(stale, ignore_errors=True)
        if out.exists():
            return str(out)
        for path, expected in files.items():
            if not is_intact(Path(path), expected, owner.advance):
                raise FaultError(Fault("checkpoint", f"{path} is damaged or missing", "", "Resume the run.", False))
        (draft := out.with_name(f".{out.name}.{secrets.token_hex(4)}.part")).mkdir(parents=True)
        try:
            self.write(list(files), str(draft), dtype)
            (draft / _NOTE).write_bytes(note)
            for written in owner.counting([*draft.iterdir(), draft]):
                sync_folder(written)
            draft.rename(out)
            sync_folder(out.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return str(out)


def _note_in(folder: Path) -> bytes | None:
    return (folder / _NOTE).read_bytes() if (folder / _NOTE).is_file() else None
