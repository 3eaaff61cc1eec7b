"""The journal's events: everything that can happen to a run. Changing one changes the run folder's format."""

from typing import Any, Literal

from msgspec import Struct

from health.faults import Fault, Incident
from health.processes import Process
from health.totals import Totals
from health.view import Phase
from workers.data.corpus import Corpus
from workers.models.source import Model
from workers.samples import Batch, Shard, WeightVersion
from workers.trainers.messages import Checkpoint, Lesson


class Plan(Struct, frozen=True):
    settings: dict[str, Any]
    """Every setting in force."""
    given: dict[str, Any]
    """Those that the last `launch` command was given."""
    config_folder: str
    address: str | None
    model: Model
    data_digest: str
    corpora: dict[str, Corpus] = {}
    """By the evaluation sets' names. Training's has none."""
    reference: Model | None = None


class Step(Struct, frozen=True):
    """A committed step, and the run's totals after it."""

    lesson: Lesson
    weights: WeightVersion
    drawn: int
    """How many prompts have been drawn."""
    metrics_end: int
    """The length of metrics.jsonl."""
    kept_seconds: float
    exact: bool
    put_back: int = 0
    evaluated: bool = False


class Job(Struct, frozen=True):
    """Someone else's program, under `wrap`."""

    kind: Literal["slime", "trinity", "generic"]
    command: tuple[str, ...]
    """With its secrets hidden."""
    tag: str
    """Marks its processes, over all attempts."""
    num_rollout: int
    saves_to: str
    settings: dict[str, Any]
    name: str = ""
    """What the job has named itself, if that is not what it was told."""


class _Event(Struct, frozen=True, tag=True, tag_field="event"):
    pass


class Planned(_Event, frozen=True):
    plan: Plan


class Launched(_Event, frozen=True):
    id: str
    metrics_url: str


class Staffed(_Event, frozen=True):
    """The processes of one actor, or of the launcher. None, once it has gone."""

    owner: str
    processes: list[Process]


class Loaded(_Event, frozen=True):
    """The pretrained model's weights."""

    weights: WeightVersion


class Entered(_Event, frozen=True):
    phase: Phase


class Stored(_Event, frozen=True):
    batch: Batch


class Committed(_Event, frozen=True):
    step: Step
    metrics: dict[str, float]


class Evaluated(_Event, frozen=True):
    """The committed weights' scores. They extend the last row of metrics.jsonl, or before training go in the first."""

    metrics: dict[str, float]
    shards: tuple[Shard, ...]
    metrics_end: int


class Exported(_Event, frozen=True):
    steps: int
    path: str


class Warned(_Event, frozen=True):
    """About the learning, and not a fault. With no text, the last warning no longer holds."""

    text: str


class Wrapped(_Event, frozen=True):
    job: Job


class Attempted(_Event, frozen=True):
    """The job is started, with so many rollouts behind it. `lost` is what its checkpoint does not hold."""

    steps: int
    lost: str
    metrics_end: int
    kept_seconds: float


class Progressed(_Event, frozen=True):
    """The job has trained on a rollout. Rows from that rollout_id on give way to this one."""

    metrics: dict[str, float]
    metrics_end: int
    kept_seconds: float


class Checkpointed(_Event, frozen=True):
    """The job's newest whole checkpoint has so many rollouts behind it."""

    steps: int


class Metered(_Event, frozen=True):
    """What an actor has counted since its birth."""

    owner: str
    totals: Totals


class Replaying(_Event, frozen=True):
    """The trainers are taking this many committed steps again."""

    steps: int


class Replayed(_Event, frozen=True):
    """A replay ended in other bits than the journal had, as it does on another layout."""

    weights: WeightVersion


class Saved(_Event, frozen=True):
    checkpoint: Checkpoint


class Lost(_Event, frozen=True):
    checkpoint: str


class Rewound(_Event, frozen=True):
    """A new lineage, in which `steps` rollouts have been trained on."""

    steps: int


class Diverged(_Event, frozen=True):
    """From here on, the result is not that of an undisturbed run."""

    reason: str


class Noticed(_Event, frozen=True):
    incident: Incident


class Recovered(_Event, frozen=True):
    """Every part is in working order again."""


class Ended(_Event, frozen=True):
    state: Literal["finished", "stopped", "failed"]
    diagnosis: Fault | None = None


Event = (
    Planned
    | Launched
    | Staffed
    | Loaded
    | Entered
    | Stored
    | Committed
    | Evaluated
    | Exported
    | Warned
    | Wrapped
    | Attempted
    | Progressed
    | Checkpointed
    | Metered
    | Replaying
    | Replayed
    | Saved
    | Lost
    | Rewound
    | Diverged
    | Noticed
    | Recovered
    | Ended
)
