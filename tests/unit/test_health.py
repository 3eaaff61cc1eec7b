"""Diagnosis, deadlines, and text."""

import errno
import signal
import subprocess
import sys

import pytest

from health import processes
from health.diagnosis import of_exception, of_exit, of_server_exit
from health.probes import FreezeWatch, StallWatch, ticks
from health.text import printable, redact
from tests.support.runs import until


def chained(cause, effect):
    effect.__cause__ = cause
    return effect


@pytest.mark.parametrize(
    ("error", "kind", "retryable"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "memory", True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "hardware", True),
        (OSError(errno.ENOSPC, "No space left on device"), "disk", True),
        (OSError(errno.EROFS, "Read-only file system"), "disk", False),
        (chained(OSError(errno.EMFILE, "Too many open files"), ConnectionError("failed")), "descriptors", True),
        (chained(ModuleNotFoundError("No module named 'x'"), RuntimeError("the engine failed")), "startup", False),
        (ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused"), "connection", True),
        (OSError("HTTP Error 503: Service Unavailable"), "connection", True),
        (KeyError("x"), "unknown", True),
    ],
)
def test_exceptions(error, kind, retryable):
    fault = of_exception(error)
    assert (fault.kind, fault.retryable) == (kind, retryable)
    assert fault.advice


@pytest.mark.parametrize(
    ("status", "stderr", "options", "kind", "cause"),
    [
        (-9, "an earlier warning: out of memory", {}, "crash", "killed by SIGKILL"),
        (-9, "", {"oom_killed": True}, "memory", "OOM killer"),
        (-6, "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus", {}, "hardware", "Xid"),
        (None, "Fatal Python error: Segmentation fault", {}, "crash", "SIGSEGV"),
        (1, "ValueError: no such flag", {"starting": True}, "startup", "exited with code 1: ValueError"),
        (-11, "", {"starting": True}, "crash", "SIGSEGV"),
    ],
)
def test_exits(status, stderr, options, kind, cause):
    fault = of_exit(status, stderr, **options)
    assert (fault.kind, fault.evidence, fault.retryable) == (kind, stderr, kind != "startup")
    assert cause in fault.cause


def printed(*errors, prefix=""):
    lines = (("Traceback (most recent call last):", '  File "x.py", line 1, in f', error) for error in errors)
    return "".join(f"{prefix}{line}\n" for block in lines for line in block)


WORKER = "(VllmWorker-0 pid=7) ERROR 01-04 12:27:26 [multiproc_executor.py:1138] "
ECHO = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
SIGQUIT = "Received sigquit from a child process.\n"


@pytest.mark.parametrize(
    ("status", "log", "kind", "cause"),
    [
        (1, printed("ModuleNotFoundError: No module named 'x'", prefix=WORKER) + printed(ECHO), "startup", "'x'"),
        (1, printed("ImportError: an optional one", "ValueError: no such backend", ECHO), "startup", "no such"),
        (1, printed(ECHO), "crash", "without a word"),
        (1, "Rank 0 scheduler is dead. Exit code: -9\n" + printed("EOFError"), "crash", "SIGKILL"),
        (
            -9,
            printed("torch.OutOfMemoryError: CUDA out of memory", "RuntimeError: Connection reset") + SIGQUIT,
            "memory",
            "CUDA",
        ),
        (-9, printed("ValueError: a request that it lived through"), "crash", "SIGKILL"),
        (2, "main.py: error: unrecognized arguments: --x", "startup", "--x"),
    ],
)
def test_a_servers_own_error_is_told_from_its_echoes(status, log, kind, cause):
    fault = of_server_exit(status, log, starting=True)
    assert (fault.kind, fault.retryable) == (kind, kind != "startup")
    assert cause in fault.cause


def ticks_until_stalled(watch, counter, **options):
    return next(n for n in range(10**5) if watch.tick(counter, busy=True, **options))


def test_a_stall_deadline_has_a_floor_and_learns():
    assert ticks_until_stalled(StallWatch(60), 0) == ticks(60)
    assert ticks_until_stalled(StallWatch(60), 0, loose=600) == ticks(600)
    watch = StallWatch(60)
    assert not any(watch.tick(0, busy=True) for _ in range(ticks(20) + 1))
    assert ticks_until_stalled(watch, 1) == ticks(200)
    assert not any(watch.tick(1, busy=False) for _ in range(1000))


def test_a_stopped_process_is_frozen_and_a_busy_one_is_not():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        process, watch = processes.identify("busy", 0, child.pid), FreezeWatch(2)
        try:
            assert not any(watch.tick([process]).frozen for _ in range(50))
            child.send_signal(signal.SIGSTOP)
            until(lambda: watch.tick([process]).frozen)
        finally:
            child.kill()
    assert watch.tick([process]).gone == (process,)


def test_a_pid_that_was_used_again_is_not_signalled():
    own = processes.identify("test")
    assert not processes.send(
        processes.Process("old", 0, own.pid, own.node, own.machine, own.started - 1), signal.SIGKILL
    )
    assert not processes.send(processes.Process("far", 0, own.pid, own.node, "another", own.started), signal.SIGKILL)


def test_secrets_and_control_characters(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    text = "hf_abcdefghij http://me:hunter2@host/ Bearer abcdefgh12"
    assert redact(text) == "<HF_TOKEN> http://<hidden>@host/ Bearer <hidden>"
    assert printable("a\x1b[2J\rb") == "a\\x1b[2J\\rb"
