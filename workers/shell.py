"""What every actor is inside: idempotent calls, fencing, a lease, child processes, and a pulse that tells all."""

import asyncio
import collections
import contextlib
import itertools
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from health import processes
from health.diagnosis import of_exception
from health.faults import Action, Fault, Fenced
from health.limits import share_of_a_core
from health.probes import TICK, FreezeWatch, Sighting, ticks
from health.processes import Process, Vitals
from health.stacks import read_stacks
from health.totals import Totals
from workers.context import Context
from workers.forking import spare
from workers.forking.child import Child, ChildFailed, ChildGone
from workers.forking.wire import Activity, Spec

_REMEMBERED_CALLS = 16


class Notice(Struct, frozen=True):
    """A fault on its way to the supervisor. It is sent again until the supervisor has journalled it."""

    fault: Fault
    process: Process
    """Whom a restart would end."""
    handled: Action | None = None
    """What has been done about it already, if no decision is needed."""
    witness_of: Process | None = None
    """The notice is void if this process has been replaced: its own fault explains this one."""
    needs: Action | None = None
    """The only action that can help, if there is one."""
    detected_at: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class Pulse(Struct, frozen=True):
    serial: int
    processes: list[Process]
    notices: list[Notice]
    progress: int
    activity: Activity
    suspect: Process
    """Who is to blame if `progress` stands still."""
    sighting: Sighting
    vitals: dict[Process, Vitals]
    totals: Totals
    """Since its birth."""
    share: float = 1.0
    """Of a core, on its machine."""


class Reply(Struct, frozen=True):
    value: Any
    failed: bool
    pulse: Pulse


def first_error(error: BaseException) -> BaseException:
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class Shell:
    POLLS: frozenset[str] = frozenset()
    """Methods whose return is no progress."""

    def __init__(self, identity: Process, context: Context, address: str) -> None:
        """`address` is the node's, on which a child may listen."""
        os.environ.update(context.env)
        self.identity, self.context, self.address = identity, context, address
        self.children: dict[Process, Child] = {}
        self.progress = 0
        self.totals: Totals = {}
        self._turn = (0, 0)
        self._serials = itertools.count(1)
        self._notices: dict[str, Notice] = {}
        self._changed = asyncio.Event()
        self._running: dict[asyncio.Task[tuple[Any, bool]], tuple[str, tuple[Any, ...]]] = {}
        self._calls: collections.OrderedDict[int, asyncio.Task[tuple[Any, bool]]] = collections.OrderedDict()
        self._watched: list[Process] = []
        self._sighting = Sighting()
        self._vitals: dict[Process, Vitals] = {}
        self._unheard = 0
        self._share = 1.0
        self._ticker = asyncio.create_task(self._tick())

    async def call(self, turn: tuple[int, int], key: int, method: str, *args: Any) -> Reply:
        """Runs `method` once however often a call with this key arrives, and not while the same work is running.

        `turn` is the supervisor's epoch and attempt. A call from an earlier turn is refused.
        """
        if turn < self._turn:
            raise Fenced
        self._take_turn(turn)
        if key not in self._calls:
            task = next((task for task, work in self._running.items() if work == (method, args)), None)
            if task is None or task.done():
                self._running[task := asyncio.create_task(self._run(method, args))] = (method, args)
                task.add_done_callback(self._running.pop)
            self._calls[key] = task
            while len(self._calls) > _REMEMBERED_CALLS:
                self._calls.popitem(last=False)
        value, failed = await asyncio.shield(self._calls[key])
        return Reply(value, failed, self._pulse())

    async def pulse(self, epoch: int, watched: list[Process], journalled: list[str], pause: int = 1) -> Pulse:
        """Answers as soon as there is news, and otherwise after `pause` ticks."""
        if epoch < self._turn[0]:
            raise Fenced
        self._take_turn(max(self._turn, (epoch, 0)))
        self._watched, self._unheard = watched, 0
        for key in journalled:
            self._notices.pop(key, None)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), pause * TICK)
        self._changed.clear()
        return self._pulse()

    async def stacks(self, of: list[Process]) -> str:
        return await read_stacks(of)

    async def end(self, doomed: list[Process], reason: Fault) -> None:
        """Kills processes of this machine, and sees them gone."""
        for child in [self.children[process] for process in doomed if process in self.children]:
            await child.dismiss(reason)
        await asyncio.to_thread(processes.kill, doomed)

    def post(self, notice: Notice) -> None:
        self._notices[notice.id] = notice
        self._changed.set()

    def report(self, error: BaseException) -> None:
        if not isinstance(
            error := first_error(error), ChildGone
        ):  # A death is reported once, when the child is buried.
            culprit = error.process if isinstance(error, ChildFailed) else self.identity
            self.post(Notice(of_exception(error).of(culprit), culprit))

    def roster(self) -> list[Process]:
        return [self.identity, *self.children]

    def activity(self) -> tuple[Activity, Process]:
        """What it is doing, and which of its processes is at it."""
        return ("working" if self._running else "idle"), self.identity

    async def spawn(
        self, role: str, index: int, target: str, *args: Any, descriptors: Sequence[int] = (), python: str | None = None
    ) -> Child:
        """Forks a child, or starts it in another interpreter, and constructs `target` in it."""
        spec = Spec(role, index, target, str(self.context.layout.log(role, index)), dict(os.environ), python=python)
        child = self.adopt(await Child.start(spec, None if python else spare.address(self.context.launch), descriptors))
        try:
            await child.call("__init__", *args)
        except ChildGone:
            raise
        except BaseException:
            await child.dismiss()
            raise
        return child

    def adopt(self, child: Child) -> Child:
        self.children[child.process] = child
        self._changed.set()
        child.ended.add_done_callback(lambda _: self._bury(child))
        return child

    def on_death(self, child: Child, fault: Fault) -> None:
        self.post(Notice(fault, child.process))

    def _take_turn(self, turn: tuple[int, int]) -> None:
        if turn[0] > self._turn[0]:  # A full disk ends the supervisor, and the next one starts when there is room.
            self._notices = {key: notice for key, notice in self._notices.items() if notice.fault.kind != "disk"}
        self._turn = turn

    def _bury(self, child: Child) -> None:
        del self.children[child.process]
        self.progress += child.progress
        self._changed.set()
        if not child.dismissed:
            self.on_death(child, child.ended.result())

    async def _run(self, method: str, args: tuple[Any, ...]) -> tuple[Any, bool]:
        try:
            return await getattr(self, method)(*args), False
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self.report(error)
        finally:
            self.progress += method not in self.POLLS
        return None, True

    def _pulse(self) -> Pulse:
        progress = self.progress + sum(child.progress for child in self.children.values())
        notices = list(self._notices.values())
        serial, roster, (activity, suspect), totals = (
            next(self._serials),
            self.roster(),
            self.activity(),
            dict(self.totals),
        )
        return Pulse(
            serial, roster, notices, progress, activity, suspect, self._sighting, self._vitals, totals, self._share
        )

    async def _tick(self) -> None:
        watch = FreezeWatch(self.context.health.frozen_timeout)
        while self._unheard < ticks(self.context.health.lease):
            await asyncio.sleep(TICK)
            self._unheard += 1
            before, self._sighting = self._sighting, watch.tick(self._watched)
            if self._sighting != before:
                self._changed.set()
            self._vitals, self._share = processes.vitals(self.roster()), share_of_a_core()
        os._exit(0)  # No supervisor has asked for a long time: give the hardware back.
