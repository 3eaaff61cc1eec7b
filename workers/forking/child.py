"""The owner's side: starting a child, calling it, and seeing it gone."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import tenacity

from health import processes
from health.diagnosis import TAIL_BYTES, log_tail, of_exit, of_server_exit
from health.faults import Fault, FaultError
from health.processes import Process
from workers.forking.wire import Activity, Spec, frame, read, trusted_peer

_SERVER_LOG_BYTES = 2**17


class ChildFailed(FaultError):
    def __init__(self, fault: Fault, process: Process) -> None:
        super().__init__(fault.of(process))
        self.process = process

    @property
    def came_from_outside(self) -> bool:
        """A process that was killed or frozen says nothing about the work that it held."""
        killed = self.fault.kind == "crash" and any(name in self.fault.cause for name in ("SIGKILL", "SIGTERM"))
        return killed or self.fault.kind == "hang"


class ChildGone(ChildFailed):
    """The child ended before it answered."""


class Child:
    process: Process

    def __init__(self, spec: Spec) -> None:
        self.progress = 0
        self.activity: Activity = "starting"
        self.dismissed = False
        self.ended: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()
        self._spec = spec
        self._log_start = self._log_size()
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._verdict: Fault | None = None
        self.started = False
        self.status: tuple[int | None, bool] = None, False
        """Once it has ended: its exit status, and whether the kernel killed it for memory."""
        self._interpreter: subprocess.Popen[bytes] | None = None

    @classmethod
    async def start(cls, spec: Spec, spare: str | None, descriptors: Sequence[int] = ()) -> "Child":
        """Forks from the spare at that address, waiting for one if need be, or with None runs a new interpreter."""
        child = cls(spec)
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((ConnectionError, BlockingIOError)),
            wait=tenacity.wait_fixed(0.05),
            stop=tenacity.stop_never if spare else tenacity.stop_after_attempt(3),
            reraise=True,
        ):
            with attempt:
                await child._connect(spare, descriptors)
        return child

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def check(self) -> None:
        if self.ended.done():
            raise ChildGone(self.ended.result(), self.process)

    async def blame(self, fault: Fault) -> NoReturn:
        """For a failure that was seen from outside. If it is dying, that is the cause."""
        await asyncio.wait([self.ended], timeout=2)
        self.check()
        raise ChildFailed(fault, self.process)

    async def call(self, method: str, *args: Any) -> Any:
        """Calls run one at a time, in order. The first is `__init__`."""
        self.check()
        number = next(self._numbers)
        self._calls[number] = answer = asyncio.get_running_loop().create_future()
        self._channel.write(frame((number, method, args)))
        return await answer

    def diagnose(self, status: int | None, *, oom_killed: bool = False) -> Fault:
        classify, most = (of_server_exit, _SERVER_LOG_BYTES) if self._spec.command else (of_exit, TAIL_BYTES)
        stderr = log_tail(Path(self._spec.log), self._log_start, most)
        return classify(status, stderr, oom_killed=oom_killed, starting=not self.started)

    def forgive(self) -> None:
        """An error that it has lived through does not explain its death."""
        self._log_start = self._log_size()

    def condemn(self, fault: Fault) -> None:
        """Kills it, with `fault` as the reason for its end."""
        self._verdict = self._verdict or fault
        processes.send(self.process, signal.SIGKILL)
        self._wake_keeper()

    async def dismiss(self, reason: Fault | None = None) -> None:
        """Ends it on purpose, and returns when its whole tree has gone."""
        self.dismissed = True
        self.condemn(reason or Fault("crash", "was dismissed"))
        await asyncio.shield(self.ended)

    def _wake_keeper(self) -> None:
        """Were it frozen, nobody would see the child gone."""
        processes.send(self._keeper_process, signal.SIGCONT)

    def _log_size(self) -> int:
        return os.path.getsize(self._spec.log) if os.path.exists(self._spec.log) else 0

    async def _connect(self, spare: str | None, descriptors: Sequence[int]) -> None:
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(self._reach_keeper(spare))
            ours, theirs = socket.socketpair()
            undo.enter_context(ours)
            with theirs:
                socket.send_fds(connection, [b"."], [theirs.fileno(), *descriptors])
            keeper_reader, keeper = await asyncio.open_unix_connection(sock=connection)
            undo.callback(keeper.close)
            keeper.write(frame(self._spec))
            if (greeting := await read(keeper_reader)) is None:
                raise ConnectionResetError("the keeper ended before it had forked")
            self.process, self._keeper_process = greeting
            reader, self._channel = await asyncio.open_unix_connection(sock=ours)
            undo.pop_all()
        self._watcher = asyncio.create_task(self._watch(keeper_reader, keeper, reader))

    def _reach_keeper(self, spare: str | None) -> socket.socket:
        if spare is None:
            ours, theirs = socket.socketpair()
            with theirs, open(self._spec.log, "ab") as log:
                self._interpreter = subprocess.Popen(
                    processes.helper_command("workers.forking.keeper", theirs.fileno(), python=self._spec.python),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            return ours
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(spare)
            trusted_peer(connection)
            undo.pop_all()
        return connection

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while message := await read(reader):
            match message:
                case ("beat", progress, activity):
                    self.progress, self.activity = progress, activity
                case ("dying", fault):
                    self._verdict = self._verdict or fault
                case (outcome, number, value):
                    self.started = True
                    if outcome == "raised":
                        self.forgive()
                    if (answer := self._calls.pop(number)).cancelled():
                        continue
                    if outcome == "returned":
                        answer.set_result(value)
                    else:
                        answer.set_exception(ChildFailed(value, self.process))

    async def _watch(
        self, keeper_reader: asyncio.StreamReader, keeper: asyncio.StreamWriter, reader: asyncio.StreamReader
    ) -> None:
        listening = asyncio.create_task(self._listen(reader))
        listening.add_done_callback(lambda _: self._wake_keeper())
        try:
            self.status = status, oom_killed = await read(keeper_reader) or (None, False)
            await asyncio.wait([listening], timeout=1)  # Its last words may still be on their way.
        finally:
            listening.cancel()
            keeper.close()
            self._channel.close()
        if self._interpreter:
            await asyncio.to_thread(self._interpreter.wait)
        fault = self._verdict or self.diagnose(status, oom_killed=oom_killed)
        self.ended.set_result(fault.of(self.process))
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(ChildGone(self.ended.result(), self.process))
        self._calls.clear()
