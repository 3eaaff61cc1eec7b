"""A tracker's process: follows the journal, and gives each row to TensorBoard or W&B once. SIGURG ends it."""

import json
import os
import signal
import threading
from pathlib import Path

from orchestrator import events, metrics_file, planning
from orchestrator.journal import Follower, history
from orchestrator.showing.sinks import SINKS
from workers.layout import Layout
from workers.records import checksum


def main(name: str, root: str, option: str) -> None:
    ending, layout = threading.Event(), Layout(root)
    signal.signal(signal.SIGURG, lambda *_: ending.set())
    os.nice(10)
    follower = Follower(layout.journal)
    rows, run_id = metrics_file.rows_of(layout), checksum([repr(next(history(layout.journal))).encode()])[:16]
    sink = SINKS[name](Path(root, name), json.loads(option), run_id, follower.state.settings)
    last = False
    while not last:
        last = ending.wait(0.5)
        for event in (event for entry in follower.poll() for event in entry.events):
            if isinstance(event, events.Rewound | events.Attempted):
                sink.go_back(event.steps)
            metrics_file.apply(rows, event)
        # An evaluation may yet lengthen the last row.
        state = follower.state
        config = planning.config_of(state.plan) if state.plan else None
        due = config and not state.evaluated and config.eval.is_due(state.steps, config.rollout.num_rollout)
        sink.catch_up(rows[:-1] if due else rows)
    sink.close()
