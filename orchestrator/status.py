"""A run as its journal and its lock show it, whether it is live or not."""

import time

from health.view import RunView
from orchestrator.folder import is_locked, read_holder
from orchestrator.journal import Follower
from orchestrator.state import State
from workers.layout import Layout

ACTIVE = ("starting", "running", "recovering")


def read_view(layout: Layout, follower: Follower | None = None) -> RunView:
    # The lock is looked at first: a launcher lets go of it only after its last entry.
    live = is_locked(layout)
    follower = follower or Follower(layout.journal)
    follower.poll()
    state = follower.state
    live = live or (state.status in ACTIVE and is_locked(layout))
    holder = read_holder(layout) if live else None
    preparing = live and (state.launch is None or holder is None or holder.launch != state.launch.id)
    staff = [process for processes in state.staff.values() for process in processes]
    staff = [p for p in staff if (p.is_alive() if p.is_local else live and not preparing)]
    status = state.status
    if preparing:
        status, staff = "starting", [holder.process] if holder else []
    elif status in ACTIVE and not live:
        status = "stopped"
    elif status in ACTIVE and any(i.charged and not i.recovered_at and i.action != "stop" for i in state.incidents):
        status = "recovering"
    active = status in ACTIVE and not preparing
    return RunView(
        state=status,
        phase=state.phase if active else None,
        rollout_id=state.steps - 1 if state.steps else None,
        num_rollout=state.settings.get("rollout.num_rollout", 0),
        goodput=goodput(state, time.time() if active else None),
        exact=state.exact and (state.settings.get("deterministic", True) or not state.incidents),
        metrics_url=state.launch.metrics_url if state.launch and active else None,
        weights=state.weights.digest if state.weights else None,
        checkpoint=state.saved_steps - 1 if state.saved_steps else None,
        checkpoint_time=state.saved_at or None,
        last_metrics=state.last_metrics,
        processes=list(dict.fromkeys(staff)),
        incidents=state.incidents,
        fault_counts=state.fault_counts,
        diagnosis=None if preparing else state.diagnosis,
        warning=state.warning or None,
    )


def goodput(state: State, now: float | None) -> float:
    """Up to `now` in a live run, where the step in hand counts as kept so far as it is undisturbed."""
    if state.began_at is None:
        return 1.0
    end = now or state.step_began_at or state.last_at
    in_hand = state.useful_seconds(end - state.step_began_at, 0.0) if state.step_began_at else 0.0
    return min(1.0, (state.kept_seconds + in_hand) / (end - state.began_at)) if end > state.began_at else 1.0
