"""`diagnose` on the logs of real faults in a Ray job."""

import json
import subprocess
import sys

import pytest

from health.logs import LogReader
from tests.support.clusters import Cluster
from tests.support.pasting import PASTINGS
from tests.support.runs import SUPPORT, Job

CASES = {
    "killed": ("crash", True, "killed"),
    "segfault": ("crash", True, "SIGSEGV"),
    "frozen": ("hang", True, "timed out"),
    "port_taken": ("connection", True, "already in use"),
    "missing_module": ("startup", False, "a_kernel_library"),
    "bad_path": ("startup", False, "/no/such/model"),
    "descriptors": ("descriptors", True, "open files"),
    "engine_down": ("engine", True, "ConnectError"),
    "bad_sample": ("sample", True, "NoneType"),
    "memory": ("memory", True, "MemoryError"),
    "not_a_number": ("numerical", True, "nan"),
    "disk": ("disk", True, "No space"),
    "torn_checkpoint": ("checkpoint", False, "PytorchStreamReader"),
    "preempted": ("preemption", True, "SIGTERM"),
}


@pytest.mark.slow
def test_each_real_fault_is_named_however_its_log_is_pasted(job, tmp_path, assets):
    cluster, wrong = Cluster(Job(tmp_path / "cluster", assets)).add("head"), []
    try:
        for fault, (kind, retryable, words) in CASES.items():
            env = cluster.env | {"RAY_ADDRESS": cluster.address}
            with (log := tmp_path / f"{fault}.log").open("wb") as file:
                done = subprocess.run(
                    [sys.executable, SUPPORT / "failing.py", fault], env=env, stdout=file, stderr=file
                )
            assert done.returncode, log.read_text()
            said = json.loads(job.command("diagnose", log, "--json").stdout)
            if (said["kind"], said["retryable"]) != (kind, retryable) or words not in said["cause"]:
                wrong.append((fault, said["kind"], said["cause"]))
            for name, paste in PASTINGS.items():
                (reader := LogReader()).feed(paste(log.read_text()).encode())
                if (verdict := reader.verdict()).kind != kind:
                    wrong.append((fault, name, verdict.kind, verdict.cause))
    finally:
        cluster.close()
    assert wrong == []
