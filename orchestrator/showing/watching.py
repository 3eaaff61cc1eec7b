"""`status --watch`: a panel on a terminal, and otherwise a line for each change."""

import json
import time
from collections.abc import Iterator

from health.view import ACTIVE, RunView
from orchestrator.journal import Follower
from orchestrator.progress import clock, describe_fault, incident_line, is_a_terminal, one_line, say
from orchestrator.status import read_view
from workers.layout import Layout


def watch(layout: Layout, *, as_json: bool) -> None:
    if is_a_terminal() and not as_json:
        from orchestrator.showing.screen import Screen

        with Screen(stays=True) as screen:
            for view in _views(layout):
                screen.show(view)
        return
    shown, told = None, None
    for view in _views(layout):
        if shown == (shown := (view.state, view.phase, view.rollout_id, view.processes, view.incidents[-1:])):
            continue
        if as_json:
            print(json.dumps(view.to_json()), flush=True)
            continue
        count = sum(view.fault_counts.values())
        news = min(count, 5) if told is None else count - told
        for incident in view.incidents[max(0, len(view.incidents) - news) :]:
            say(f"{clock(incident.detected_at)}  {incident_line(incident)}")
        say(f"{clock(time.time())}  {one_line(view)}")
        if view.diagnosis:
            say(describe_fault(view.diagnosis))
        told = count


def _views(layout: Layout) -> Iterator[RunView]:
    follower = Follower(layout.journal)
    while True:
        yield (view := read_view(layout, follower))
        if view.state not in ACTIVE:
            return
        time.sleep(0.5)
