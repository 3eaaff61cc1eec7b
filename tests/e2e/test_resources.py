"""Memory, numbers, disks and loggers."""

import os
import subprocess

import psutil
import pytest
import torch

from orchestrator import events
from tests.support.runs import ROLLOUTS

IN_TRAINERS = """
if rank := sys.modules.get("workers.trainers.torch_rank"):
    import torch
    real, backward, now = rank.TorchRank._scores, rank.TorchRank.backward, {{}}
    def noting(self, lesson, *args):
        now["rollout"] = int(lesson.shards[0].name.split("-")[1])
        return backward(self, lesson, *args)
    def harmed(self, batch, temperature):
        result, rollout = real(self, batch, temperature), now["rollout"]
        {harm}
        return result
    rank.TorchRank._scores, rank.TorchRank.backward = harmed, noting
"""


def in_trainers(job, harm):
    return job.script("on_fork", IN_TRAINERS.format(harm=harm))


@pytest.mark.extended
def test_one_oom_is_tried_again_unchanged(job, undisturbed):
    job.hold(2).launch("trainer.world_size=2")
    job.reach(2)
    job.inject(
        job.process("trainer", 1), "sys.modules['workers.trainers.rank'].read_groups = lambda *_: bytearray(2**50)"
    )
    job.finish_as(undisturbed("trainer.world_size=2"))
    assert job.incidents == [("trainer", "memory", "restart worker")]


def test_an_oom_that_returns_halves_the_micro_batches_and_a_replay_does_the_same(job, undisturbed):
    in_trainers(job, "torch.empty(2**48 * (rollout >= 3 and self._cost(batch) > 50))")
    job.hold(5).launch()
    job.reach(5)
    assert job.incidents == [("trainer", "memory", "restart worker"), ("trainer", "memory", "shrink memory")]
    job.recovery(job.lose_snapshots())
    job.release().finish()
    assert [event.step.lesson.max_tokens for event in job.events(events.Committed)] == [100] * 3 + [50] * 5
    assert (len(job.events(events.Replaying)), job.events(events.Replayed), job.view.exact) == (1, [], False)
    torch.testing.assert_close(job.tensors(), undisturbed().tensors(), atol=2e-5, rtol=1e-3)


@pytest.mark.slow
def test_an_engine_out_of_memory_runs_fewer_requests_and_stays_exact(job, undisturbed):
    job.script(
        "on_fork",
        """
        if module := sys.modules.get("workers.engines.embedded.scheduler"):
            import torch
            real = module.Scheduler._extend
            def extend(self, *args):
                torch.empty(2**48 * (self._max_running > 8))
                real(self, *args)
            module.Scheduler._extend = extend
        """,
    )
    job.launch("engine.max_running_requests=32").finish_as(undisturbed())
    assert job.incidents == [("engine", "memory", "restart worker"), *[("engine", "memory", "shrink memory")] * 2]


@pytest.mark.slow
def test_rays_memory_monitor_is_named(job):
    job.env |= {"RAY_memory_usage_threshold": "0.0001", "RAY_memory_monitor_refresh_ms": "2000"}
    job.hold(1).launch()
    view = job.wait_for(lambda view: view.incidents)
    assert (view.incidents[0].fault.kind, view.incidents[0].fault.cause) == ("memory", "killed by Ray's memory monitor")
    job.target.launcher.terminate()
    job.finish(75)


@pytest.mark.extended
def test_a_worker_that_leaks_is_recycled_between_rollouts(job, undisturbed):
    in_trainers(
        job, "now.setdefault(rollout, None) or now.update({rollout: [b'x' * 2**27, __import__('time').sleep(2)]})"
    )
    job.launch("health.max_leak_mib=256").finish_as(undisturbed())
    assert set(job.incidents) == {("trainer", "memory", "restart worker")}
    assert "it leaks" in job.state.incidents[0].fault.cause


@pytest.mark.extended
def test_a_passing_nan_is_tried_again(job, undisturbed):
    in_trainers(job, "result = result * (float('nan') if rollout == 3 and once('nan') else 1)")
    job.launch("trainer.world_size=2").finish_as(undisturbed("trainer.world_size=2"))
    assert job.incidents == [("trainer", "numerical", "retry")]


@pytest.mark.slow
def test_a_batch_that_gives_nan_is_skipped_until_that_repeats(job):
    in_trainers(job, "result = result * (float('nan') if rollout in (1, 3, 4) else 1)")
    job.launch().finish(3)
    assert [action for _, _, action in job.incidents] == [*["retry", "skip batch"] * 2, "retry", "stop"]
    assert [row["train/skipped"] for row in job.rows] == [0, 1, 0, 1]
    digests = [event.step.weights.digest for event in job.events(events.Committed)]
    assert digests[0] == digests[1] != digests[2] == digests[3]
    tensors = job.tensors()
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert (tensors["step"], job.view.exact) == (2, False)


@pytest.mark.parametrize("file", ["model", "optimizer"])
def test_tainted_state_is_rolled_back(job, undisturbed, file):
    job.hold(5).launch()
    job.reach(5)
    host = job.process("trainer_actor").pid
    for name in os.listdir(f"/proc/{host}/fd"):
        if os.path.exists(path := f"/proc/{host}/fd/{name}") and f"-{file} " in os.readlink(path):
            with open(path, "r+b") as memory:
                memory.seek(-64, os.SEEK_END)
                memory.write(b"\xff" * 32)
    job.finish_as(undisturbed())
    assert job.incidents == [("trainer", "numerical", "roll back")]


@pytest.mark.extended
def test_a_straggler_is_named(job, undisturbed):
    in_trainers(job, "__import__('time').sleep(0.8 * os.readlink('/proc/self/fd/2').endswith('trainer-1.log'))")
    job.launch("trainer.world_size=2").finish_as(undisturbed("trainer.world_size=2"))
    (incident,) = job.state.incidents
    assert (incident.fault.index, incident.action, incident.fault.cause[:11]) == (1, "report", "a straggler")


@pytest.mark.extended
def test_a_logger_that_fails_does_not_end_the_run(job, undisturbed):
    job.hold(2).launch()
    job.reach(2)
    job.layout.metrics.unlink()
    job.layout.metrics.mkdir()
    job.reach(4)
    job.layout.metrics.rmdir()
    job.finish_as(undisturbed())


@pytest.fixture
def small_disk(job):
    job.layout.root.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", job.layout.root]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield job.layout.root / "filler"
    job.close()
    subprocess.run(["umount", "--lazy", job.layout.root], check=True)


def fill(path):
    with pytest.raises(OSError, match="No space"), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.slow
def test_a_full_disk_is_waited_out_or_stops_the_run_cleanly(job, undisturbed, small_disk):
    job.hold(4).launch("health.disk_timeout=8")
    before = (job.reach(4), job.pids())[1]
    fill(small_disk)
    job.hold(5).wait_for(lambda view: view.incidents)
    small_disk.unlink()
    job.reach(5)
    assert [incident[1:] for incident in job.incidents] == [("disk", "wait for room")]
    assert all(pid == before[key] for key, pid in job.pids().items() if key[0] != "supervisor")

    fill(small_disk)
    job.release().finish(3)
    assert (job.view.state, job.view.diagnosis.kind, job.view.checkpoint) == ("failed", "disk", 2)
    small_disk.unlink()
    job.resume().finish_as(undisturbed())
    assert len(job.rows) == ROLLOUTS
    assert not psutil.pid_exists(before["trainer", 0])
