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
    write_whole(layout.metrics, [b"".join(map(row, rows_of(layout)))])


def rows_of(layout: Layout) -> list[dict[str, float]]:
    rows: list[dict[str, float]] = []
    for event in (event for entry in history(layout.journal) for event in entry.events):
        apply(rows, event)
    return rows


def apply(rows: list[dict[str, float]], event: events.Event) -> None:
    if isinstance(event, events.Committed | events.Progressed):
        cut_back(rows, event.metrics["rollout_id"])
        rows.append(event.metrics)
    elif isinstance(event, events.Evaluated) and rows:
        rows[-1] = rows[-1] | event.metrics
    elif isinstance(event, events.Rewound | events.Attempted):
        cut_back(rows, event.steps)


def cut_back(rows: list[dict[str, float]], rollout_id: float) -> list[dict[str, float]]:
    """Removes those from that rollout on, and returns them."""
    cut = []
    while rows and rows[-1]["rollout_id"] >= rollout_id:
        cut.append(rows.pop())
    return cut
