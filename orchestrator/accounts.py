"""The part of the journal's fold that is only for people to look at: totals over a run's whole life, and its trend."""

from typing import TYPE_CHECKING

from msgspec import Struct

from health import totals
from health.totals import Totals
from health.view import ACTIVE, Point
from orchestrator import events

if TYPE_CHECKING:
    from orchestrator.state import State

_TREND = 60
_RESTARTS = ("restart", "shrink memory", "avoid node", "wait for room")


class Accounts(Struct):
    totals: Totals = {}
    meters: dict[str, Totals] = {}
    """What each living actor has been credited with."""
    trend: list[Point] = []
    broken: bool = False
    moved_at: float | None = None
    """When the launch began, or last trained on a rollout."""

    def note(self, event: events.Event, time: float, before: "State") -> None:
        own = self.totals
        if before.last_at and before.status != "finished":
            totals.add(own, f"seconds/{self._activity(event, before)}", max(0.0, time - before.last_at))
        match event:
            case events.Launched():
                self.meters, self.moved_at = {}, time
            case events.Metered():
                for key, value in event.totals.items():
                    totals.add(own, key, max(0, value - self.meters.get(event.owner, {}).get(key, 0)))
                self.meters[event.owner] = event.totals
            case events.Staffed(processes=[]):
                self.meters.pop(event.owner, None)
            case events.Stored():
                totals.add(own, "groups", before.settings.get("rollout.batch_size", 0))
                totals.add(own, "set aside", event.batch.set_aside)
            case events.Committed(metrics=row) | events.Progressed(metrics=row):
                kept = event.step.kept_seconds if isinstance(event, events.Committed) else event.kept_seconds
                rollout_id = int(row.get("rollout_id", before.steps))
                point = Point(rollout_id, row.get("rollout/raw_reward"), kept - before.kept_seconds)
                self.trend, self.moved_at = [*self.trend[1 - _TREND :], point], time
                own["lost"] = max(own.get("lost", 0), time - (before.began_at or time) - kept)
                totals.add(own, "tokens", row.get("rollout/tokens", 0))
            case events.Replaying():
                totals.add(own, "replayed", event.steps)
            case events.Rewound() | events.Attempted():
                totals.add(own, "redone", max(0, before.steps - event.steps))
                self.trend = [point for point in self.trend if point.rollout_id < event.steps]
            case events.Noticed(incident=incident):
                fault = incident.fault
                totals.add(own, f"restarts/{fault.role}/{fault.kind}", incident.action.startswith(_RESTARTS))
                self.broken |= incident.is_open
                if incident.charged:
                    totals.observe(own, "detect", fault.silent_for)
            case events.Recovered() | events.Ended(state="finished"):
                self.broken = False
                for incident in (incident for incident in before.incidents if incident.is_open):
                    totals.observe(own, "recover", time - incident.detected_at)

    def _activity(self, event: events.Event, before: "State") -> str:
        """What the time up to this event went to. A launcher that is killed writes nothing."""
        launch = before.launch.id if before.launch else None
        anew = isinstance(event, events.Planned | events.Launched)
        if (
            before.status not in ACTIVE
            or anew
            or (isinstance(event, events.Noticed) and event.incident.launch != launch)
        ):
            return "stopped" if launch else "starting"
        return "recovering" if self.broken else before.phase or "starting"
