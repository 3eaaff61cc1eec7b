"""`wrap` around a Ray job that saves and logs as slime does, on a cluster that is already running."""

import re
import shutil
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.support.clusters import Cluster
from tests.support.runs import UV_RUN, Job, until
from tests.support.wrapped import DIE, Wrapped

WAIT = "while not (args.control / 'go').exists(): time.sleep(0.05)"


@pytest.fixture
def cluster(tmp_path, assets):
    yield (cluster := Cluster(Job(tmp_path / "cluster", assets)).add("head"))
    cluster.close()


@pytest.fixture
def job(tmp_path, assets, cluster):
    yield (job := Wrapped(tmp_path / "job", assets).on(cluster))
    job.close()


def strays(cluster):
    """Whatever a wrapped job has left on the cluster, however it has detached itself."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        env = process.info["environ"] or {}
        ours = env.get("TEST_CONTROL") == cluster.env["TEST_CONTROL"]
        found += [process] * (ours and "SLIME_RUN_JOB" in env and process.info["status"] != "zombie")
    return found


def test_killed_in_each_part_of_a_save_it_skips_and_repeats_no_prompt_and_spares_its_neighbour(job, cluster, assets):
    other = Wrapped(job.home.parent / "other", assets).on(cluster).traps(train_3=WAIT)
    with (other.home / "output").open("wb") as output:
        neighbour = subprocess.Popen(other.line(), env=other.env, stdout=output, stderr=output)
    try:
        until(lambda: "train-3" in other.trail)
        job.traps(position_3=DIE, tracker_5=DIE, model_7="os.abort()")
        job.wrap(flags=["--wandb-key", "s3cr3t-of-the-user", "--start-rollout-id", "0"]).finish_whole()
        (other.control / "go").touch()
        assert neighbour.wait(60) == 0, other.output
    finally:
        neighbour.kill()
    assert other.trail.count("driver") == 1
    assert job.incidents == [(role, "crash", "restart job") for role in ("rollout", "trainer", "trainer")], job.output
    assert "RolloutManager" in job.causes[0] and "SIGKILL" in job.causes[0] and "SIGABRT" in job.causes[2]
    assert [step for step in job.trail if step.startswith("load")] == ["load-1", "load-3", "load-5"]
    assert strays(cluster) == []
    assert int((job.control / "limit").read_text()) > 1024
    assert len(list(job.save.glob("slime-run-backups/*/was-iter_*"))) == 3
    assert len(list(job.layout.logs.glob("attempt-*"))) == 4
    assert len(set(re.findall(r"W&B run (\w{16})", job.output))) == 1
    written = [path.read_bytes() for path in job.layout.root.rglob("*") if path.is_file()]
    assert not any(b"s3cr3t" in content for content in [*written, job.output.encode()])
    assert (job.rows[4]["rollout/raw_reward"], job.view.exact) == (0.04, False)
    assert "is finished" in job.wrap().finish().output


@pytest.mark.slow
def test_a_freeze_a_stall_among_pings_and_an_early_exit_are_faults(job, cluster):
    job.traps(generate_3="os.kill(os.getpid(), 19)", train_5="time.sleep(3600)", loop_7="time.sleep(1); sys.exit(0)")
    job.wrap("health.frozen_timeout=3", "health.stall_timeout=8", "--keep", "2", prefix=UV_RUN).finish_whole()
    assert [kind for _, kind, _ in job.incidents] == ["hang", "hang", "crash"], job.output
    assert job.causes[0].startswith("frozen: ray::RolloutManager") and job.causes[1].startswith("stalled")
    assert "exited with 0 before" in job.causes[2]
    assert "trap (" in (job.layout.root / job.state.incidents[1].stacks).read_text()
    assert sorted(path.name for path in job.save.glob("iter_*")) == ["iter_0000007", "iter_0000009"]
    assert strays(cluster) == [] and cluster.holds_nothing()


@pytest.mark.extended
def test_an_async_jobs_position_is_mended_and_a_checkpoint_that_will_not_load_is_passed_over(job):
    job.program = shutil.copy(job.program, job.home / "train_async.py")
    job.traps(train_6=DIE, load_5_always="raise RuntimeError('PytorchStreamReader failed reading zip archive')")
    job.wrap().finish_whole()
    assert [action for *_, action in job.incidents] == ["restart job", "roll back"], job.output
    assert [incident.lost for incident in job.state.incidents] == ["", ""]


@pytest.mark.extended
def test_what_a_restart_cannot_cure_stops_it_and_the_same_command_goes_on(job, cluster):
    job.traps(start="import a_module_that_is_not_there").wrap().finish(3)
    assert [(kind, action) for _, kind, action in job.incidents] == [("startup", "stop")], job.output
    assert "a_module_that_is_not_there" in job.view.diagnosis.cause and cluster.holds_nothing()

    job.traps(train_2_always="raise ValueError('bad batch')").wrap().finish(3)
    assert [action for *_, action in job.incidents[1:]] == ["restart job", "restart everything", "stop"], job.output
    assert "bad batch" in job.view.diagnosis.cause

    (job.control / "train-2.always.py").unlink()
    job.traps(driver="args.load = None").wrap().finish(3)
    assert "began at rollout 0, and its checkpoint calls for 2" in job.view.diagnosis.cause
    job.wrap().finish_whole()


@pytest.mark.slow
def test_signals_and_the_death_of_wrap_itself(job, cluster):
    job.traps(train_3=WAIT, train_5=WAIT).wrap()
    view = job.wait_for(lambda view: view.rollout_id == 2 and view.checkpoint == 1)
    assert "slime_run_rollouts_trained 3.0" in httpx.get(view.metrics_url, trust_env=False).text
    job.target.launcher.send_signal(signal.SIGTERM)
    job.finish(75)
    assert strays(cluster) == [] and cluster.holds_nothing()

    job.wrap().wait_for(lambda view: "train-5" in job.trail)
    job.target.launcher.kill()
    job.target.launcher.wait()
    job.wrap().finish_whole()
    assert strays(cluster) == [] and cluster.holds_nothing()


@pytest.mark.extended
def test_engines_that_the_job_retains_on_purpose_stay(job, cluster):
    job.traps(train_3=DIE).wrap(flags=["--rollout-session-id", "one"]).finish_whole()
    first, second = re.findall(r"^engine (\d+)", job.output, re.MULTILINE)
    assert first == second and strays(cluster) == [] and cluster.holds_nothing()


@pytest.mark.extended
def test_it_outlives_rays_head(job, cluster):
    job.traps(train_3=WAIT).wrap().wait_for(lambda view: view.rollout_id == 2)
    cluster.lose("head")
    job.wait_for(lambda view: view.incidents)
    cluster.add("head")
    job.finish_whole()
    assert job.incidents == [("ray_head", "crash", "restart everything")], job.output


@pytest.mark.extended
def test_leftovers_on_another_node_are_ended(job, cluster):
    cluster.add("far", far=1)
    code = """
        @ray.remote(resources={"far": 1})
        class FarEngine:
            def start(self):
                import subprocess
                subprocess.Popen(["sleep", "3600"], start_new_session=True)
        ray.get(FarEngine.options(lifetime="detached").remote().start.remote())
    """
    job.traps(loop_1=code, loop_3=DIE).wrap().finish_whole()
    assert job.causes == ["killed by SIGKILL"] and strays(cluster) == []
