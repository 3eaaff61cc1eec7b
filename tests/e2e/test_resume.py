"""Preemption, and every way in which a resume could go wrong."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import events
from tests.support import tiny
from tests.support.runs import ROLLOUTS, SAMPLES, paused, signal_all, until


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def test_sigkill_of_everything_then_resume(job, undisturbed):
    job.hold(5).launch()
    job.reach(5)
    until(lambda: sum(path.read_bytes().count(b"\n") for path in job.layout.samples.glob("*-00000005-*")) == 24)
    job.kill_everything()
    view = job.view
    assert (view.state, view.rollout_id, view.processes, view.metrics_url) == ("stopped", 4, [], None)
    with max(job.layout.journal.iterdir()).open("ab") as newest:
        newest.write(b'0123456789abcdef {"time":17')

    # The last two steps are in no checkpoint, so the export has to replay them.
    assert job.command("export", job.layout.root, out := job.home / "out").returncode == 0
    job.release().resume("rollout.num_rollout=5").finish()
    final = job.tensors()
    assert all(torch.equal(tensor, final[name]) for name, tensor in load_file(out / "model.safetensors").items())

    job.resume(f"rollout.num_rollout={ROLLOUTS}").finish_as(undisturbed())
    assert job.incidents == [("launcher", "preemption", "restart everything")]
    assert job.calls == dict.fromkeys(range(ROLLOUTS * SAMPLES), 1)


@pytest.mark.slow
def test_each_way_of_stopping_exits_75_and_loses_nothing(job, undisturbed):
    ways = [
        lambda: job.target.launcher.send_signal(signal.SIGUSR1),
        lambda: signal_all(job.tree(), signal.SIGTERM),  # As Slurm does it.
        lambda: job.target.launcher.send_signal(signal.SIGINT),
        lambda: job.command("stop", job.layout.root).check_returncode(),
    ]
    for rollout_id, stop in enumerate(ways, 1):
        job.hold(rollout_id).launch()
        job.reach(rollout_id)
        stop()
        job.finish(75)
        assert (job.view.state, job.view.trained) == ("stopped", rollout_id)
    assert job.view.checkpoint == 3
    moved = job.layout.root.rename(job.home / "moved")
    job.layout = type(job.layout)(moved)
    job.release().resume("engine.count=2", "rollout.workers=2").finish_as(undisturbed())
    assert [kind for _, kind, _ in job.incidents] == ["preemption"] * 3


@pytest.mark.slow
def test_a_save_that_will_not_fit_the_grace_period_is_left_out(job, undisturbed):
    job.hold(2).launch("health.grace_period=6", "health.frozen_timeout=600", "health.stall_timeout=600")
    job.reach(2)
    with paused(job.process("trainer_actor")):
        job.target.launcher.terminate()
        job.finish(75)
    assert job.view.checkpoint is None
    job.release().resume().finish_as(undisturbed())


@pytest.mark.parametrize("instant", ["workers.trainers.snapshot:sync_folder", "orchestrator.folder:remove"])
@pytest.mark.slow
def test_killed_in_the_middle_of_a_save_or_a_prune(job, undisturbed, instant):
    job.hold(4).launch("checkpoint.keep=1", "health.frozen_timeout=600")
    job.reach(4)
    module, name = instant.split(":")
    job.inject(
        job.process("supervisor" if name == "remove" else "trainer_actor"),
        f"""
        import shutil, threading, {module} as module
        def half_way(paths):
            if isinstance(paths, list):
                for path in paths[:1]:
                    (path / "model.safetensors").unlink()
            open(CONTROL + "/there", "w").close()
            threading.Event().wait()
        module.{name} = half_way
        """,
    )
    job.hold(6)
    until((job.control / "there").exists)
    job.kill_everything()
    job.release().resume().finish_as(undisturbed())
    assert len(list(job.layout.checkpoints.iterdir())) == 1


def test_damaged_checkpoints_and_batches_are_fallen_back_from(finished, undisturbed):
    job, longer = finished, "rollout.num_rollout=10"
    flip_a_bit(job.layout.checkpoints / job.state.checkpoints[-1].name / "optimizer.safetensors")
    flip_a_bit(max(job.layout.batches.iterdir()))
    job.layout.metrics.write_text("half a r")
    job.resume(longer).finish_as(undisturbed(longer))
    assert job.incidents == [("trainer", "checkpoint", "roll back")] * 2
    assert [event.steps for event in job.events(events.Rewound)] == [ROLLOUTS - 1]


@pytest.mark.slow
def test_with_no_whole_checkpoint_it_never_starts_over_silently(finished, undisturbed):
    job = finished
    for folder in job.layout.checkpoints.iterdir():
        (folder / "model.safetensors").unlink()
    job.resume("rollout.num_rollout=9").finish(3)
    assert "no whole checkpoint is left" in job.output
    assert len(job.rows) == ROLLOUTS
    job.resume("--from", "0", f"rollout.num_rollout={ROLLOUTS}").finish_as(undisturbed())


@pytest.mark.extended
def test_going_back_starts_a_new_lineage(finished, undisturbed):
    job = finished
    job.resume("--from", "7").finish_as(undisturbed())
    assert set(job.calls) == set(range(7 * SAMPLES, 8 * SAMPLES))
    job.resume("--from", "6", "trainer.lr=0.01").finish()
    assert [row["train/lr"] > 0.002 for row in job.rows] == [False] * 6 + [True] * 2
    assert job.differs_from(undisturbed())


@pytest.mark.extended
def test_a_new_layout_is_accepted_and_is_not_exact(finished):
    job = finished
    shutil.rmtree(job.layout.checkpoints / job.state.checkpoints[-1].name)  # So that it replays on the new layout.
    job.resume("trainer.world_size=2", "rollout.num_rollout=9").finish()
    assert (job.view.exact, job.view.rollout_id, len(job.events(events.Replayed))) == (False, 8, 1)
    assert job.state.settings["trainer.world_size"] == 2


def test_a_finished_run_says_so(finished):
    before = sorted(finished.layout.journal.iterdir())
    finished.launch().finish(0)
    assert "is finished" in finished.output
    assert sorted(finished.layout.journal.iterdir()) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["rollout.batch_size=8"], "rollout.batch_size was 4"),
        (["seed=1"], "seed was 1234"),
        (["trainer.lr=0.5"], "--from 8 trainer.lr=VALUE"),
        (["reward.type=math"], "reward.type was None"),
        (["data.path=other.jsonl"], "has changed since this run began"),
        (["model=other"], "is not the one that this run began with"),
        (["rollout.num_rollout=3"], "8 rollouts have been trained on already"),
        (["--from", "2"], "--from takes 0, or from 6 to 8"),
        (["--from", "-1"], "--from takes 0, or from 6 to 8"),
    ],
)
def test_a_change_of_meaning_is_refused_by_name(finished, change, named):
    tiny.make_data(finished.home / "other.jsonl", rows=11)
    tiny.make_model(finished.home / "other", seed=1)
    before = {path: path.read_bytes() for path in finished.layout.root.rglob("*.*") if path.is_file()}
    finished.resume(*change).finish(2)
    assert named in finished.output
    assert {path: path.read_bytes() for path in finished.layout.root.rglob("*.*") if path.is_file()} == before


@pytest.mark.extended
def test_damage_to_a_live_journal_stops_the_run_and_deletes_nothing(job):
    job.hold(4).launch()
    job.reach(4)
    newest = max(job.layout.journal.iterdir())
    with newest.open("r+b") as file:
        file.seek(newest.read_bytes().index(b"Committed"))
        file.write(b"c")
    job.target.launcher.terminate()
    assert job.target.launcher.wait() == 2
    assert "is damaged at byte" in job.output
    assert len(job.rows) == 4
    assert list(job.layout.checkpoints.iterdir())


def test_a_later_format_is_refused(finished):
    finished.layout.marker.write_text(json.dumps({"format": 99, "more": 1}))
    for command in ("resume", "status"):
        done = finished.command(command, finished.layout.root)
        assert (done.returncode, "has format 99" in done.stderr) == (2, True)
