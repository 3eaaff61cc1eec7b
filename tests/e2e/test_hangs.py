"""Silent hangs."""

import pytest

from tests.support.runs import QUICK

STUCK = """
import threading
from {module} import {owner} as Owner
def deadlocked(*args, **options):
    threading.Event().wait()
Owner.{method} = deadlocked
"""


def stacks(job, incident):
    return (job.layout.root / incident.stacks).read_text()


@pytest.mark.parametrize(
    "roles",
    [
        ["rollout", "engine", "trainer", "supervisor", "reward", "spare"],
        pytest.param(
            ["engine_actor", "trainer_actor", "tokenizer", "agent", "driver", "ray_head"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_frozen_process_is_replaced(job, undisturbed, roles):
    job.hold(1).launch("health.frozen_timeout=3")
    for rollout_id, role in enumerate(roles, 1):
        job.reach(rollout_id)
        incident = job.recovery(hit := job.strike("freeze", role))
        assert (incident.fault.kind, incident.fault.cause[:6]) == ("hang", "frozen")
        assert not hit.process.is_alive()
        assert f"pid {hit.process.pid} " in stacks(job, incident)
    job.finish_as(undisturbed())
    assert [role for role, _, _ in job.incidents] == roles


@pytest.mark.slow
def test_a_frozen_rank_is_blamed_and_not_the_one_that_waits(job, undisturbed):
    job.hold(2).launch("trainer.world_size=2")
    job.reach(2)
    survivor, hit = job.process("trainer", 0), job.strike("freeze", "trainer", 1)
    job.hold(3)
    incident = job.recovery(hit)
    assert "reduce (" in stacks(job, incident)
    assert job.process("trainer", 0) == survivor
    job.finish_as(undisturbed("trainer.world_size=2"))
    assert [(i.fault.role, i.fault.index) for i in job.state.incidents] == [("trainer", 1)]


@pytest.mark.parametrize(
    ("role", "module", "owner", "method"),
    [
        ("trainer", "workers.trainers.torch_rank", "TorchRank", "backward"),
        ("engine", "workers.engines.embedded.decoders", "TiledDecoder", "decode"),
        pytest.param("engine", "workers.engines.embedded.scheduler", "Scheduler", "_load", marks=pytest.mark.extended),
        pytest.param("engine", "aiohttp.web", "Request", "read", marks=pytest.mark.extended),
        pytest.param("trainer_actor", "workers.trainers.snapshot", "Slot", "save", marks=pytest.mark.extended),
        pytest.param("rollout", "workers.data.corpus", "Prompts", "__getitem__", marks=pytest.mark.extended),
        pytest.param("supervisor", "orchestrator.trends", "Trends", "leakers", marks=pytest.mark.extended),
    ],
)
@pytest.mark.slow
def test_a_live_but_stuck_process_is_found_by_its_lack_of_progress(job, undisturbed, role, module, owner, method):
    job.hold(1).launch(*QUICK)
    job.reach(1)
    job.inject(job.process(role), STUCK.format(module=module, owner=owner, method=method))
    if role in ("trainer_actor", "rollout", "supervisor"):  # Something in it still wakes, so it does not look frozen.
        job.inject(
            job.process(role),
            "import threading, time\nthreading.Thread(target=lambda: [time.sleep(.1) for _ in iter(int, 1)]).start()",
        )
    job.finish_as(undisturbed())
    (incident,) = [incident for incident in job.state.incidents if incident.charged]
    assert (incident.fault.role, incident.fault.kind, incident.fault.cause[:5]) == (role, "hang", "stuck")
    assert "deadlocked" in stacks(job, incident)


@pytest.mark.slow
def test_a_rank_that_skips_a_collective(job, undisturbed):
    job.hold(2).launch("trainer.world_size=2", *QUICK)
    job.reach(2)
    job.inject(
        job.process("trainer", 1), "from workers.trainers.group import ProcessGroup as G; G.add_up = lambda *_: 0"
    )
    job.finish_as(undisturbed("trainer.world_size=2"))
    (incident,) = job.state.incidents
    assert (incident.fault.kind, incident.fault.index, incident.action) == ("hang", 1, "restart group")
