"""Faults that wait for a decision, and the incidents that they become."""

import contextlib
import time
from typing import NamedTuple

from msgspec import structs

from health.config import HealthConfig
from health.diagnosis import of_hang
from health.faults import Action, Incident
from health.processes import Process
from health.text import redact
from orchestrator import folder, policy
from orchestrator.events import Event, Noticed
from orchestrator.state import State
from workers.layout import Layout
from workers.shell import Notice

_KEPT_STACKS = 20
_FORGIVEN_AFTER = 24 * 3600


class Trouble(NamedTuple):
    notice: Notice
    cure: tuple[Event, ...] = ()
    """Journalled with the incident, unless the run stops."""


class TroubleError(Exception):
    def __init__(self, trouble: Trouble) -> None:
        super().__init__(trouble.notice.fault.cause)
        self.trouble = trouble


class Interrupted(Exception):
    """A call failed. The fault behind it is on its way to the supervisor by another road."""


def judge(
    trouble: Trouble, state: State, launch: str, *, elsewhere: bool = False, stacks: str | None = None
) -> Incident:
    notice, fault = trouble.notice, trouble.notice.fault
    history = [incident for incident in state.incidents if incident.launch == launch]
    wrapped = state.wrapping is not None
    if wrapped and not state.steps:  # With no progress to refill the budgets, time does.
        history = [incident for incident in history if incident.detected_at > time.time() - _FORGIVEN_AFTER]
    action, reason = policy.decide(
        fault, state.steps, history, needs=notice.needs, elsewhere=elsewhere, wrapped=wrapped
    )
    if action == "stop" and fault.retryable:
        fault, reason = structs.replace(fault, cause=f"{fault.cause} ({reason})", retryable=False), ""
    detected_at = min(time.time(), notice.detected_at)  # Another node's clock may be ahead.
    return Incident(fault, action, launch, state.steps, detected_at, None, notice.id, True, reason, stacks)


def settled(notice: Notice, state: State, launch: str) -> Noticed:
    """The incident for a fault that needed no decision, and is over."""
    assert notice.handled is not None
    now = time.time()
    return Noticed(
        Incident(notice.fault, notice.handled, launch, state.steps, min(now, notice.detected_at), now, notice.id)
    )


def hang(process: Process, what: str, seconds: float, detail: str = "", needs: Action | None = None) -> Notice:
    fault = of_hang(what, seconds, detail).of(process)
    return Notice(fault, process, needs=needs, id=f"hang/{process.machine}/{process.pid}/{process.started}")


def frozen(process: Process, config: HealthConfig, whole: Process | None = None) -> Notice:
    """`whole` is the server that it is a part of."""
    who = "it" if whole in (None, process) else f"its {process.role}"
    return hang(whole or process, f"frozen: {who} has not run", config.frozen_timeout)


def save_stacks(layout: Layout, culprit: Process, stacks: str) -> str | None:
    """Returns the file's name. Only the newest are kept."""
    path = layout.logs / f"stacks-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{culprit.role}-{culprit.index}.txt"
    with contextlib.suppress(OSError):
        folder.remove(sorted(layout.logs.glob("stacks-*"))[: 1 - _KEPT_STACKS])
        path.write_bytes(redact(stacks).encode())
        return str(path.relative_to(layout.root))
    return None
