"""Process death."""

import signal

import pytest

from health import processes
from orchestrator import events
from tests.support.runs import PATIENT, ROLLOUTS, SAMPLES, paused, until

FAMILIES = {
    "rollout": {"rollout", "tokenizer"},
    "engine_actor": {"engine_actor", "engine"},
    "trainer_actor": {"trainer_actor", "trainer"},
}


def replaced(before, after):
    return {role for (role, index), pid in before.items() if after.get((role, index)) != pid}


@pytest.mark.parametrize(
    "roles",
    [
        ["rollout", "engine", "trainer", "supervisor", "spare", "reward"],
        ["engine_actor", "trainer_actor", "tokenizer", "driver", "agent"],
    ],
)
def test_only_the_killed_part_is_replaced(job, undisturbed, roles):
    job.hold(1).launch()
    for rollout_id, role in enumerate(roles, 1):
        job.reach(rollout_id)
        before = job.pids()
        incident = job.recovery(job.strike("kill", role))
        assert (incident.fault.kind, incident.action, incident.rollout_id) == ("crash", "restart worker", rollout_id)
        assert "SIGKILL" in incident.fault.cause
        job.reach(rollout_id)
        assert replaced(before, job.pids()) == FAMILIES.get(role, {role}) - {"reward"}
    job.finish_as(undisturbed())
    assert [role for role, _, _ in job.incidents] == roles
    assert job.events(events.Replaying) == []


@pytest.mark.parametrize(("ranks", "replayed"), [(1, [2, 1]), pytest.param(2, [], marks=pytest.mark.slow)])
def test_lost_snapshots_come_back_from_a_replica_or_by_replay(job, undisturbed, ranks, replayed):
    size = ["trainer.world_size=2"] * (ranks - 1)
    job.hold(2).launch(*size)
    for rollout_id, rank in ((2, 0), (4, ranks - 1)):  # Before the first checkpoint, and after it.
        job.reach(rollout_id)
        job.recovery(job.lose_snapshots(rank))
    job.finish_as(undisturbed(*size))
    assert [replay.steps for replay in job.events(events.Replaying)] == replayed


@pytest.mark.parametrize(
    ("phase", "roles"),
    [
        ("generate", ["engine", "rollout", "engine_actor", "supervisor", "tokenizer"]),
        ("train", ["trainer", "trainer_actor", "supervisor", "rollout", "engine"]),
        ("sync", ["engine", "trainer_actor", "engine_actor", "supervisor", "trainer"]),
    ],
)
def test_death_in_each_phase(job, undisturbed, phase, roles):
    job.hold(1).launch(PATIENT)
    for rollout_id, role in enumerate(roles, 1):
        job.reach(rollout_id)
        with job.stalled_in(phase, role):
            assert (hit := job.strike("kill", role)).phase == phase
        job.recovery(hit)
    job.finish_as(undisturbed())
    assert job.incidents == [(role, "crash", "restart worker") for role in roles]


def test_recorded_samples_are_not_generated_or_scored_again(job, undisturbed):
    job.hold(2).launch()
    job.reach(2)
    until(lambda: sum(path.read_bytes().count(b"\n") for path in job.layout.samples.glob("*-00000002-*")) == 24)
    job.recovery(job.strike("kill", "rollout"))
    with paused(job.process("engine")):  # The rollout finishes without it.
        job.hold(3)
        job.wait_for(lambda view: view.trained == 3)
    job.finish_as(undisturbed())
    assert job.calls == dict.fromkeys(range(ROLLOUTS * SAMPLES), 1)


