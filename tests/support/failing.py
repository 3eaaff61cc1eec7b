"""Ray jobs that meet real faults, with nothing to protect them: `python failing.py FAULT`."""

import atexit
import ctypes
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

import httpx
import ray


@ray.remote(num_cpus=0)
class RolloutManager:
    def __init__(self, fault):
        if fault == "missing_module":
            import a_kernel_library  # noqa: F401
        if fault == "bad_path":
            open("/no/such/model/config.json")  # noqa: SIM115

    def generate(self, fault, rollout_id):
        if rollout_id == 3:
            FAULTS[fault]()
        print(f"perf {rollout_id}: { ({'perf/rollout_time': 1.0}) }")


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    held = [socket.socket() for _ in range(300)]
    return len(held)


def memory():
    return bytearray(2**50)


def disk():
    with open("/dev/full", "w") as file:
        file.write("x")


def engine_down():
    with socket.create_server(("127.0.0.1", 0)) as gone:
        port = gone.getsockname()[1]
    httpx.post(f"http://127.0.0.1:{port}/generate", trust_env=False)


def port_taken():
    with socket.create_server(("127.0.0.1", 0)) as first:
        socket.create_server(first.getsockname())


def bad_sample():
    def math_reward(label):
        return float(label)

    math_reward(None)


def torn_checkpoint():
    import io

    import torch

    torch.save(torch.ones(99), whole := io.BytesIO())
    torch.load(io.BytesIO(whole.getvalue()[:-99]))


def not_a_number():
    import torch

    torch.multinomial(torch.tensor([float("nan"), 1.0]), 1)


def drive(fault):
    ray.init(logging_level="ERROR")
    if fault == "segfault":
        atexit.register(linger)
    actor = RolloutManager.remote(fault)
    for rollout_id in range(5):
        if (fault, rollout_id) == ("preempted", 3):
            os.kill(os.getpid(), signal.SIGTERM)
        ray.get(actor.generate.remote(fault, rollout_id), timeout=1 if (fault, rollout_id) == ("frozen", 3) else None)


def linger():
    """Until Ray has relayed the actor's last words to this process's log. By itself it waits half a second."""
    deadline = time.monotonic() + 60
    while b"Segmentation fault" not in Path("/proc/self/fd/2").read_bytes() and time.monotonic() < deadline:
        time.sleep(0.1)


def frozen():
    time.sleep(3600)


FAULTS = {name: value for name, value in globals().items() if getattr(value, "__module__", "") == "__main__"}
del FAULTS["RolloutManager"], FAULTS["drive"], FAULTS["linger"]

if __name__ == "__main__":
    drive(sys.argv[1])
