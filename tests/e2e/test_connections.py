"""Lost connections, engine errors and descriptors."""

import contextlib
import resource
import socket
import time

import psutil
import pytest

from health.limits import raise_descriptor_limit
from orchestrator.injector import cut_connections
from tests.support.runs import PATIENT, QUICK, ROLLOUTS, SAMPLES, paused

FAILING_ENGINE = """
from aiohttp import web
from workers.engines.embedded.server import Server
real, left = Server._next, [{count}]
async def failing(self, chunks):
    left[0] -= 1
    if left[0] >= 0:
        raise ConnectionResetError
    return await real(self, chunks)
Server._next = failing
"""


def test_a_cut_connection_restarts_nothing_and_runs_nothing_twice(job, undisturbed):
    job.hold(1).launch(PATIENT)
    before = (job.reach(1), job.pids())[1]
    hits = [job.strike("cut", "rollout")]  # Its call to generate is under way.
    incidents = [job.recovery(hits[0])]
    for rollout_id, (phase, role, child) in enumerate(
        [("train", "trainer_actor", "trainer"), ("sync", "engine_actor", "engine")], 2
    ):
        job.reach(rollout_id)
        with job.stalled_in(phase, child):
            incidents.append(job.recovery(job.strike("cut", role)))
    assert all("ActorUnavailableError" in incident.fault.cause for incident in incidents)
    job.reach(5)
    assert job.pids() == before
    job.finish_as(undisturbed())
    assert ("rollout", "connection", "retry") in job.incidents
    assert {incident[1:] for incident in job.incidents} == {("connection", "retry")}
    assert job.calls == dict.fromkeys(range(ROLLOUTS * SAMPLES), 1)


def test_unavailable_and_dead(job, undisturbed):
    """With the raylet held up, the death notice is late, and the caller sees only that the socket closed."""
    job.env["RAY_timeout_ms_task_wait_for_death_info"] = "0"
    job.hold(2).launch(PATIENT)
    job.reach(2)
    with paused(job.process("raylet")):
        hit = job.strike("kill", "rollout")
        job.wait_for(lambda view: view.incidents)
    assert "ActorUnavailableError" in job.recovery(hit).fault.evidence
    job.finish_as(undisturbed())
    assert job.incidents == [("rollout", "crash", "restart worker")]


def test_connect_timeout_from_a_full_accept_queue(job, undisturbed):
    raise_descriptor_limit()
    job.hold(1).launch(PATIENT)
    before, engine = (job.reach(1), job.pids())[1], job.process("engine")
    (address,) = [c.laddr for c in psutil.Process(engine.pid).net_connections() if c.status == "LISTEN"]
    with job.stalled_in("generate", "tokenizer") as tokenizer, contextlib.ExitStack() as crowd:
        cut_connections(engine)  # The idle ones, so that the next requests need new ones.
        time.sleep(0.5)
        with paused(engine):
            for _ in range(socket.SOMAXCONN + 100):
                (connection := crowd.enter_context(socket.socket())).setblocking(False)
                connection.connect_ex(tuple(address))
            psutil.Process(tokenizer.pid).resume()
            time.sleep(10)
            crowd.close()
    job.reach(3)
    assert job.pids() == before
    job.finish_as(undisturbed())
    assert job.incidents == [("engine", "connection", "retry")]
    assert "ConnectTimeout" in job.state.incidents[0].fault.cause


@pytest.mark.slow
def test_cut_streams_are_tried_again_and_then_cost_the_engine_its_place(job, undisturbed):
    job.hold(1).launch()
    job.reach(1)
    job.inject(engine := job.process("engine"), FAILING_ENGINE.format(count=5))
    job.reach(3)
    assert (job.incidents, job.process("engine")) == ([("engine", "engine", "retry")], engine)
    assert "cut short" in job.state.incidents[0].fault.cause
    job.inject(engine, FAILING_ENGINE.format(count=10**9))
    job.finish_as(undisturbed())
    assert job.incidents[1:] == [("engine", "engine", "restart worker")]


@pytest.mark.extended
def test_an_engine_that_answers_503_is_passed_over_and_restarted(job, undisturbed):
    job.hold(1).launch("engine.count=2", *QUICK)
    job.reach(1)
    healthy = job.process("engine", 1)
    job.inject(
        job.process("engine", 0),
        """
        from aiohttp import web
        web.HTTPUnauthorized = web.HTTPServiceUnavailable
        sys.modules["workers.engines.embedded.server"].hmac = type("Refusing", (), {"compare_digest": lambda *_: False})
        """,
    )
    job.wait_for(lambda view: view.incidents)
    job.reach(3)
    assert job.process("engine", 1) == healthy
    job.finish_as(undisturbed())
    assert job.incidents == [("engine", "engine", "restart worker")]
    assert "fails a direct probe: HTTP 503" in job.state.incidents[0].fault.cause


@pytest.mark.slow
def test_every_engine_down_at_once(job, undisturbed):
    job.hold(1).launch("engine.count=2", PATIENT)
    job.reach(1)
    with job.stalled_in("generate", "engine", 0):
        for index in (1, 0):
            job.strike("kill", "engine", index)
    job.finish_as(undisturbed())
    assert job.incidents == [("engine", "crash", "restart worker")] * 2


def test_a_cut_between_ranks_forms_the_group_again(job, undisturbed):
    job.hold(2).launch("trainer.world_size=2")
    before = (job.reach(2), job.pids())[1]
    job.strike("cut", "trainer", 1)
    job.reach(4)
    assert job.pids() == before
    job.finish_as(undisturbed("trainer.world_size=2"))
    assert job.incidents == [("trainer", "connection", "retry")]


@pytest.mark.extended
def test_without_determinism_a_broken_generation_goes_on_from_its_last_token(job):
    job.script(
        "on_fork",
        """
        if scheduler := sys.modules.get("workers.engines.embedded.scheduler"):
            import time
            real = scheduler.Scheduler._extend
            def extend(self, sequence, logits):
                fresh = len(sequence.tokens) - len(sequence.request.input_ids)
                if fresh == 6 and once("died"):
                    time.sleep(1)
                    os.kill(os.getpid(), 9)
                if fresh == 0:
                    print("asked for", sequence.request.max_new_tokens)
                real(self, sequence, logits)
            scheduler.Scheduler._extend = extend
        """,
    )
    job.launch("deterministic=false", "rollout.num_rollout=1").finish()
    assert "asked for 10\n" in job.layout.log("engine").read_text()
    assert job.rows[0]["rollout/response_len/max"] == 16
    assert job.rows[0]["train/train_rollout_logprob_abs_diff"] < 1e-5
    assert not job.view.exact


def test_2048_requests_under_a_hard_limit_of_256_descriptors(job):
    sizes = "rollout.batch_size=256", "rollout.n_samples_per_prompt=8", "rollout.max_concurrency=2048"
    job.launch(
        *sizes,
        "rollout.num_rollout=1",
        "rollout.max_response_len=2",
        "trainer.max_tokens_per_gpu=8192",
        "engine.count=2",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    job.finish()
    assert (job.incidents, len(job.calls)) == ([], 2048)
    assert "may open 256 files" in job.output
