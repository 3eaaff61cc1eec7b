"""On a cluster that someone else started: lost nodes, a lost head, leases, and leaving it as it was found."""

import signal

import pytest

from health import processes
from health.limits import descriptors
from tests.support.clusters import Cluster
from tests.support.runs import paused, signal_all, until

AWAY = "trainer.resources={away: 1}"


@pytest.fixture
def cluster(job):
    (cluster := Cluster(job)).add("head", home=8)
    job.spared = cluster.own_processes
    yield cluster
    job.close()
    cluster.close()


@pytest.mark.slow
def test_joins_a_cluster_and_leaves_it_clean(job, undisturbed, cluster):
    job.env["ONLY_AT_THE_LAUNCHER"] = "here"
    job.script("twist", "import os; os.environ['ONLY_AT_THE_LAUNCHER']")
    job.hold(2).launch("--address", cluster.address, "forward_env=[ONLY_AT_THE_LAUNCHER]")
    assert all(descriptors(process.pid)[1] > 1024 for process in job.reach(2).processes)
    for role in ("supervisor", "rollout"):
        job.recovery(job.strike("kill", role))
    job.finish_as(undisturbed())
    assert cluster.holds_nothing()


@pytest.mark.extended
def test_a_failed_start_leaves_nothing_that_breaks_the_next(job, undisturbed, cluster):
    job.script(
        "on_start",
        """
        class Missing:
            def find_spec(self, name, *_):
                if name == "workers.engines.embedded.host":
                    __import__("engine_patch_for_this_version")
        sys.meta_path.insert(0, Missing())
        """,
    )
    job.launch("--address", cluster.address).finish(3)
    assert job.incidents == [("engine_actor", "startup", "stop")]
    assert cluster.holds_nothing()
    job.script("on_start", "").resume().finish_as(undisturbed())
    assert job.state.plan.address == cluster.address


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.extended)])
def test_a_lost_nodes_work_moves_to_another(job, undisturbed, cluster, how):
    cluster.add("first", away=1)
    job.hold(4).launch("--address", cluster.address, AWAY, "rollout.resources={home: 1}", "engine.resources={home: 1}")
    job.reach(4)
    engine, _ = job.process("engine"), cluster.add("second", away=1)
    assert job.process("trainer").node == "first"
    cluster.lose("first") if how == "killed" else signal_all(cluster.tree("first"), signal.SIGSTOP)
    job.reach(5)
    assert (job.process("trainer").node, job.process("engine")) == ("second", engine)
    if how == "frozen":
        cluster.lose("first")
    job.finish_as(undisturbed())
    assert {incident.fault.node for incident in job.state.incidents} == {"first"}


@pytest.mark.extended
def test_lost_capacity_is_waited_for_until_a_deadline(job, undisturbed, cluster):
    cluster.add("first", away=1)
    job.hold(2).launch("--address", cluster.address, AWAY, "rollout.resources={home: 1}", "health.capacity_timeout=25")
    job.reach(2)
    cluster.lose("first")
    job.wait_for(lambda view: view.state == "recovering")
    cluster.add("second", away=1)
    job.reach(4)
    cluster.lose("second")
    job.finish(3)
    assert "no node has taken it for 25 s: the run needs 1 of the resource away" in job.output
    job.release().resume("--address", "local", "trainer.resources={}", "rollout.resources={}").finish_as(undisturbed())


@pytest.mark.extended
def test_a_node_with_ecc_errors_is_avoided(job, undisturbed, cluster):
    job.script(
        "on_fork",
        """
        if (rank := sys.modules.get("workers.trainers.torch_rank")) and os.uname().nodename == "first":
            real = rank.TorchRank.backward
            def failing(self, lesson, *args):
                if "-00000002-" in lesson.shards[0].name:
                    os.write(2, b"CUDA error: uncorrectable ECC error encountered\\n")
                    os.abort()
                return real(self, lesson, *args)
            rank.TorchRank.backward = failing
        """,
    )
    cluster.add("first", away=1)
    job.hold(1).launch("--address", cluster.address, AWAY)
    job.reach(1)
    cluster.add("second", away=1)
    assert "first" not in {process.node for process in job.reach(4).processes}
    job.finish_as(undisturbed())
    assert job.incidents == [("trainer", "hardware", "avoid node")]


@pytest.mark.extended
def test_a_frozen_worker_on_another_node_is_seen_by_its_agent(job, undisturbed, cluster):
    cluster.add("first", away=2)
    job.hold(2).launch("--address", cluster.address, AWAY, "trainer.world_size=2", "health.frozen_timeout=4")
    job.reach(2)
    frozen = next(process for process in cluster.tree("first") if process.name() == "slime-trainer")
    frozen.suspend()
    incident = job.wait_for(lambda view: view.incidents).incidents[0]
    assert (incident.fault.role, incident.fault.kind, incident.fault.node) == ("trainer", "hang", "first")
    assert "on first" in (job.layout.root / incident.stacks).read_text()
    job.finish_as(undisturbed("trainer.world_size=2"))


@pytest.mark.extended
def test_a_lost_head_that_is_not_ours_is_waited_for(job, undisturbed, cluster):
    job.hold(4).launch("--address", cluster.address)
    job.reach(4)
    cluster.lose("head")
    job.wait_for(lambda view: view.incidents)
    cluster.add("head")
    job.finish_as(undisturbed())
    assert ("ray_head", "crash", "restart everything") in job.incidents


@pytest.mark.extended
def test_without_a_launcher_the_run_saves_and_frees_the_cluster(job, undisturbed, cluster):
    def freed():
        return set(job.leftovers()) <= set(cluster.own_processes())

    job.hold(2).launch("--address", cluster.address, "health.lease=5")
    job.reach(2)
    job.target.launcher.kill()
    until(freed)
    assert (job.view.state, job.view.checkpoint, cluster.holds_nothing()) == ("stopped", 1, True)

    job.hold(4).resume()
    job.reach(4)
    with paused(job.process("launcher")) as launcher:  # Nobody is left to tell the workers: their leases run out.
        processes.kill([job.process("supervisor"), launcher])
    until(freed)
    assert cluster.holds_nothing()
    job.release().resume().finish_as(undisturbed())


@pytest.mark.extended
def test_doctor_checks_every_node(job, cluster):
    cluster.add("first")
    done = job.command("doctor", job.config, "--address", cluster.address, "engine.resources={away: 1}")
    assert done.returncode == 2
    assert "needs 1 of the resource away" in done.stdout
    assert sum(" first " in line and line.split()[0] == "ok" for line in done.stdout.splitlines()) >= 6
    assert cluster.holds_nothing()
