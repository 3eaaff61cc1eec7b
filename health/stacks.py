"""Python stacks of other processes, read from outside so that frozen and deadlocked ones give theirs too."""

import asyncio
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable

from health.processes import Process

_TIMEOUT = 2.0


async def read_stacks(processes: Iterable[Process]) -> str:
    return "".join(await asyncio.gather(*(asyncio.to_thread(_read, p) for p in processes if p.is_alive())))


def _read(process: Process) -> str:
    spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [spy, "dump", "--nonblocking", "--pid", str(process.pid)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
        # The lines before the first thread hold the command line, which is long and may hold secrets.
        _, thread, rest = done.stdout.partition("Thread ")
        stacks = thread + rest or f"No stacks: {done.stderr.partition(chr(10))[0]}"
    except (OSError, subprocess.TimeoutExpired) as error:
        stacks = f"No stacks: {error}"
    return f"== {process.role} {process.index}, pid {process.pid} on {process.node}\n{stacks.strip()}\n\n"
