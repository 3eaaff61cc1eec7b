"""metrics.jsonl, a view of the journal. Each row has its own offset, so writing one twice changes nothing."""

import contextlib
import json
import os

from health.faults import Refusal
from orchestrator import events
from orchestrator.journal import history
from orchestrator.state import State
from workers.layout import Layout
from workers.records import write_whole


def row(metrics: dict[str, float]) -> bytes:
    return json.dumps(metrics | {"rollout_id": int(metrics["rollout_id"])}).encode() + b"\n"


def growth(more: dict[str, float]) -> int:
    """By how many bytes these lengthen a row."""
    return len(json.dumps(more))


def write_last(layout: Layout, state: State) -> None:
    """Adds the last step's row, or mends the file if that is not all that it lacks. A failure never ends a run."""
    last = row(state.last_metrics) if state.last_metrics else b""
    start = state.metrics_end - len(last)
    with contextlib.suppress(OSError, Refusal):
        layout.metrics.touch()
        if not start <= layout.metrics.stat().st_size <= state.metrics_end:
            rebuild(layout)
            return
        with layout.metrics.open("r+b") as file:
            os.pwrite(file.fileno(), last, start)


def rebuild(layout: Layout) -> None:
    rows: list[dict[str, float]] = []
    for entry in history(layout.journal):
        for event in entry.events:
            if isinstance(event, events.Committed):
                rows.append(event.metrics)
            elif isinstance(event, events.Evaluated) and rows:
                rows[-1] = rows[-1] | event.metrics
            elif isinstance(event, events.Rewound):
                del rows[event.steps :]
    write_whole(layout.metrics, [b"".join(map(row, rows))])
