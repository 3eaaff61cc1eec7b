"""Faults that show only over several steps: a worker that leaks, and a rank that holds the others up."""

import collections
import statistics
from collections.abc import Iterator

from health.faults import Fault
from health.processes import Process
from health.text import size
from workers.shell import Notice
from workers.trainers.messages import Outcome

_STEPS, _NOISE = 3, 2**20
_SLOWER, _LOST_SECONDS = 2.0, 1.0


class Trends:
    def __init__(self, max_leak_bytes: int) -> None:
        self._max_leak = max_leak_bytes
        self._least: dict[Process, int] = {}
        self._growth: dict[Process, tuple[int, int, int]] = {}
        self._slow = collections.Counter[Process]()

    def observe(self, memory: dict[Process, int]) -> None:
        """Only the least that a process holds in a step counts: its peak is work, not a leak."""
        for process, now in memory.items():
            self._least[process] = min(now, self._least.get(process, now))

    def leakers(self) -> list[Notice]:
        """After a step: those that have grown step after step, and far past what they first held."""
        least, self._least, found = self._least, {}, []
        if least:
            before, self._growth = self._growth, {}
            for process, now in least.items():
                first, last, streak = before.get(process, (now, now, 0))
                self._growth[process] = first, now, (streak := streak + 1 if now > last + _NOISE else 0)
                if streak > _STEPS and now - first > max(self._max_leak, first):
                    fault = Fault("memory", f"it leaks: its memory has grown from {size(first)} to {size(now)}")
                    found.append(Notice(fault.of(process), process, needs="restart worker"))
        return found

    def stragglers(self, ranks: list[Process], outcomes: list[Outcome]) -> Iterator[Notice]:
        """Each is named once for each spell of slowness."""
        paces = {r: (o.seconds / o.tokens, o.tokens) for r, o in zip(ranks, outcomes, strict=True) if o.tokens}
        for rank, (pace, tokens) in paces.items():
            if others := [other for process, (other, _) in paces.items() if process != rank]:
                usual = statistics.median(others)
                slow = pace > _SLOWER * usual and (pace - usual) * tokens > _LOST_SECONDS
                self._slow[rank] = self._slow[rank] + 1 if slow else 0
                if self._slow[rank] == _STEPS:
                    cause = f"a straggler: it has been {pace / usual:.1f} times as slow as the other ranks"
                    fault = Fault("hardware", cause, advice="Look for throttling, or for another job, on its node.")
                    yield Notice(fault.of(rank), rank, "report")
