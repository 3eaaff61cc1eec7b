"""A job's processes on one node: those with its tag in their environment, and their descendants."""

import collections
import contextlib
import glob
import os
import shutil
import subprocess
import time
from collections.abc import Collection
from typing import Any

import psutil

VARIABLE = "SLIME_RUN_JOB"


def find(tag: str, spared: Collection[int] = ()) -> list[psutil.Process]:
    """Without the `spared` and their descendants."""
    children, roots = collections.defaultdict(list), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE:
                children[process.ppid()].append(process)
                with open(f"/proc/{process.pid}/environ", "rb") as file:
                    roots += [process] * (f"{VARIABLE}={tag}".encode() in file.read().split(b"\0"))

    def family(members: list[psutil.Process]) -> dict[int, psutil.Process]:
        for member in members:  # It grows.
            members += children.get(member.pid, [])
        return {member.pid: member for member in members}

    kept = family([root for root in roots if root.pid in spared])
    return [process for pid, process in family(roots).items() if pid not in kept and pid != os.getpid()]


def title(process: psutil.Process) -> str:
    """Never its arguments, which may hold secrets."""
    with contextlib.suppress(psutil.Error, IndexError):
        return first.strip() if "::" in (first := process.cmdline()[0])[:12] else process.name()
    return ""


def is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_STOPPED)
    return False


def gone(pids: list[int]) -> list[int]:
    alive = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE}
    return [pid for pid in pids if pid not in alive]


def end(tag: str, spared: Collection[int] = ()) -> None:
    """A frozen process is never spared."""
    for _ in range(50):
        if not (doomed := find(tag, spared) + (list(filter(is_stopped, find(tag))) if spared else [])):
            return
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.1)


def examine(tag: str) -> list[dict[str, Any]]:
    spy, found = shutil.which("py-spy"), []
    for process in find(tag)[:64]:
        stacks = ""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if spy:
                command = [spy, "dump", "--nonblocking", "--pid", str(process.pid)]
                output = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=2).stdout
                stacks = "".join(output.partition("Thread ")[1:])
        found.append({"pid": process.pid, "title": title(process), "frozen": is_stopped(process), "stacks": stacks})
    return found


def last_words(logs: str, pid: int) -> str:
    """The end of a dead Ray worker's stderr."""
    with contextlib.suppress(OSError, ValueError):
        newest = max(glob.glob(f"{glob.escape(logs)}/worker-*-{pid}.err"), key=os.path.getmtime)
        with open(newest, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 16000))
            return file.read().decode(errors="replace")
    return ""
