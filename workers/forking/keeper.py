"""A child's parent. It says how the child ended, and kills the child's whole tree when either it or its owner goes."""

import contextlib
import os
import select
import shutil
import signal
import socket
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from health import processes
from health.limits import oom_kills
from health.probes import TICK
from health.text import redact
from workers.forking.inside import owner
from workers.forking.shared_files import SharedFiles
from workers.forking.wire import Spec, frame, receive

_MOST_DESCRIPTORS = 16
# A scheduler sends these to every process of a job. Only the launcher should act on them.
POLITE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


def main(descriptor: str) -> None:
    keep(socket.socket(fileno=int(descriptor)))


def keep(connection: socket.socket) -> NoReturn:
    try:
        _keep(connection)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _keep(connection: socket.socket) -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()
    processes.adopt_orphans()
    processes.set_name("slime-keeper")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in POLITE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
    spec: Spec = receive(connection)
    keeper, kills = os.getpid(), oom_kills()
    (output, sink), shared = os.pipe(), SharedFiles() if spec.command else None
    if (pid := os.fork()) == 0:
        connection.close()
        _become(spec, descriptors, keeper, sink)
    for descriptor in (*descriptors, sink):
        os.close(descriptor)
    status, relay = None, threading.Thread(target=_relay, args=(output, spec), daemon=True)
    try:
        if spec.command:
            relay.start()
        child = processes.identify(spec.role, spec.index, pid, foreign=bool(spec.command))
        connection.sendall(frame((child, processes.identify("keeper"))))
        status = _wait(pid, connection, shared)
    finally:
        _tidy(spec, shared)  # A large process takes seconds to die, and the launcher may end this one meanwhile.
        processes.kill_descendants()
        _tidy(spec, shared)
        if relay.is_alive():
            relay.join(1)
    connection.sendall(frame((status, status == -signal.SIGKILL and oom_kills() > kills)))


def _tidy(spec: Spec, shared: SharedFiles | None) -> None:
    if shared:
        shared.remove()
    if spec.scratch:
        shutil.rmtree(spec.scratch, ignore_errors=True)


def _relay(output: int, spec: Spec) -> None:
    """Another maker's program may print its key."""
    os.environ.update(spec.env)
    with open(output, errors="replace") as lines, open(spec.log, "ab", buffering=0) as log:
        for line in lines:
            with contextlib.suppress(OSError):
                log.write(redact(line).encode())


def _wait(pid: int, connection: socket.socket, shared: SharedFiles | None) -> int | None:
    """The child's exit status, or None if the owner went first."""
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while pid not in (ended := processes.reap()):
        ready, _, _ = select.select([connection.fileno(), woken], [], [], TICK if shared else None)
        if shared:
            shared.look()
        if connection.fileno() in ready:
            return None
        if ready:
            os.read(woken, 1024)
    return ended[pid]


def _become(spec: Spec, descriptors: list[int], keeper: int, sink: int) -> NoReturn:
    try:
        processes.die_with(keeper)
        processes.set_name(f"slime-{spec.role}")
        processes.settle_in(Path(spec.log))
        for number in POLITE_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        os.environ.clear()
        os.environ.update(spec.env)
        if spec.command:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            for stream, target in zip((1, 2), descriptors[1:] or (sink, sink), strict=True):
                os.dup2(target, stream)
            os.execvp(spec.command[0], spec.command)
        with contextlib.suppress(EOFError, ConnectionError):
            owner.serve(socket.socket(fileno=descriptors[0]), descriptors[1:], spec.target)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
