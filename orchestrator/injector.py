"""Real faults, from outside, for the drill, the demo and the tests. It touches only what a run's own journal names."""

import contextlib
import ctypes
import functools
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, get_args

import psutil
from msgspec import Struct

from health import processes
from health.faults import Refusal
from health.processes import Process
from health.view import Phase, RunView
from orchestrator.journal import Follower
from orchestrator.status import read_view
from workers.layout import Layout

SIGNALS = {"kill": signal.SIGKILL, "segv": signal.SIGSEGV, "abort": signal.SIGABRT, "freeze": signal.SIGSTOP}
ROLES = (
    *("rollout", "engine", "trainer", "supervisor", "engine_actor", "trainer_actor"),
    *("reward", "tokenizer", "agent", "spare", "driver", "ray_head", "raylet"),
    *("scheduler", "detokenizer", "sender", "generator", "exporter"),
)
CUTTABLE = ("rollout", "engine_actor", "trainer_actor", "agent", "engine", "trainer")

_UNDER_WAY = ("running", "recovering")
_PIDFD_GETFD = 438
_POLL = 0.01
_NOTICED_WITHIN = 15.0


class Strike(Struct, frozen=True):
    how: str
    role: str
    index: int = 0
    rollout_id: int = 1
    phase: str | None = None

    def __str__(self) -> str:
        return f"{self.how}:{self.role}:{self.index}@{self.rollout_id}" + (f":{self.phase}" if self.phase else "")


class Hit(Struct, frozen=True):
    strike: Strike
    process: Process
    at: float
    rollout_id: int
    phase: str | None


def parse_strike(text: str, rollout_id: int) -> Strike:
    found = re.fullmatch(r"(\w+):(\w+)(?::(\d{1,9}))?(?:@(\d{1,9})(?::(\w+))?)?", text)
    if not found or found[1] not in (*SIGNALS, "cut") or found[5] not in (None, *get_args(Phase)):
        raise Refusal(
            f"{text!r} is not a fault. Write HOW:ROLE[:INDEX][@ROLLOUT[:PHASE]], such as kill:trainer@3:train. "
            f"HOW is one of {', '.join(SIGNALS)}, cut."
        )
    if found[2] not in (roles := CUTTABLE if found[1] == "cut" else ROLES):
        raise Refusal(f"In {text!r}, the role must be one of {', '.join(roles)}.")
    return Strike(found[1], found[2], int(found[3] or 0), int(found[4] or rollout_id), found[5])


def random_strikes(count: int, seed: int, num_rollout: int, counts: dict[str, int]) -> list[Strike]:
    """The roles take turns, and so do the phases. `counts` says how many there are of each role."""
    dice, strikes = random.Random(seed), []
    roles = list(counts)
    for number in range(count):
        if number % len(roles) == 0:
            dice.shuffle(roles)
        role = roles[number % len(roles)]
        cuttable = role in CUTTABLE and (role != "trainer" or counts[role] > 1)
        how = dice.choices(["kill", "freeze", "cut"], [6, 1, 3 * cuttable])[0]
        busy = {"engine": "generate", "trainer": "train"}.get(role)  # Only then has it connections in use.
        phase = busy if how == "cut" and busy else dice.choice([busy or "generate", "generate", "train", "sync"])
        rollout_id = number * max(1, num_rollout - 1) // count
        strikes.append(Strike(how, role, dice.randrange(counts[role]), rollout_id, phase))
    return strikes


def cut_connections(process: Process) -> int:
    """Shuts down the TCP connections that others have made to the process, as a faulty network would. Needs no root."""
    cut = 0
    with contextlib.suppress(psutil.Error, OSError), contextlib.ExitStack() as stack:
        connections = psutil.Process(process.pid).net_connections("tcp")
        ports = {connection.laddr[1] for connection in connections if connection.status == psutil.CONN_LISTEN}
        stack.callback(os.close, handle := os.pidfd_open(process.pid))
        for connection in connections:
            served = connection.laddr[1] in ports or process.role == "trainer"  # Ranks are equals.
            if connection.status == psutil.CONN_ESTABLISHED and served:
                copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, handle, connection.fd, 0)
                with contextlib.suppress(OSError, ValueError), socket.socket(fileno=copy) as end:
                    if end.getpeername()[1] == connection.raddr[1]:  # The number has not been used again.
                        end.shutdown(socket.SHUT_RDWR)
                        cut += 1
    return cut


class Target:
    """A launcher in a process of its own, and the means to harm its run."""

    def __init__(
        self,
        arguments: Sequence[object],
        run_dir: Path,
        output: IO[bytes] | None = None,
        prefix: Sequence[str] = (),
        **options: Any,
    ) -> None:
        command = [*prefix, sys.executable, "-P", "-m", "slime_run", *map(str, arguments)]
        self.layout, self.hits = Layout(run_dir), list[Hit]()
        options.setdefault("preexec_fn", functools.partial(processes.die_with, os.getpid()))
        self.launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
        self._follower: Follower | None = None

    def __enter__(self) -> "Target":
        return self

    def __exit__(self, *_: object) -> None:
        self.launcher.terminate()
        self.launcher.wait()

    def views(self) -> Iterator[RunView]:
        """Many a second, from when this launcher has its run going until it exits."""
        while self.launcher.poll() is None:
            if self.layout.journal.exists():
                self._follower = self._follower or Follower(self.layout.journal)
                with contextlib.suppress(FileNotFoundError):  # A refused launch takes its folder back.
                    yield read_view(self.layout, self._follower)
            time.sleep(_POLL)

    def hit(self, strike: Strike, view: RunView) -> Hit | None:
        """Strikes now, if there is such a process on this machine."""
        struck = {hit.process for hit in self.hits if hit.strike.how != "cut"}
        for process in sorted(view.processes, key=lambda process: process.index != strike.index):
            meant = process.index == strike.index or process.role == "reward"  # Those come and go, and any will do.
            if process.role == strike.role and meant and process not in struck:
                at = time.time()
                if cut_connections(process) if strike.how == "cut" else processes.send(process, SIGNALS[strike.how]):
                    self.hits.append(Hit(strike, process, at, view.trained, view.phase))
                    return self.hits[-1]
        return None

    def attack(self, strikes: Sequence[Strike], *, overlap: bool = False) -> Iterator[Hit]:
        """Each in its turn, at its rollout or as soon after as can be. Without `overlap`, one at a time."""
        pending = sorted(strikes, key=lambda strike: strike.rollout_id)
        for view in self.views() if pending else ():
            if (view.state == "running" and self._has_noticed(view)) or (overlap and view.state in _UNDER_WAY):
                due = [strike for strike in pending if view.trained >= strike.rollout_id]
                # A phase may be too short to be seen. Near the end, one that was missed is not waited for again.
                late = [s for s in due if view.trained >= max(s.rollout_id + 1, view.num_rollout - 2)]
                due = [strike for strike in due if strike.phase in (None, view.phase) or strike in late]
                if hit := next(filter(None, (self.hit(strike, view) for strike in due)), None):
                    pending.remove(hit.strike)
                    yield hit
                    if not pending:
                        return

    def _has_noticed(self, view: RunView) -> bool:
        """A run goes on for a while after some faults, and a cut of an idle connection it never notices."""
        if not self.hits or view.trained >= view.num_rollout - 2:
            return True
        at = self.hits[-1].at
        return time.time() > at + _NOTICED_WITHIN or any(incident.detected_at >= at for incident in view.incidents)