@pytest.mark.slow
def test_the_incident_names_the_signal_and_quotes_stderr(job, undisturbed):
    job.hold(1).launch()
    strikes = [("segv", "trainer", "SIGSEGV"), ("abort", "engine", "SIGABRT"), ("segv", "rollout", "SIGSEGV")]
    for rollout_id, (how, role, name) in enumerate([*strikes, ("abort", "supervisor", "SIGABRT")], 1):
        job.reach(rollout_id)
        fault = job.recovery(job.strike(how, role)).fault
        assert name in fault.cause
        assert "Fatal Python error" in fault.evidence
    job.finish_as(undisturbed())


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.extended)])
def test_surviving_ranks_keep_their_processes(job, undisturbed, ranks):
    job.hold(1).launch(PATIENT, size := f"trainer.world_size={ranks}")
    victims = [("trainer", 1), ("trainer", 0), ("trainer_actor", 0), ("trainer_actor", ranks - 1)]
    for rollout_id, (role, index) in enumerate(victims, 1):
        job.reach(rollout_id)
        before = job.pids()
        with job.stalled_in("train", role, index):
            hit = job.strike("kill", role, index)
        job.recovery(hit)
        assert {key for key, pid in job.pids().items() if before[key] != pid} == {("trainer", index), (role, index)}
    job.finish_as(undisturbed(size))
    assert len(job.incidents) == len(victims), "a victim of another's death was blamed"
    assert job.events(events.Replaying) == []


def test_several_at_once_and_more_during_the_recovery(job, undisturbed):
    job.hold(4).launch("engine.count=2")
    job.reach(4)
    for role in ("trainer_actor", "engine", "rollout", "spare"):
        job.strike("kill", role)
    for role in ("rollout", "supervisor", "trainer_actor", "trainer", "supervisor"):
        job.strike("kill", role)  # Each as soon as its replacement is known.
    job.finish_as(undisturbed())


@pytest.mark.slow
def test_death_during_start_up(job, undisturbed):
    job.script(
        "on_fork",
        """
        if transformers := sys.modules.get("transformers"):
            real = transformers.AutoConfig.from_pretrained
            def dying(*args, **options):
                if once(role()):
                    os.kill(os.getpid(), 9)
                return real(*args, **options)
            transformers.AutoConfig.from_pretrained = dying
        """,
    )
    job.launch()
    for role in ("supervisor", "rollout"):
        job.strike("kill", role)
    job.finish_as(undisturbed())
    assert {"engine", "trainer", "supervisor", "rollout"} <= {role for role, _, _ in job.incidents}


@pytest.mark.parametrize("role", ["ray_head", "raylet"])
def test_the_embedded_ray_is_started_again(job, undisturbed, role):
    job.hold(4).launch()
    url = job.reach(4).metrics_url
    assert job.recovery(job.strike("kill", role)).action == "restart everything"
    assert job.view.metrics_url == url
    job.finish_as(undisturbed())
    assert job.incidents == [(role, "crash", "restart everything")]


@pytest.mark.slow
def test_a_dead_workers_tree_goes_with_it(job, undisturbed):
    job.hold(1).launch()
    job.reach(1)
    orphan = job.control / "orphan"
    job.inject(
        job.process("engine"),
        f"""
        import subprocess
        subprocess.run(["setsid", "sh", "-c", "sleep 1000 & echo $! > {orphan}"], close_fds=False)
        """,
    )
    grandchild = processes.identify("orphan", 0, int(until(lambda: orphan.exists() and orphan.read_text())))
    assert grandchild.is_alive()
    job.recovery(job.strike("kill", "engine"))
    assert not grandchild.is_alive()
    job.finish_as(undisturbed())


@pytest.mark.slow
def test_a_worker_that_keeps_dying_stops_the_run(job, undisturbed):
    job.script(
        "on_fork",
        """
        if rank := sys.modules.get("workers.trainers.torch_rank"):
            real = rank.TorchRank.backward
            def dying(self, lesson, *args):
                if "-00000002-" in lesson.shards[0].name:
                    os.abort()
                return real(self, lesson, *args)
            rank.TorchRank.backward = dying
        """,
    )
    job.launch().finish(3)
    assert [action for _, _, action in job.incidents] == [*["restart worker"] * 5, "restart group", "stop"]
    assert "SIGABRT (it happened 7 times at rollout 2)" in job.output
    assert (job.view.state, job.view.rollout_id) == ("failed", 1)
    job.script("on_fork", "").resume().finish_as(undisturbed())


def test_the_launchers_death_ends_everything(job, undisturbed):
    job.hold(4).launch()
    job.reach(4)
    processes.send(job.process("engine"), signal.SIGSTOP)
    job.target.launcher.kill()
    until(lambda: not job.leftovers(), 30)
    job.finish(-signal.SIGKILL)
    job.release().resume().finish_as(undisturbed())
