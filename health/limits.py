"""What this process may use: descriptors, cores and memory, with its cgroup's limits taken into account."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_MOST_DESCRIPTORS = 2**20
_CGROUPS = Path("/sys/fs/cgroup")


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def descriptors(pid: int | None = None) -> tuple[int, int]:
    """How many descriptors a process has open, and may have."""
    process = psutil.Process(pid)
    return process.num_fds(), process.rlimit(resource.RLIMIT_NOFILE)[0]


def spare_descriptors(reserve: int) -> int:
    """How many connections this process can open and still have `reserve` descriptors for everything else."""
    used, limit = descriptors()
    return max(1, limit - used - reserve)


def cores() -> int:
    """The physical cores' worth of CPU that this process may use."""
    siblings = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
    counts = [len(os.sched_getaffinity(0)) // max(1, siblings)]
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            counts.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(counts))


def share_of_a_core() -> float:
    """What a thread gets at this instant: 1, or less while more want a core than the machine has."""
    load = _words(Path("/proc/loadavg"))  # It cannot be read by a process that is out of descriptors.
    runnable = int(load[3].partition("/")[0]) if load else 0
    return min(1.0, (os.cpu_count() or 1) / max(1, runnable - 1))  # The caller is one of them.


def available_memory() -> int:
    """The bytes that can still be taken before the machine or a cgroup runs out. Page cache counts as free."""
    amounts = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            stat = _counters(group / "memory.stat")
            held = sum(stat.get(name, 0) for name in ("anon", "shmem", "total_rss", "total_shmem"))
            amounts.append(int(limit[0]) - held)
    return max(0, min(amounts))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, in this cgroup if it says, else on this machine."""
    for group in _cgroups("memory"):
        for name in ("memory.events", "memory.oom_control"):
            if "oom_kill" in (events := _counters(group / name)):
                return events["oom_kill"]
    return _counters(Path("/proc/vmstat")).get("oom_kill", 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the interface."""
    for line in _words(Path("/proc/self/cgroup")):
        _, controllers, path = line.split(":", 2) if line.count(":") >= 2 else ("", "-", "")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
