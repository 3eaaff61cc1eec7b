"""Whole runs on real SGLang and vLLM, under real faults."""

import contextlib
import os
import signal
import subprocess

import httpx
import psutil
import pytest

from health import network, processes
from orchestrator import events
from tests.engines.conftest import ENVIRONMENTS, settings_for
from tests.support.runs import PATIENT, paused, signal_all, until
from workers.engines.config import KEY_VARIABLE, EngineConfig
from workers.engines.dialect import Launch, client_class

MEGATRON = "trainer.backend=megatron", "trainer.world_size=2", "trainer.tensor_model_parallel_size=2"


def using(engine):
    return [f"engine.{key}={value}" for key, value in settings_for(engine).items()]


def tree_of(process):
    return [root := psutil.Process(process.pid), *root.children(recursive=True)]


def shared_files(tree):
    mapped = {line.split()[4] for p in tree for line in open(f"/proc/{p.pid}/maps") if "/dev/shm/" in line}  # noqa: SIM115
    return [entry.path for entry in os.scandir("/dev/shm") if str(entry.inode()) in mapped]


def finish_soundly(job):
    """The trainer has agreed with every sample. Returns the incidents that needed more than a retry."""
    job.release().finish()
    assert [row["rollout_id"] for row in job.rows] == list(range(8))
    assert all(row["train/grad_norm"] > 0 and row["train/train_rollout_logprob_abs_diff"] < 1e-4 for row in job.rows)
    assert all(row["rollout/set_aside"] == 0 for row in job.rows)
    assert all(incident.recovered_at for incident in job.view.incidents)
    return [incident for incident in job.incidents if incident[2] != "retry"]


@pytest.mark.timeout(900)  # It starts SGLang five times.
def test_sglang_and_megatron_survive_each_fault_and_change_no_bit(job, undisturbed):
    arguments = *using("sglang"), *MEGATRON, "deterministic=true"
    job.hold(1).launch(*arguments, "engine.weight_sync=collective")
    job.reach(1)
    ranks, files = [job.process("trainer", rank) for rank in range(2)], shared_files(tree_of(job.process("engine")))
    job.strike("kill", "engine")

    job.reach(2)
    assert files and not any(map(os.path.exists, files))
    hit = job.strike("freeze", "scheduler")
    (hang,) = job.wait_for(lambda view: view.incidents[-1].fault.kind == "hang").incidents[-1:]
    assert "its scheduler" in hang.fault.cause and "scheduler" in (job.layout.root / hang.stacks).read_text()

    job.reach(3)
    assert not hit.process.is_alive()
    engine = job.process("engine")
    with job.stalled_in("train", "trainer", 1):
        job.strike("kill", "trainer", 1)

    job.reach(4)
    assert [rank.is_alive() for rank in ranks] == [True, False]
    stop_in_the_broadcast(job)
    job.strike("kill", "sender")

    job.reach(5)
    assert job.process("engine") == engine
    sender = stop_in_the_broadcast(job)
    job.strike("kill", "engine")
    processes.send(sender, signal.SIGCONT)

    assert [incident[:2] for incident in finish_soundly(job)] == [
        ("engine", "crash"),
        ("engine", "hang"),
        ("trainer", "crash"),
        ("sender", "crash"),
        ("engine", "crash"),
    ]
    assert job.events(events.Replaying) == []
    job.finish_as(undisturbed(*arguments))  # That one got its weights by file.


def stop_in_the_broadcast(job):
    """Lets the run go on until the engine has half of the tensors, and the sender has stopped."""
    sender = job.process("sender")
    job.inject(
        sender,
        """
        import torch
        def halting(tensor, *args, real=torch.Tensor.to, sent=[]):
            sent.append(None)
            if len(sent) == 10:
                os.kill(os.getpid(), 19)
            return real(tensor, *args)
        torch.Tensor.to = halting
        """,
    )
    job.hold(job.view.trained + 1).wait_for(lambda view: view.phase == "sync" and processes.is_stopped(sender.pid))
    return sender


