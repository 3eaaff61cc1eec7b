"""A run as its journal and its lock show it, whether it is live or not."""

import statistics
import time

from health.view import ACTIVE, RunView
from orchestrator.folder import is_locked, read_holder
from orchestrator.journal import Follower
from orchestrator.state import State
from workers.layout import Layout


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
    elif status in ACTIVE and any(incident.is_open for incident in state.incidents):
        status = "recovering"
    active = status in ACTIVE and not preparing
    planned, paces = (
        state.settings.get("rollout.num_rollout", 0),
        [p.seconds for p in state.accounts.trend if p.seconds > 0],
    )
    return RunView(
        state=status,
        phase=state.phase if active else None,
        rollout_id=state.steps - 1 if state.steps else None,
        num_rollout=planned,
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
        seconds_left=max(0, planned - state.steps) * statistics.fmean(paces) if paces and planned and active else None,
        progress_time=state.accounts.moved_at,
        start_time=state.began_at,
        trend=state.accounts.trend,
        totals=state.accounts.totals,
    )


def goodput(state: State, now: float | None) -> float:
    """Up to `now` in a live run, where the step in hand counts as kept so far as it is undisturbed."""
    if state.began_at is None:
        return 1.0
    end = now or state.step_began_at or state.last_at
    in_hand = state.useful_seconds(end - state.step_began_at, 0.0) if state.step_began_at else 0.0
    return min(1.0, (state.kept_seconds + in_hand) / (end - state.began_at)) if end > state.began_at else 1.0
