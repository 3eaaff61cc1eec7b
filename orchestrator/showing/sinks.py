"""TensorBoard and W&B, each kept level with the rows of metrics.jsonl."""

import bisect
import contextlib
import importlib
import os
import time
from pathlib import Path
from typing import Any

from workers.records import write_whole

Rows = list[dict[str, float]]


def _since(rows: Rows, rollout_id: int) -> Rows:
    return rows[bisect.bisect_left(rows, rollout_id, key=lambda row: int(row["rollout_id"])) :]


def _figures(row: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in ("rollout_id", "time")}


class TensorBoard:
    """One event file, which is written anew after a start or a rewind. So no step is ever in it twice."""

    def __init__(self, folder: Path, *_: Any) -> None:
        self._folder, self._next = folder, 0
        self._writer: Any = None
        self._event = importlib.import_module("tensorboard.compat.proto.event_pb2").Event
        self._records = importlib.import_module("tensorboard.summary.writer.record_writer").RecordWriter
        folder.mkdir(exist_ok=True)

    def catch_up(self, rows: Rows) -> None:
        if fresh := self._writer is None:
            self._writer, self._next = self._records(open(self._folder / "next", "wb")), 0  # noqa: SIM115
            self._writer.write(self._event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for row in _since(rows, self._next):
            summary = {"value": [{"tag": name, "simple_value": value} for name, value in _figures(row).items()]}
            event = self._event(wall_time=row["time"], step=int(row["rollout_id"]), summary=summary)
            self._writer.write(event.SerializeToString())
            self._next = event.step + 1
        self._writer.flush()
        if fresh:
            for old in self._folder.glob("events.out.tfevents.*.slime-run"):
                old.unlink()
            (self._folder / "next").rename(self._folder / f"events.out.tfevents.{time.time():.6f}.slime-run")

    def go_back(self, steps: int) -> None:
        if steps < self._next:
            self.close()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


class Wandb:
    """It takes no step back, so a rollout that is done again keeps its first figures."""

    def __init__(self, folder: Path, project: str, run_id: str, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb, self._mark = importlib.import_module("wandb"), folder / "next"
        folder.mkdir(exist_ok=True)
        quiet = wandb.Settings(console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True)
        name = os.environ.get("WANDB_NAME", folder.parent.name)
        self._run = wandb.init(project=project, id=run_id, name=name, resume="allow", dir=folder.parent, settings=quiet)
        self._run.config.update(settings, allow_val_change=True)
        self._next = self._run.step
        with contextlib.suppress(OSError, ValueError):
            if self._run.offline:  # No server says how far it has got.
                self._next = int(self._mark.read_text())

    def catch_up(self, rows: Rows) -> None:
        for row in _since(rows, self._next):
            self._run.log(_figures(row), step=int(row["rollout_id"]), commit=True)
            self._next = int(row["rollout_id"]) + 1

    def go_back(self, steps: int) -> None:
        pass

    def close(self) -> None:
        self._run.finish()
        write_whole(self._mark, [str(self._next).encode()])


SINKS: dict[str, type[TensorBoard | Wandb]] = {"tensorboard": TensorBoard, "wandb": Wandb}
