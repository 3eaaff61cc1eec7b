"""Reading logs: faults that need a GPU, in their libraries' words, and telling a cause from its victims."""

import itertools
import json
import subprocess
import sys
import tracemalloc

import pytest

from health.logs import CHUNK, LogReader
from tests.support.pasting import PASTINGS


def steps(first, last):
    return "".join(f"(Trainer pid=7) [12:00:00] m.py:1 - step {n}: {{'train/loss': 0.1}}\n" for n in range(first, last))


def raised(error, source="(Trainer pid=7) "):
    lines = ["Traceback (most recent call last):", '  File "/a/model.py", line 3, in step', "    go()", error]
    return "".join(f"{source}{line}\n" for line in lines)


def verdict(log):
    (reader := LogReader()).feed(log.encode())
    return reader.verdict()


SOCKET = raised(
    "ray.exceptions.ActorUnavailableError: The actor 1f is unavailable: The actor is temporarily unavailable: "
    "RpcError: RPC Error message: Socket closed; RPC Error details:  rpc_code: 14.",
    "",
)
NCCL = (
    "(Trainer pid=8) [rank1]:[E301 12:10:00.1 ProcessGroupNCCL.cpp:632] [Rank 1] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
    "(Trainer pid=8) *** SIGABRT received at time=1 on cpu 3 ***\n(Trainer pid=8) Fatal Python error: Aborted\n"
)
OOM = raised(
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79 GiB"
)
ECC = raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")
XID = "kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
HARMLESS = "WARNING: deep_ep is not installed\n" + raised("ModuleNotFoundError: No module named 'apex'")
PINGS = '(Engine pid=9) INFO:     10.0.0.1:4000 - "GET /health_generate HTTP/1.1" 200 OK\n' * 30


@pytest.mark.parametrize("paste", PASTINGS)
@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        (OOM + NCCL, "memory", "Tried to allocate"),
        (NCCL, "hang", "Watchdog"),
        (NCCL + ECC, "hardware", "ECC"),
        (XID + NCCL, "hardware", "Xid"),
        (raised("KeyError: 'label'") + NCCL, "unknown", "KeyError"),
        (
            "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-03-01T10:00 DUE TO TIME LIMIT ***\n",
            "preemption",
            "TIME",
        ),
        ("", "connection", "does not show the cause"),
    ],
    ids=["oom", "nccl", "ecc", "xid", "bug", "time limit", "victims alone"],
)
def test_the_cause_is_named_and_not_its_victims(ending, kind, words, paste):
    fault = verdict(PASTINGS[paste](HARMLESS + steps(0, 12) + ending + SOCKET))
    assert fault.kind == kind and words in fault.cause and fault.advice, fault


def test_lines_that_ray_relays_late_do_not_hide_the_drivers_error():
    assert verdict(steps(0, 3) + raised("ValueError: bad batch", "") + steps(3, 6)).cause == "ValueError: bad batch"


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_an_actors_last_words_are_found_in_whatever_order_ray_relays_its_streams(order):
    streams = [
        "(raylet) A worker died or was killed while executing a task. Worker PID: 7 Worker exit type: SYSTEM_ERROR\n",
        raised("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.", "")
        + "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR\n",
        "(Trainer pid=7) *** SIGSEGV received at time=1 on cpu 1 ***\n",
        steps(0, 3),
    ]
    assert verdict("".join(streams[place] for place in order)).cause == streams[2].strip()


def test_the_death_of_an_actor_that_the_job_went_on_without_is_not_the_cause():
    log = "(Engine pid=9) *** SIGSEGV received at time=1 on cpu 1 ***\n" + steps(0, 3) + raised("KeyError: 'label'")
    assert "KeyError" in verdict(log).cause


def test_a_log_without_a_cause_says_so():
    assert verdict(steps(0, 5) + PINGS).kind == "hang"
    for log in ("", steps(0, 5), "\0\xff" * 999, "--fp8-error-check False\n    raise ValueError('x')\n"):
        fault = verdict(log)
        assert (fault.kind, "does not show" in fault.cause, "dmesg" in fault.advice) == ("unknown", True, True)


@pytest.mark.parametrize("filler", [PINGS, SOCKET, "x" * 999], ids=["pings", "victims", "one line"])
def test_a_long_log_takes_constant_memory(filler):
    block, reader = (filler * (CHUNK // len(filler))).encode(), LogReader()
    tracemalloc.start()
    for place in range(24):
        reader.feed(b"\n" + OOM.encode() if place == 5 else block)
    kind, peak = reader.verdict().kind, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (kind, peak < 12 * CHUNK) == ("memory", True)


def test_the_command_reads_standard_input_and_keeps_text_as_text():
    def run(*arguments):
        log = raised("ValueError: \x1b]0;title\x07 http://me:hunter2@host").encode()
        command = [sys.executable, "-m", "slime_run", "diagnose", *arguments]
        return subprocess.run(command, input=log, capture_output=True)

    assert set(json.loads(run("--json").stdout)) == {"kind", "retryable", "cause", "evidence", "advice"}
    shown = run("-").stdout
    assert b"A restart may help" in shown and b"\x1b" not in shown and b"hunter2" not in shown
    assert run("/no/such.log").returncode == 2
