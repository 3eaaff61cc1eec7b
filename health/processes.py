"""Naming, watching and ending processes. A pid alone names nothing: it counts only with its machine and start time."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import io
import os
import signal
import socket
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil
from msgspec import Struct

from health.limits import descriptors, raise_descriptor_limit
from health.text import redact

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61


class Process(Struct, frozen=True):
    role: str
    index: int
    pid: int
    node: str
    machine: str
    started: int
    """In clock ticks since boot."""
    foreign: bool = False
    """Another maker's program, which may sleep for as long as it likes."""

    @property
    def is_local(self) -> bool:
        return self.machine == this_machine()

    def is_alive(self) -> bool:
        """Whether it still runs. Only its own machine can tell."""
        fields = _stat(self.pid) if self.is_local else None
        # A zombie with threads is still dying, and may still hold its sockets and memory.
        return fields is not None and int(fields[19]) == self.started and (fields[0] not in "ZX" or int(fields[17]) > 1)


@functools.cache
def this_machine() -> str:
    """Names the space in which this process's pids mean something: this boot of this kernel, in this pid namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def identify(role: str, index: int = 0, pid: int | None = None, *, foreign: bool = False) -> Process:
    """Names a process of this machine, by default the caller."""
    pid = pid or os.getpid()
    fields = _stat(pid)
    return Process(role, index, pid, socket.gethostname(), this_machine(), int(fields[19]) if fields else -1, foreign)


def cpu_time(pid: int) -> int | None:
    """The nanoseconds that all of a process's threads have run, or None if it is gone."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # The clock id that clock_getcpuclockid(3) gives.
    except OSError:
        return None


def is_runnable(pid: int) -> bool:
    """Whether any thread of the process is running or waits for a core."""
    threads = Path(f"/proc/{pid}/task").glob("*")
    try:
        return any((_stat(f"{pid}/task/{thread.name}") or "?")[0] == "R" for thread in threads)
    except OSError:
        return False


def is_stopped(pid: int) -> bool:
    return (_stat(pid) or "?")[0] in "Tt"


class Vitals(Struct, frozen=True):
    memory: int
    descriptors: int
    descriptor_limit: int


def vitals(among: Iterable[Process]) -> dict[Process, Vitals]:
    """Of those that live on this machine."""
    found = {}
    for process in among:
        with contextlib.suppress(psutil.Error, OSError):
            if process.is_alive():
                found[process] = Vitals(resident_bytes(process.pid), *descriptors(process.pid))
    return found


def resident_bytes(pid: int) -> int:
    """The memory that the process holds alone: neither mapped files nor shared snapshots."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - memory.shared


def kill(processes: Iterable[Process], timeout: float = 10.0) -> bool:
    """Kills those of the processes that run on this machine, and says whether they were seen gone in time."""
    return wait_gone([process for process in processes if send(process, signal.SIGKILL)], timeout)


def send(process: Process, number: int) -> bool:
    """Signals that very process, and says whether it was there to get it."""
    with contextlib.suppress(ProcessLookupError):
        if process.is_alive():
            os.kill(process.pid, number)
            return True
    return False


def wait_gone(processes: list[Process], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while any(process.is_alive() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def adopt_orphans() -> None:
    """From now on, a descendant whose parent dies becomes the caller's child, so `kill_descendants` finds it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(timeout: float = 30.0) -> None:
    """Kills and reaps all that the caller started, at any depth and in any session."""
    deadline = time.monotonic() + timeout
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        reap()


def reap() -> dict[int, int]:
    """Collects the caller's dead children: their exit codes, or minus their signals, by pid."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def die_with(parent: int) -> None:
    """Has the kernel kill the caller when its parent ends, even if the caller is frozen by then."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def set_name(name: str) -> None:
    """Sets what `top` shows."""
    _prctl(_PR_SET_NAME, name.encode())


class _Log(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def collect_less_often() -> None:
    """With thousands of tasks alive, Python's default looks at them all again and again."""
    gc.set_threshold(50_000)


def settle_in(log: Path) -> int:
    """What each process of a run does first. Returns the offset in `log` at which its output begins."""
    raise_descriptor_limit()
    collect_less_often()
    # On libgomp's default, torch's threads spin for one another so long that busy cores slow a step many times over.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    # Where Yama confines tracing to ancestors, let the node agent read this process's stacks. Users stay apart.
    _prctl(_PR_SET_PTRACER, -1)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    offset = os.fstat(descriptor).st_size
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)
    sys.stdout = sys.stderr = _Log(os.fdopen(2, "wb", closefd=False), "utf-8", line_buffering=True)
    faulthandler.enable(2, all_threads=False)
    return offset


def path_of(descriptor: int) -> str:
    """A name by which the user's other processes on this machine can open what the caller has open."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def helper_command(module: str, *args: object, python: str | None = None) -> list[str]:
    """The command that runs `module.main(*args)` in a new interpreter, with the working folder off its path."""
    return [
        python or sys.executable,
        "-P",
        "-c",
        "import sys, slime_run; slime_run.helper(*sys.argv[1:])",
        module,
        *map(str, args),
    ]


def _stat(pid: int | str) -> list[str] | None:
    """The fields of /proc/PID/stat, from the state on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split() or None
    except OSError:
        return None


def _prctl(option: int, value: int | bytes) -> None:
    ctypes.CDLL(None).prctl(option, value if isinstance(value, bytes) else ctypes.c_long(value), 0, 0, 0)
