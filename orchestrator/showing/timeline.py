"""Each worker's processes and incidents over time, as lanes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from health.faults import Fault, Incident
from health.processes import Process
from health.text import duration
from orchestrator import events
from orchestrator.journal import Entry
from orchestrator.showing.charts import WIDTH, ticks

_ALWAYS = ("launcher", "supervisor", "rollout", "engine", "trainer")
_MOST_LANES = 48

Span = tuple[float, float]


class Lane(NamedTuple):
    name: str
    lives: list[Span]
    """Each process's start and width."""
    faults: list[tuple[int, Incident, Span, float]]
    """With their numbers, from the last sign of life to the recovery, and when they were noticed."""


class Timeline(NamedTuple):
    lanes: list[Lane]
    hidden: int
    ticks: list[tuple[float, str]]


def timeline(entries: Sequence[Entry], incidents: Iterable[tuple[int, Incident]], end: float) -> Timeline:
    start = entries[0].time if entries else end
    length = max(end - start, 1e-3)

    def span(first: float, last: float) -> Span:
        return round(WIDTH * (max(start, first) - start) / length, 1), round(WIDTH * max(0, last - first) / length, 1)

    lanes: dict[tuple[str, int], Lane] = {}

    def lane(role: str, index: int) -> Lane:
        return lanes.setdefault((role, index), Lane(Fault("unknown", "", role=role, index=index).who, [], []))

    for number, incident in incidents:
        fault, at = incident.fault, incident.detected_at
        back = incident.recovered_at or (end if incident.is_open else at)
        lane(fault.role, fault.index).faults.append(
            (number, incident, span(at - fault.silent_for, back), span(at, at)[0])
        )
    for process, (born, gone) in _lives(entries, end).items():
        if process.role in _ALWAYS or (process.role, process.index) in lanes:
            lane(process.role, process.index).lives.append(span(born, gone))
    shown = sorted(lanes, key=lambda key: (-len(lanes[key].faults), key[1]))[:_MOST_LANES]
    shown.sort(key=lambda key: ((*_ALWAYS, key[0]).index(key[0]), key))
    unit = next(unit for unit in (86400, 3600, 60, 1) if length >= 4 * unit or unit == 1)
    marks = [
        (WIDTH * tick * unit / length, duration(tick * unit).replace(".0", "")) for tick in ticks(0, length / unit)
    ]
    return Timeline([lanes[key] for key in shown], len(lanes) - len(shown), marks)


def _lives(entries: Sequence[Entry], end: float) -> dict[Process, Span]:
    lives, staff, last = dict[Process, Span](), dict[str, list[Process]](), 0.0

    def leave(gone: Iterable[Process], at: float) -> None:
        lives.update({process: (lives[process][0], at) for process in gone})

    for entry in entries:
        for event in entry.events:
            if isinstance(event, events.Staffed):
                leave(set(staff.get(event.owner, ())) - set(event.processes), entry.time)
                lives.update({process: (lives.get(process, (entry.time,))[0], end) for process in event.processes})
                staff[event.owner] = event.processes
            elif isinstance(event, events.Launched | events.Ended):
                at = entry.time if isinstance(event, events.Ended) else last  # One that was killed wrote no end.
                leave((process for crew in staff.values() for process in crew), at)
                staff = {}
        last = entry.time
    return lives
