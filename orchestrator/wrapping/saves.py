"""slime's checkpoints: which are whole, and making it load the right one. Nothing is deleted unasked."""

import contextlib
import io
import json
import pickle
import pickletools
import re
import shutil
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

from workers.records import write_whole

TRACKER = "latest_checkpointed_iteration.txt"


class Attic:
    """Where a job's files go that have to make way: a new folder beside them, made when first needed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.folder: Path | None = None

    def move(self, path: Path) -> None:
        if path.exists():
            path.rename(self._place(path))

    def rewrite(self, path: Path, content: bytes) -> None:
        if path.exists() and path.read_bytes() != content:
            write_whole(self._place(path), [path.read_bytes()])
        elif path.exists():
            return
        write_whole(path, [content])

    def _place(self, path: Path) -> Path:
        if self.folder is None:
            (parent := self._root / "slime-run-backups").mkdir(exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-", time.gmtime()), dir=parent))
        return self.folder / f"was-{path.name}"


def read_tracker(folder: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int((folder / TRACKER).read_bytes())
    return None


class Saves:
    def __init__(self, root: Path, *, models: bool, positions: bool, background: bool) -> None:
        """Whether the job saves models, saves data positions, and finishes a model's save in the background."""
        self.root, self._models, self._positions, self._background = root, models, positions, background

    def model(self, rollout_id: int) -> Path:
        return self.root / f"iter_{rollout_id:07d}"

    def position(self, rollout_id: int) -> Path:
        return self.root / "rollout" / f"global_dataset_state_dict_{rollout_id}.pt"

    def begun(self) -> list[int]:
        """The rollout_ids of which there is any part, newest first."""
        names = [path.name for pattern in ("iter_*", "rollout/global_*.pt") for path in self.root.glob(pattern)]
        found = (re.fullmatch(r"iter_(\d{7,})|global_dataset_state_dict_(\d+)\.pt", name) for name in names)
        return sorted({int(each[1] or each[2]) for each in found if each}, reverse=True)

    def newest(self, below: int | None = None) -> int | None:
        return next((n for n in self.begun() if (below is None or n < below) and self.is_whole(n)), None)

    def is_whole(self, rollout_id: int) -> bool:
        committed = self.root / "rollout" / f"committed_{rollout_id}.json"  # In later versions, in place of a position.
        if self._positions and not (_is_saved(self.position(rollout_id)) or _is_saved(committed)):
            return False
        if not self._models:
            return True
        folder = self.model(rollout_id)
        files = [path for path in folder.rglob("*") if path.is_file()]
        if not files or not all(_has_its_end(path) for path in files if path.suffix == ".pt"):
            return False
        if any(path.suffix == ".distcp" for path in files):
            return (folder / ".metadata").exists() and _is_saved(folder / "metadata.json")
        # The position is written after the model, unless that is saved in the background.
        return (self._positions and not self._background) or rollout_id <= (read_tracker(self.root) or 0)

    def go_back_to(self, rollout_id: int | None, attic: Attic) -> None:
        """Later ones must go: slime would save over them in place, and a save that was cut off would look whole."""
        if rollout_id is None:
            attic.move(self.root / TRACKER)
        elif read_tracker(self.root) != rollout_id:
            attic.rewrite(self.root / TRACKER, str(rollout_id).encode())
        for later in (n for n in self.begun() if rollout_id is None or n > rollout_id):
            attic.move(self.position(later))
            attic.move(self.model(later))

    def take_back_a_batch(self, rollout_id: int, groups: int, attic: Attic) -> bool:
        """train_async.py has drawn the next rollout's prompts when it saves. Says if the position is now right."""
        try:
            with zipfile.ZipFile(self.position(rollout_id)) as archive:
                entries = {entry: archive.read(entry) for entry in archive.infolist()}
            (entry,) = (entry for entry in entries if entry.filename.endswith("/data.pkl"))
            held = _PlainUnpickler(io.BytesIO(entries[entry])).load()
            drawn, epoch, offset = held["sample_group_index"], held["epoch_id"], held["sample_offset"]
            if drawn != (rollout_id + 2) * groups:
                return bool(drawn == (rollout_id + 1) * groups)
            if (offset := offset - groups) < 0:
                epoch, offset = epoch - 1, offset + (drawn - held["sample_offset"]) // epoch
            held |= {"sample_index": held["sample_index"] // drawn * (drawn - groups)}
        except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError, zipfile.BadZipFile, pickle.PickleError):
            return False
        entries[entry] = pickle.dumps(
            held | {"sample_group_index": drawn - groups, "epoch_id": epoch, "sample_offset": offset}, 2
        )
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for each, data in entries.items():
                archive.writestr(each.filename, data)
        attic.rewrite(self.position(rollout_id), content.getvalue())
        return True

    def prune(self, keep: int) -> None:
        whole = [n for n in self.begun() if self.is_whole(n)][:keep]
        for old in (n for n in self.begun() if len(whole) == keep and n < whole[-1]):
            self.position(old).unlink(missing_ok=True)  # First, so that what is left never looks whole.
            shutil.rmtree(self.model(old), ignore_errors=True)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")


def _has_its_end(path: Path) -> bool:
    """torch.save writes a zip file, whose index comes last."""
    with path.open("rb") as file:
        return not b"PK\x03\x04".startswith(file.read(4)) or zipfile.is_zipfile(file)


def _is_saved(path: Path) -> bool:
    """For small files. Nothing is unpickled."""
    try:
        content = path.read_bytes()
        if content.startswith(b"PK"):
            return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
        _ = list(pickletools.genops(content)) if content.startswith(b"\x80") else json.loads(content)
    except (OSError, ValueError, zipfile.BadZipFile):
        return False
    return True
