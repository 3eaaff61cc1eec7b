"""The fold of the journal's events: all that a new supervisor needs to know."""

from typing import Any

from msgspec import Struct, field, structs

from health import view
from health.faults import Fault, Incident
from health.processes import Process
from orchestrator import events
from orchestrator.accounts import Accounts
from orchestrator.events import Event, Job, Plan, Step
from workers.samples import Batch, Shard, WeightVersion
from workers.trainers.messages import Checkpoint

_INCIDENTS = 1000
_INCIDENTS_WITH_EVIDENCE = 100
_RECENT_ROLLOUTS = 20


class Wrapping(Struct):
    """Where a wrapped job stands. It has no history of ours."""

    job: Job
    attempts: int = 0
    steps: int = 0
    saved_steps: int = 0
    metrics_end: int = 0
    kept_seconds: float = 0.0


class State(Struct):
    plan: Plan | None = None
    wrapping: Wrapping | None = None
    launch: events.Launched | None = None
    status: view.State = "stopped"
    phase: view.Phase | None = None
    diagnosis: Fault | None = None
    staff: dict[str, list[Process]] = {}

    lineage: int = 0
    pretrained: WeightVersion | None = None
    history: list[Step] = []
    """From the step that made the oldest checkpoint on, or from the first."""
    batch: Batch | None = None
    """The next rollout's, once it is stored."""
    ahead: Batch | None = None
    """In an async run, the one after that."""
    baseline: dict[str, float] | None = None
    """The evaluation before training."""
    evaluation: tuple[Shard, ...] = ()
    """The newest one's samples."""
    exported: int = 0
    warning: str = ""
    checkpoints: list[Checkpoint] = []
    exact: bool = True
    last_metrics: dict[str, float] = {}

    incidents: list[Incident] = []
    fault_counts: dict[str, int] = {}
    shrunk: dict[str, int] = {}
    """How often, in this launch, a role's memory setting has been halved."""
    avoided: list[str] = []
    skip: bool = False
    set_aside: list[int] = []
    """How many groups, in each of the last rollouts."""

    began_at: float | None = None
    step_began_at: float | None = None
    saved_at: float | None = None
    last_at: float = 0.0
    disturbed: bool = False
    calm_steps: int = 0
    calm_seconds: float = 0.0
    accounts: Accounts = field(default_factory=Accounts)

    @property
    def settings(self) -> dict[str, Any]:
        if self.wrapping:
            return self.wrapping.job.settings | {"rollout.num_rollout": self.wrapping.job.num_rollout}
        return self.plan.settings if self.plan else {}

    @property
    def steps(self) -> int:
        """How many rollouts have been trained on, which is also the next rollout_id."""
        return self.history[-1].weights.steps if self.history else self.wrapping.steps if self.wrapping else 0

    @property
    def weights(self) -> WeightVersion | None:
        return self.history[-1].weights if self.history else self.pretrained

    @property
    def drawn(self) -> int:
        return self.history[-1].drawn if self.history else 0

    @property
    def frontier(self) -> tuple[int, int, int]:
        """The first rollout that is not stored, its first prompt, and how many have been put back before it."""
        if last := self.ahead or self.batch:
            return self.steps + (2 if self.ahead else 1), last.end, last.put_back
        return self.steps, self.drawn, self.history[-1].put_back if self.history else 0

    @property
    def evaluated(self) -> bool:
        return self.history[-1].evaluated if self.history else self.baseline is not None

    @property
    def metrics_end(self) -> int:
        return last.metrics_end if (last := self._last) else 0

    @property
    def kept_seconds(self) -> float:
        return last.kept_seconds if (last := self._last) else 0.0

    @property
    def saved_steps(self) -> int:
        if self.wrapping:
            return self.wrapping.saved_steps
        return self.checkpoints[-1].weights.steps if self.checkpoints else 0

    @property
    def replays_from_pretrained(self) -> bool:
        return not self.history or self.history[0].weights.steps == 1

    @property
    def oldest_steps(self) -> int | None:
        """The earliest state that the run folder can still bring back."""
        if self.replays_from_pretrained:
            return 0
        return self.checkpoints[0].weights.steps if self.checkpoints else None

    @property
    def _last(self) -> Step | Wrapping | None:
        return self.history[-1] if self.history else self.wrapping

    @property
    def _keep(self) -> int:
        return int(self.settings["checkpoint.keep"])

    def steps_after(self, steps: int) -> list[Step]:
        return [step for step in self.history if step.weights.steps > steps]

    def useful_seconds(self, seconds: float, estimate: float) -> float:
        """How much of a step's time went to kept work: for a disturbed one, what an undisturbed one takes."""
        typical = self.calm_seconds / self.calm_steps if self.calm_steps else estimate
        return min(seconds, typical) if self.disturbed else seconds

    def apply(self, event: Event, time: float) -> None:
        self.accounts.note(event, time, self)
        match event:
            case events.Planned():
                self.plan = event.plan
            case events.Launched():
                if self.status == "finished" and self.began_at is not None:
                    self.began_at += time - self.last_at  # A finished run loses no time.
                self.launch, self.status, self.phase, self.diagnosis = event, "starting", None, None
                self.shrunk, self.avoided, self.skip, self.step_began_at, self.disturbed = {}, [], False, None, False
                self.staff = {}
            case events.Staffed():
                self.staff[event.owner] = event.processes
                if not event.processes:
                    del self.staff[event.owner]
            case events.Loaded():
                self.pretrained = event.weights
            case events.Entered():
                self.status, self.phase = "running", event.phase
                self.step_began_at = self.step_began_at or time
                self.began_at = self.began_at or time
            case events.Wrapped():
                self.wrapping = structs.replace(self.wrapping, job=event.job) if self.wrapping else Wrapping(event.job)
            case events.Attempted() | events.Progressed() | events.Checkpointed():
                self._follow_job(event, time)
            case events.Stored():
                assert self.ahead is None, "no rollout is more than one step ahead"
                self.batch, self.ahead = (self.batch, event.batch) if self.batch else (event.batch, None)
                self.set_aside = [*self.set_aside, event.batch.set_aside][-_RECENT_ROLLOUTS:]
            case events.Committed():
                assert event.step.weights.steps == self.steps + 1 and self.batch, "a rollout is trained on once"
                if not self.disturbed:
                    self.calm_steps += 1
                    self.calm_seconds += event.step.kept_seconds - self.kept_seconds
                self.history.append(event.step)
                self.last_metrics, self.exact = event.metrics, event.step.exact
                self.batch, self.ahead = self.ahead, None
                self.skip, self.disturbed, self.step_began_at = False, False, time
            case events.Evaluated():
                self._note_evaluation(event)
            case events.Exported():
                self.exported = event.steps
            case events.Warned():
                self.warning = event.text
            case events.Replayed():
                self.history[-1] = structs.replace(self.history[-1], weights=event.weights, exact=False)
                self.exact, self.saved_at = False, 0.0
            case events.Saved():
                self.checkpoints = [*self.checkpoints, event.checkpoint][-self._keep :]
                self.saved_at = time
                if len(self.checkpoints) == self._keep:
                    self.history = self.steps_after(self.checkpoints[0].weights.steps - 1)
            case events.Lost():
                self.checkpoints = [kept for kept in self.checkpoints if kept.name != event.checkpoint]
            case events.Rewound():
                self._rewind(event.steps)
            case events.Diverged():
                self.exact, self.pretrained = False, None  # On another layout, the same weights have another digest.
            case events.Noticed():
                self._note(event.incident)
            case events.Recovered():
                self._close_incidents(time)
            case events.Ended():
                self.status, self.phase, self.diagnosis, self.staff = event.state, None, event.diagnosis, {}
                if event.state == "finished":
                    self._close_incidents(time)
        self.last_at = time

    def _rewind(self, steps: int) -> None:
        self.last_metrics = self.last_metrics if steps == self.steps else {}
        self.history = [step for step in self.history if step.weights.steps <= steps]
        self.checkpoints = [kept for kept in self.checkpoints if kept.weights.steps <= steps]
        self.exact = self.history[-1].exact if self.history else True
        self.lineage, self.batch, self.skip, self.set_aside = self.lineage + 1, None, False, []
        self.ahead, self.exported = None, self.exported if self.exported <= steps else 0
        if not steps:
            self.pretrained, self.baseline, self.warning = None, None, ""

    def _follow_job(self, event: events.Attempted | events.Progressed | events.Checkpointed, time: float) -> None:
        job = self.wrapping
        assert job is not None
        if isinstance(event, events.Checkpointed):
            job.saved_steps, self.saved_at = event.steps, time
            return
        job.metrics_end, job.kept_seconds = event.metrics_end, event.kept_seconds
        if isinstance(event, events.Progressed):
            job.steps, self.last_metrics = int(event.metrics["rollout_id"]) + 1, event.metrics
            self.status, self.disturbed, self.step_began_at = "running", False, time
            self.began_at = self.began_at or time
            return
        self.last_metrics = self.last_metrics if event.steps == job.steps else {}
        self.exact &= not job.attempts  # Its samples are drawn anew.
        job.attempts, job.steps, self.phase = job.attempts + 1, event.steps, None
        if event.lost and self.incidents and not (last := self.incidents[-1]).recovered_at:
            self.incidents[-1] = structs.replace(last, lost=event.lost)

    def _note_evaluation(self, event: events.Evaluated) -> None:
        self.evaluation = event.shards
        if not self.history:
            self.baseline = event.metrics
            return
        self.history[-1] = structs.replace(self.history[-1], metrics_end=event.metrics_end, evaluated=True)
        self.last_metrics = self.last_metrics and self.last_metrics | event.metrics

    def _note(self, incident: Incident) -> None:
        fault = incident.fault
        self.incidents = [*self.incidents[1 - _INCIDENTS :], incident]
        if len(self.incidents) > _INCIDENTS_WITH_EVIDENCE:  # It stays in the event.
            old = self.incidents[place := -_INCIDENTS_WITH_EVIDENCE - 1]
            self.incidents[place] = structs.replace(old, fault=structs.replace(old.fault, evidence=""))
        key = f"{fault.role}/{fault.kind}"
        self.fault_counts[key] = self.fault_counts.get(key, 0) + 1
        self.disturbed |= incident.action not in ("report", "set aside") and self.step_began_at is not None
        match incident.action:
            case "shrink memory":
                role = fault.role.removesuffix("_actor")
                self.shrunk[role] = self.shrunk.get(role, 0) + 1
                self.exact &= role != "trainer"  # The size of an engine's batch changes no sample.
            case "avoid node":
                self.avoided.append(fault.node)
            case "skip batch":
                self.skip, self.exact = True, False
            case "set aside":
                self.exact = False

    def _close_incidents(self, time: float) -> None:
        self.incidents = [i if i.recovered_at else structs.replace(i, recovered_at=time) for i in self.incidents]