def test_vllm_survives_a_killed_parent_and_leaves_no_orphan(job):
    job.hold(2).launch(*using("vllm"), "trainer.fsdp=true", "trainer.world_size=2", "engine.count=2", PATIENT)
    job.reach(2)
    tree = tree_of(job.process("engine"))
    files = shared_files(tree)
    assert len(tree) > 1 and files
    with job.stalled_in("generate", "engine"):
        hit = job.strike("kill", "engine")
    until(lambda: job.process("engine") != hit.process)
    with paused(job.process("engine")):  # The other engine carries the run meanwhile.
        job.hold(4).wait_for(lambda view: view.trained == 4)
    job.reach(4)
    assert not any(process.is_running() for process in tree) and not any(map(os.path.exists, files))
    files = shared_files(tree_of(job.process("engine")))
    assert finish_soundly(job) == [("engine", "crash", "restart worker")]
    assert not any(map(os.path.exists, files))


@pytest.mark.parametrize(
    ("engine", "module"),
    [
        ("vllm", "vllm.v1.worker.cpu_worker"),
        pytest.param("sglang-0.5", "sglang.srt.layers.attention.torch_native_backend", marks=pytest.mark.extended),
    ],
)
def test_a_module_that_is_missed_late_stops_the_run_once(job, engine, module):
    job.script(
        "on_start",
        f"""
        class Missing:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    __import__("patch_for_this_version")
        sys.meta_path.insert(0, Missing())
        """,
    )
    job.launch(*using(engine)).finish(3)
    assert job.incidents == [("engine", "startup", "stop")]
    assert "patch_for_this_version" in job.view.diagnosis.cause


@contextlib.contextmanager
def server_of_our_own(home, assets, key):
    """As a user starts one: its streams repeat all their tokens."""
    home.mkdir()
    with network.listen_on("127.0.0.1") as probe:
        port = probe.getsockname()[1]
    launch = Launch(EngineConfig("sglang"), str(assets / "model"), "cpu", "127.0.0.1", port, home, False, False)
    arguments, env = client_class("sglang").command(launch)
    arguments.remove("--incremental-streaming-output")
    env = (
        {"FIRST": "for setproctitle", **os.environ}
        | env
        | network.collective_environment("127.0.0.1")
        | {KEY_VARIABLE: key, "OMP_NUM_THREADS": "1"}
    )
    with (home / "log").open("wb") as log:
        command = [ENVIRONMENTS / "sglang-0.5" / "bin" / "python", *map(str, arguments)]
        server = subprocess.Popen(command, env=env | {"TMPDIR": str(home)}, stdout=log, stderr=log)
    server.url = f"http://127.0.0.1:{port}"
    try:
        yield server
    finally:
        files = shared_files(tree := tree_of(server))
        signal_all(tree, signal.SIGKILL)
        server.wait()
        for path in files:
            os.unlink(path)


def scheduler_of(server):
    (pid,) = [p.pid for p in tree_of(server) if "sglang::scheduler" in " ".join(p.cmdline())]
    return processes.identify("scheduler", 0, pid)


def generates(server):
    assert server.poll() is None
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health_generate", trust_env=False).is_success


def test_external_servers_go_out_of_service_and_come_back_but_are_never_killed(job, assets):
    def version(server):
        answer = httpx.get(f"{server.url}/model_info", headers={"Authorization": f"Bearer {key}"}, trust_env=False)
        return answer.json()["weight_version"]

    key = "the-servers-own-key"
    with server_of_our_own(job.home / "a", assets, key) as a, server_of_our_own(job.home / "b", assets, key) as b:
        until(lambda: generates(a) and generates(b))
        arguments = "engine.backend=sglang", f"engine.urls=['{a.url}', '{b.url}']", "health.stall_timeout=10"
        job.launch(*arguments).finish(3)
        assert KEY_VARIABLE in job.view.diagnosis.advice
        refused = len(job.incidents)

        job.env[KEY_VARIABLE] = key
        job.hold(1).launch(*arguments).reach(1)
        with paused(scheduler_of(b)):
            job.reach(3)
            assert version(a) == job.view.weights
        until(lambda: generates(b))
        for rollout_id in range(4, 7):  # It is admitted between two rollouts.
            if job.reach(rollout_id).weights == version(b):
                break
        assert job.view.weights == version(b)
        with paused(scheduler_of(a)), paused(scheduler_of(b)):
            job.release().wait_for(lambda view: len(view.incidents) == refused + 3)
        assert finish_soundly(job)[refused:] == [("engine", "hang", "take out of service")] * 3
        assert generates(a) and generates(b)
    assert not any(key.encode() in path.read_bytes() for path in job.layout.root.rglob("*") if path.is_file())
