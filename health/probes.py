"""Telling frozen and stuck from slow.

Time is counted in the observer's own ticks, never read from a clock: an observer that was itself paused or
starved has seen nothing, and must not blame anyone for it. Against a deadline for work, a tick counts only for the
share of it in which that work could have had a core.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec import Struct

from health.limits import share_of_a_core
from health.processes import Process, cpu_time, is_runnable, is_stopped

TICK = 0.5
_STALL_MARGIN = 10


def ticks(seconds: float) -> int:
    return math.ceil(seconds / TICK)


async def expires(future: asyncio.Future[Any], seconds: float, share: Callable[[], float] = lambda: 1.0) -> bool:
    """Waits for `future`, and says whether this process lived through `seconds` without its finishing."""
    waited = 0.0
    while waited < ticks(seconds):
        await asyncio.wait([future], timeout=min(TICK, seconds))
        if future.done():
            return False
        waited += share()
    return True


async def stalls(work: asyncio.Future[Any], seconds: float) -> bool:
    """As `expires`, for work that needs this machine's cores."""
    return await expires(work, seconds, share_of_a_core)


async def within(seconds: float, condition: Callable[[], Awaitable[bool]]) -> bool:
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(TICK)
    return True


class Sighting(Struct, frozen=True):
    frozen: tuple[Process, ...] = ()
    gone: tuple[Process, ...] = ()


class FreezeWatch:
    """Looks at processes from outside. Every process of a run wakes on a timer, so a live one always gains CPU time.

    Frozen means gaining none, and having no thread that waits for a core, at every tick for `timeout` seconds.
    Another maker's process has no such timer, and counts as frozen only while it is stopped.
    """

    def __init__(self, timeout: float) -> None:
        self._limit = ticks(timeout)
        self._still: dict[Process, tuple[int | None, int]] = {}

    def tick(self, processes: Iterable[Process]) -> Sighting:
        before, self._still, gone = self._still, {}, []
        for process in processes:
            if not process.is_local:
                continue
            if not process.is_alive():
                gone.append(process)
                continue
            now = cpu_time(process.pid)
            then, count = before.get(process, (None, 0))
            still = now == then and (is_stopped(process.pid) if process.foreign else not is_runnable(process.pid))
            self._still[process] = (now, count + 1 if still else 0)
        return Sighting(tuple(p for p, (_, count) in self._still.items() if count >= self._limit), tuple(gone))


class StallWatch:
    """Notices a counter that has stopped while there is work to do.

    The deadline is `floor` seconds, or `margin` times the longest pause that it has lived through, if that is more.
    """

    def __init__(self, floor: float, margin: int = _STALL_MARGIN) -> None:
        self._floor, self._margin = ticks(floor), margin
        self._longest = self._waited = 0.0
        self._lived = 0
        self._counter: object = None

    @property
    def seconds(self) -> float:
        """For how long the counter has stood still, however little of that counted against the deadline."""
        return self._lived * TICK

    def reset(self) -> None:
        self._waited = self._lived = 0

    def tick(self, counter: object, *, busy: bool, loose: float | None = None, share: float = 1.0) -> bool:
        """Says whether the deadline has passed. With `loose`, that is the deadline, and nothing is learnt."""
        if busy and counter == self._counter:
            self._waited += share
            self._lived += 1
        else:
            if loose is None:
                self._longest = max(self._longest, self._waited)
            self._counter = counter
            self.reset()
        return self._waited >= max(self._floor, self._margin * self._longest, ticks(loose or 0))
