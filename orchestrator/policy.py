"""What to do about a fault. It decides; the supervisor and the launcher act.

Each kind of fault has a ladder of actions. A fault that returns at the same place, before the run has got past the
rollout at which it struck, takes the next rung. Past the last, the run stops. So budgets refill with progress.
"""

from collections.abc import Sequence
from typing import NamedTuple

from health.faults import Action, Fault, Incident

_RESTARTS = 5
_SKIP_WINDOW, _MOST_SKIPS = 10, 2
_NODE_WINDOW, _MOST_ON_ONE_NODE = 20, 5
_SET_ASIDE_FLOOR = 20


class Decision(NamedTuple):
    action: Action
    reason: str


def decide(
    fault: Fault,
    rollout_id: int,
    history: Sequence[Incident],
    *,
    needs: Action | None = None,
    elsewhere: bool = False,
    wrapped: bool = False,
) -> Decision:
    """`history` is this launch's. `needs` is the only action that can help, if the reporter knows that there is one.

    `elsewhere` says that the run could do without the fault's node. A `wrapped` job can only be restarted whole.
    """
    if not fault.retryable:
        return Decision("stop", "a restart cannot help")
    charged = [incident for incident in history if incident.charged]
    place = (fault.role, fault.index, fault.kind)
    count = sum((i.fault.role, i.fault.index, i.fault.kind) == place and i.rollout_id >= rollout_id for i in charged)
    ladder = [needs] * _RESTARTS if needs else _job_ladder(fault) if wrapped else _ladder(fault, elsewhere)
    if count >= len(ladder):
        return Decision("stop", f"it happened {count + 1} times at rollout {rollout_id}")
    action = ladder[count]
    skips = sum(i.action == "skip batch" and i.rollout_id > rollout_id - _SKIP_WINDOW for i in charged)
    if action == "skip batch" and skips >= _MOST_SKIPS:
        return Decision("stop", f"{skips} of the last {_SKIP_WINDOW} batches were skipped for it already")
    if action == "restart worker" and elsewhere and _only_there(fault, rollout_id, charged):
        return Decision("avoid node", f"{fault.node} keeps failing, and no other node does")
    return Decision(action, f"{count + 1} of at most {len(ladder)} at this rollout")


def _ladder(fault: Fault, elsewhere: bool) -> list[Action]:
    restart: list[Action] = ["restart worker"]
    avoid: list[Action] = ["avoid node"] if elsewhere else []
    match fault.kind, fault.role:
        case "disk", _:
            return ["wait for room"] * 3
        case _, "ray_head" | "raylet" | "ray_starter":
            return ["restart everything"] * _RESTARTS
        case _, "supervisor" | "driver":
            return [*restart * _RESTARTS, "restart everything"]
        case "hardware", _:
            return avoid or restart * 2
        case "numerical", "trainer":
            return ["retry", "skip batch"]
        case "numerical", _:
            return restart
        case "memory", "trainer" | "trainer_actor" | "engine" | "engine_actor":
            return [*restart, *(["shrink memory"] * 8)]  # type: ignore[list-item]
        case "connection", _:
            return [*(["retry"] * 3), *restart * 2, "restart group", *avoid]  # type: ignore[list-item]
        case "unknown", _:
            return [*restart * 2, "restart group"]
    return [*restart * _RESTARTS, "restart group", *avoid]


def _job_ladder(fault: Fault) -> list[Action]:
    match fault.kind, fault.role:
        case "disk", _:
            return ["wait for room"] * 3
        case "checkpoint", _:
            return ["roll back"] * 3
        case _, "ray_head":
            return ["restart everything"] * _RESTARTS
        case "memory" | "numerical" | "sample" | "unknown" | "startup", _:
            return ["restart job", "restart everything"]
    return ["restart job", "restart job", *["restart everything"] * 3]  # type: ignore[list-item]


def _only_there(fault: Fault, rollout_id: int, charged: Sequence[Incident]) -> bool:
    recent = [
        i.fault for i in charged if i.rollout_id > rollout_id - _NODE_WINDOW and i.fault.kind in ("crash", "hang")
    ]
    return len(recent) >= _MOST_ON_ONE_NODE and all(earlier.node == fault.node for earlier in recent)


def too_many_set_aside(counts: Sequence[int], batch_size: int, share: float) -> bool:
    """`counts` has the groups set aside in each recent rollout, the present one last."""
    if share >= 1 or not counts[-1]:
        return False
    return counts[-1] == batch_size > 1 or sum(counts) > share * max(len(counts) * batch_size, _SET_ASIDE_FLOOR)
