"""A run as seen from outside: what `status` prints and `/metrics` exports."""

from typing import Any, Literal

from msgspec import Struct, structs

from health.faults import Fault, Incident
from health.processes import Process
from health.totals import Totals

State = Literal["starting", "running", "recovering", "finished", "stopped", "failed"]
Phase = Literal["generate", "train", "sync", "eval", "checkpoint"]
ACTIVE = ("starting", "running", "recovering")


class Point(Struct, frozen=True, array_like=True):
    rollout_id: int
    reward: float | None
    seconds: float
    """Without what faults added."""


class RunView(Struct, frozen=True):
    state: State
    phase: Phase | None
    rollout_id: int | None
    num_rollout: int
    goodput: float
    exact: bool
    metrics_url: str | None
    weights: str | None
    """The digest of the last committed weights."""
    checkpoint: int | None
    """The rollout_id of the newest checkpoint."""
    checkpoint_time: float | None
    last_metrics: dict[str, float]
    processes: list[Process]
    incidents: list[Incident]
    fault_counts: dict[str, int]
    """Over the run's whole life, by "role/kind"."""
    diagnosis: Fault | None
    """Why a failed run stopped."""
    warning: str | None
    """Why nothing is being learnt."""
    seconds_left: float | None
    progress_time: float | None
    """When the launch began, or last trained on a rollout."""
    start_time: float | None
    """When the first rollout began."""
    trend: list[Point]
    totals: Totals

    @property
    def trained(self) -> int:
        return 0 if self.rollout_id is None else self.rollout_id + 1

    def to_json(self) -> dict[str, Any]:
        public = {name: value for name, value in structs.asdict(self).items() if name != "totals"}
        return public | {
            "processes": [{"role": p.role, "index": p.index, "pid": p.pid, "node": p.node} for p in self.processes],
            "incidents": [_flatten(incident) for incident in self.incidents],
            "trend": [structs.asdict(point) for point in self.trend],
            "diagnosis": self.diagnosis and structs.asdict(self.diagnosis),
        }


def _flatten(incident: Incident) -> dict[str, Any]:
    fields = structs.asdict(incident)
    return structs.asdict(fields.pop("fault")) | fields
