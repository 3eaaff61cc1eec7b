"""The child's side: serving its owner's calls, and showing signs of life."""

import contextlib
import os
import pkgutil
import select
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from health.diagnosis import of_exception
from health.faults import Fault
from health.probes import TICK
from workers.forking.wire import Activity, frame, receive

T = TypeVar("T")


class Owner:
    """How code in a child reaches the process that started it. In any other process, it goes nowhere."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self._channel: socket.socket | None = None
        self._sending = threading.Lock()
        self._progress = 0
        self._activity: Activity = "starting"

    def advance(self, *_: object) -> None:
        """Counts as progress. Cheap enough for a hook on every layer."""
        self._progress += 1

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        """Each item that is dealt with counts as progress."""
        for item in items:
            yield item
            self.advance()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """While it lasts, a lack of progress is another process's fault."""
        before, self._activity = self._activity, "waiting"
        try:
            yield
        finally:
            self._activity = before
            self.advance()

    def has_called(self) -> bool:
        """Whether another call waits behind the present one."""
        if self._channel is None:
            return False
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        return bool(poll.poll(0))

    def die(self, error: BaseException) -> NoReturn:
        """Ends this process, from any thread, with a diagnosis."""
        self._send("dying", self._diagnose(error))
        os._exit(1)

    def serve(self, channel: socket.socket, descriptors: list[int], target: str) -> NoReturn:
        self._channel, self.descriptors = channel, descriptors
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        instance = None
        while True:
            number, method, args = receive(channel)
            try:
                if method == "__init__":
                    instance, result = pkgutil.resolve_name(target)(*args), None
                else:
                    self._activity = "working"
                    result = getattr(instance, method)(*args)
            except BaseException as error:  # A plug-in may call sys.exit.
                self._send("raised", number, self._diagnose(error))
            else:
                self._send("returned", number, result)
            self._activity = "idle"
            self.advance()

    def _diagnose(self, error: BaseException) -> Fault:
        fault = of_exception(error, starting=self._activity == "starting")
        with contextlib.suppress(OSError):
            print(fault.evidence or fault.cause)
        return fault

    def _beat(self) -> None:
        said = None
        while True:
            time.sleep(TICK / 2)
            if (now := (self._progress, self._activity)) != said:
                self._send("beat", *(said := now))

    def _send(self, *message: Any) -> None:
        if self._channel is not None:
            with self._sending, contextlib.suppress(ConnectionError):
                self._channel.sendall(frame(message))


owner = Owner()
