"""The spare: one process a machine that has done the slow imports, has touched no GPU, and forks on request."""

import contextlib
import errno
import gc
import importlib
import os
import pkgutil
import signal
import socket
import subprocess
from pathlib import Path

from health import processes
from health.probes import TICK
from workers.forking.keeper import keep
from workers.forking.wire import trusted_peer

_MODULES = (
    "workers.models.inspection",
    "workers.engines.embedded.server",
    "workers.rewards.scorer",
    "workers.rewards.built_in",
    "workers.rollout.generator",
)


def address(launch: str) -> str:
    """Abstract, so it leaves no file. Containers may share a network and yet not their pids."""
    return f"\0slime-run/{launch}/spare/{processes.this_machine()[-24:]}"


def start(launch: str, family: str, trainer: str, log: Path) -> "subprocess.Popen[bytes]":
    """Starts a spare that dies with the caller. It listens from the moment that this returns."""
    with socket.socket(socket.AF_UNIX) as listener, log.open("ab") as output:
        listener.bind(address(launch))
        listener.listen(1024)
        return subprocess.Popen(
            processes.helper_command(__name__, listener.fileno(), os.getpid(), family, trainer, log),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


def is_taken(error: OSError) -> bool:
    """Whether `start` failed because this machine has a spare already."""
    return error.errno == errno.EADDRINUSE


def find(launch: str) -> processes.Process | None:
    """This machine's spare, if it has one that has got as far as its imports."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(address(launch)):
            return None
        pid = trusted_peer(probe)
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/comm").read_text() == "slime-spare\n":
            return processes.identify("spare", 0, pid)
    return None


def main(descriptor: str, parent: str, family: str, trainer: str, log: str) -> None:
    processes.die_with(int(parent))
    processes.set_name("slime-spare")
    processes.settle_in(Path(log))
    listener = socket.socket(fileno=int(descriptor))
    listener.listen(1024)  # From here on, the socket's credentials name this process.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise an import that asks for GPUs spoils every fork.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large tensors get huge pages, and fault far less.
    gc.disable()
    for module in _MODULES:
        importlib.import_module(module)
    # On a GPU, Megatron's imports may start CUDA, which a fork does not inherit.
    if "megatron" not in trainer or not importlib.import_module("torch").cuda.is_available():
        with contextlib.suppress(ImportError):  # A dry run or an export may not need it. A rank will say so.
            pkgutil.resolve_name(trainer)
    importlib.import_module("workers.models.weights").import_family(family)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(TICK)  # Waking on a timer is what tells it from a frozen process.
    while True:
        with contextlib.suppress(TimeoutError, PermissionError, ConnectionError), listener.accept()[0] as connection:
            trusted_peer(connection)
            if os.fork() == 0:
                listener.close()
                keep(connection)
