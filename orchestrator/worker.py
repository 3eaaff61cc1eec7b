"""The supervisor's hold on one actor: calls that survive a cut connection, and a pulse that is always being taken."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import tenacity
from msgspec import structs
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from health.diagnosis import of_exception
from health.faults import Fault, Fenced
from health.processes import Process
from orchestrator import actors
from orchestrator.troubles import Interrupted
from workers.context import Context
from workers.shell import Notice, Pulse, Reply


class Employer(Protocol):
    turn: tuple[int, int]
    journalled: dict[str, bool]
    workers: dict[str, "Worker"]

    @property
    def pause(self) -> int: ...
    def report(self, notice: Notice) -> None: ...
    def restaff(self, worker: "Worker") -> None: ...
    def watched_by(self, worker: "Worker") -> list[Process]: ...


class Worker:
    def __init__(self, employer: Employer, name: str, handle: Any, known: list[Process]) -> None:
        """`known` is what the journal says its processes are, in case it never answers."""
        self.name, self.handle, self.processes = name, handle, known
        _, self.role, index, self.seat, _ = name.split("/", 4)
        self.pinned_to, _, self.gpu = self.seat.partition(":")
        """The node that it must be on, and the GPU there that it shares with an engine."""
        self.index = int(index)
        self.birth: actors.Birth | None = None
        self.pulse: Pulse | None = None
        self.silent = 0
        """Ticks since it last answered, less those that it has been told to wait."""
        self.unborn = 0.0
        """Ticks in which Ray could have started its process, and has not."""
        self.cut: tuple[RayError, float] | None = None
        self.hosted = asyncio.Event()
        self._employer, self._heard_at, self._pause = employer, time.monotonic(), 1

    @staticmethod
    def make_name(launch: str, role: str, index: int, seat: str = "") -> str:
        return f"{launch}/{role}/{index}/{seat}/{secrets.token_hex(4)}"

    @property
    def identity(self) -> Process:
        return self.processes[0] if self.processes else Process(self.role, self.index, 0, "", "", 0)

    async def call(self, method: str, *args: Any) -> Any:
        turn, key = self._employer.turn, secrets.randbits(62)
        await self.hosted.wait()
        reply: Reply = await self._ask(lambda: self.handle.invoke.remote("call", turn, key, method, *args))
        self._absorb(reply.pulse)
        if reply.failed:
            raise Interrupted
        return reply.value

    async def invoke(self, method: str, *args: Any) -> Any:
        """For what is harmless to repeat, and must not count as the worker's work."""
        return await self._ask(lambda: self.handle.invoke.remote(method, *args))

    async def attend(self, kind: str, context: Context, args: tuple[Any, ...]) -> None:
        """Brings it to life if it is new, and takes its pulse until it dies."""
        employer, log = self._employer, str(context.layout.log(self.role, self.index))
        try:
            self.birth = birth = await self._ask(lambda: self.handle.settle.remote(self.role, self.index, log))
            self.processes = self.processes or [birth.process]
            employer.restaff(self)
            if fault := await self._ask(lambda: self.handle.host.remote(kind, context, *args)):
                self.blame(fault, "failed")
                return
            self.hosted.set()
            while True:
                done = [n.id for n in (self.pulse.notices if self.pulse else []) if employer.journalled.get(n.id)]
                self._pause, watched = employer.pause, employer.watched_by(self)
                self._absorb(await self.invoke("pulse", employer.turn[0], watched, done, self._pause))
        except Interrupted:
            pass

    def blame(self, fault: Fault, why: str = "died") -> None:
        """However many calls see the same thing, it is one fault. The death of one that was ended is none."""
        if self.name in self._employer.workers:
            fault = structs.replace(fault, silent_for=time.monotonic() - self._heard_at)
            self._employer.report(Notice(fault.of(self.identity), self.identity, id=f"{self.name}/{why}"))

    def died(self, error: RayError | None = None) -> None:
        self.blame(actors.of_death([e for e in (self.cut and self.cut[0], error) if e], self.birth))

    async def _ask(self, send: Callable[[], Awaitable[Any]]) -> Any:
        async def once() -> tuple[tuple[RayError, float] | None, Any]:
            try:
                return self.cut, await send()
            except ActorUnavailableError as error:
                self.cut = self.cut or (error, time.time())
                raise

        try:
            try:
                cut, answer = await once()  # Setting up a retry would cost a third of a call.
            except ActorUnavailableError:
                cut, answer = await tenacity.AsyncRetrying(**actors.despite_cuts())(once)
        except RayTaskError as error:
            if isinstance(error.cause, Fenced):
                raise Fenced from error
            self.blame(of_exception(error.cause, starting=not self.hosted.is_set()), "failed")
            raise Interrupted from error
        except RayError as error:
            self.died(error)
            raise Interrupted from error
        self.silent, self._heard_at = 1 - self._pause, time.monotonic()
        if cut and cut is self.cut:  # Asked after the cut, and answered: that was the probe.
            self.cut = None
            fault = Fault("connection", f"ActorUnavailableError, but it answers a probe: {_first_line(cut[0])}")
            self._employer.report(Notice(fault.of(self.identity), self.identity, "retry", detected_at=cut[1]))
        return answer

    def _absorb(self, pulse: Pulse) -> None:
        if self.pulse is None or pulse.serial > self.pulse.serial:
            self.pulse = pulse
            if pulse.processes != self.processes:
                self.processes = pulse.processes
                self._employer.restaff(self)
        for notice in pulse.notices:
            self._employer.report(notice)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
