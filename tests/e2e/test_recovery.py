"""Recoveries that could themselves do harm."""

import resource

import psutil
import pytest

from orchestrator import events
from orchestrator.injector import cut_connections
from orchestrator.journal import Journal
from tests.support.runs import PATIENT, paused, until


def test_a_supervisor_that_wakes_after_a_takeover_changes_nothing(job, undisturbed):
    job.hold(2).launch(PATIENT)
    job.reach(2)
    with paused(old := job.process("supervisor")):
        (successor := Journal.take_over(job.layout.journal)).close()
        stale = job.layout.journal / f"{successor.number - 1:08d}.log"
        sealed = stale.stat().st_size
        job.hold(3)
    until(lambda: not old.is_alive())
    assert b'"Stored"' in stale.read_bytes()[sealed:], "it never tried to write"
    job.finish_as(undisturbed())
    assert len(job.events(events.Stored)) == len(job.rows)


@pytest.mark.slow
def test_an_engine_that_claims_new_weights_and_keeps_the_old_serves_nothing(job, undisturbed):
    job.hold(2).launch()
    job.reach(2)
    job.inject(
        job.process("engine"), "sys.modules['workers.engines.embedded.scheduler'].Scheduler._load = lambda *_: 0"
    )
    job.finish_as(undisturbed())
    assert job.incidents == [("engine", "engine", "restart worker")]


@pytest.mark.extended
def test_a_client_that_is_blocked_while_it_connects_blames_nobody(job, undisturbed):
    job.hold(2).launch()
    before = (job.reach(2), job.pids())[1]
    job.inject(
        job.process("rollout"),
        """
        import aiohappyeyeballs, asyncio, time
        real = aiohappyeyeballs.start_connection
        async def blocked(*args, **options):
            if once("blocked"):
                asyncio.get_running_loop().call_soon(time.sleep, 9)
            return await real(*args, **options)
        aiohappyeyeballs.start_connection = blocked
        """,
    )
    job.wait_until_generated()
    cut_connections(job.process("engine"))  # The idle ones, so that the next requests need new ones.
    job.reach(5)
    assert job.pids() == before
    job.finish_as(undisturbed())
    assert (job.control / "blocked").exists() and job.incidents == []


@pytest.mark.slow
def test_a_request_that_is_refused_is_not_sent_again(job):
    job.script(
        "on_fork",
        """
        if server := sys.modules.get("workers.engines.embedded.server"):
            real = server.Server._generate
            async def refusing(self, http):
                if vars(self).setdefault("unwanted", name := (await http.json())["id"]) == name:
                    print("refused")
                    raise server.web.HTTPBadRequest(text="not this one")
                return await real(self, http)
            server.Server._generate = refusing
        """,
    )
    job.launch("rollout.num_rollout=1").finish()
    assert job.layout.log("engine").read_text() == "refused\n"
    assert job.incidents == [("rollout", "sample", "set aside")]


@pytest.mark.slow
def test_a_worker_that_runs_out_of_descriptors_is_replaced(job, undisturbed):
    job.hold(2).launch()
    job.reach(2)
    psutil.Process(job.process("rollout").pid).rlimit(resource.RLIMIT_NOFILE, (8, 8))
    job.finish_as(undisturbed())
    assert ("rollout", "descriptors", "restart worker") in job.incidents


@pytest.mark.extended
def test_with_room_for_one_snapshot_a_death_in_the_step_costs_a_replay(job, undisturbed):
    job.script(
        "on_start",
        """
        import psutil
        psutil.virtual_memory = lambda real=psutil.virtual_memory: real()._replace(available=500 * 2**20)
        """,
    )
    job.hold(4).launch()
    job.reach(4)
    job.inject(
        job.process("trainer"),
        """
        rank = sys.modules["workers.trainers.torch_rank"]
        rank.adamw = lambda *args, real=rank.adamw, **options: (real(*args, **options), os.kill(os.getpid(), 9))
        """,
    )
    job.finish_as(undisturbed())
    assert [replay.steps for replay in job.events(events.Replaying)] == [1]


@pytest.mark.extended
def test_killed_during_the_first_checks_and_again_during_a_resume(job, undisturbed):
    job.hold(5).launch()
    until(lambda: job.layout.journal.exists() and job.state.plan)
    job.kill_everything()
    job.resume().reach(5)
    job.kill_everything()
    job.script(
        "on_fork",
        """
        if rank := sys.modules.get("workers.trainers.torch_rank"):
            rank.TorchRank.step = lambda *_: __import__("time").sleep(1000)
        """,
    )
    job.resume().wait_for(lambda _: job.events(events.Replaying))
    job.kill_everything()
    job.script("on_fork", "").release().resume().finish_as(undisturbed())
