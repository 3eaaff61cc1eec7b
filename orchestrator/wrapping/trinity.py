"""`trinity run`. It resumes by itself if its config says so, and exits with 0 after most failures."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from health import processes
from health.faults import Refusal
from orchestrator.config import read_yaml
from orchestrator.events import Job
from orchestrator.wrapping.dialect import Dialect, News, Resume
from orchestrator.wrapping.saves import TRACKER, Attic, read_tracker
from workers.records import write_whole

_TRAINED = re.compile(r"Training at step (\d{1,15}) finished")
_BUSY = re.compile(r"(Explore|Evaluation|Sample data|Training|Saving checkpoint|sync_weights)[\w ]* step \d+")
_FAILED = re.compile(r"Error in (Trainer|Explorer):|(Explorer|Trainer|Benchmark) failed:")
_RENAMED = re.compile(r"already exists, renamed as (.+)\.\s*$")
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)(?:,([^}]*))?\}")
_LAST_GOOD = "slime-run-last-good"
_LOST = "experiences that the explorer had made ahead of the trainer's checkpoint, unless its buffer is on disk"


def looks_like(command: Sequence[str]) -> bool:
    names = [os.path.basename(word) for word in command]
    return not {("trinity", "run"), ("trinity.cli.launcher", "run")}.isdisjoint(itertools.pairwise(names))


class Trinity(Dialect):
    kind = "trinity"

    def __init__(self, command: Sequence[str], progress: re.Pattern[str] | None) -> None:
        words = [part for word in command for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
        super().__init__(words, progress)
        self._place = next((place + 1 for place, word in enumerate(words[:-1]) if word in ("--config", "-c")), 0)
        if not self._place or not isinstance(config := read_yaml(Path(words[self._place])), dict):
            raise Refusal("`trinity run` needs --config with a YAML file.")
        self._config: dict[str, Any] = config
        self._name = _resolved(config.get("name") or "rft")
        self.saves_to = str(self._folder)
        self._copy = os.memfd_create("slime-run-config")  # It may hold keys, so it is on no disk.
        if not config.get("stages"):
            self.num_rollout = int((config.get("trainer") or {}).get("total_steps") or 0)

    @property
    def _folder(self) -> Path:
        defaults = {"checkpoint_root_dir": "", "project": "Trinity-RFT", "group": ""}
        return Path(
            *(_resolved(self._config.get(key) or value) for key, value in defaults.items()), self._name
        ).absolute()

    def resume(self, job: Job, *, first: bool, known: int, below: int | None) -> Resume:
        self._name, command = job.name or self._name, list(self.command)
        monitor = _resolved((self._config.get("monitor") or {}).get("monitor_type"))
        env = {"SLIME_RUN_WANDB": job.tag[:8]} if monitor == "wandb" else {}
        continues = self._config.get("continue_from_checkpoint", True) is True
        if first and not continues:
            return Resume(command, 0, env=env)
        if not continues:
            config = self._config | {"continue_from_checkpoint": True, "name": self._name}
            os.ftruncate(self._copy, 0)
            os.pwrite(self._copy, json.dumps(config, default=str).encode(), 0)
            command[self._place] = processes.path_of(self._copy)
        attic = Attic(self._folder)
        for good in self._folder.glob(f"{_LAST_GOOD}/*"):  # It writes them in place, and takes a torn one for none.
            if _sound(path := self._folder / good.name) is None and path.exists() and _sound(good):
                attic.rewrite(path, good.read_bytes())
        steps = None if self._config.get("stages") else read_tracker(self._folder)
        return Resume(command, steps, "" if first else _LOST, env)

    def read(self, line: str) -> News | None:
        if self._progress and self._progress.search(line):
            return super().read(line)
        if found := _TRAINED.search(line):
            return News(found[0], began=int(found[1]) - 1, trained=int(found[1]) - 1)
        if busy := _BUSY.search(line):
            phases = {
                "Saving checkpoint": "checkpoint",
                "Evaluation": "eval",
                "Training": "train",
                "Explore": "generate",
            }
            return News(busy[0], phases.get(busy[1]))  # type: ignore[arg-type]
        if renamed := _RENAMED.search(line):
            self._name = renamed[1]
            return News(name=renamed[1])
        return News(failed=True) if _FAILED.search(line) else None

    def saved_steps(self) -> int | None:
        for path in (self._folder / TRACKER, *self._folder.glob("*_meta.json")):
            with contextlib.suppress(OSError):
                if (content := _sound(path)) and content != _sound(good := self._folder / _LAST_GOOD / path.name):
                    good.parent.mkdir(exist_ok=True)
                    write_whole(good, [content])
        return read_tracker(self._folder)


def _resolved(value: object) -> str:
    return _VARIABLE.sub(lambda found: os.environ.get(found[1], (found[2] or "").strip(" '\"")), str(value))


def _sound(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        json.loads(content := path.read_bytes())
        return content
    return None
