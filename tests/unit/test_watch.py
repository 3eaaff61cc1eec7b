"""Who is blamed when workers fall silent or stand still."""

from types import SimpleNamespace

import pytest

from health.config import HealthConfig
from health.probes import Sighting, ticks
from health.processes import Process
from orchestrator.watch import Watch
from workers.shell import Pulse


def worker(role, index, machine, activity="idle", *, answers=True, share=1.0):
    process = Process(role, index, 100 + index, machine, machine, 0)
    pulse = Pulse(1, [process], [], 0, activity, process, Sighting(), {}, {}, share)
    return SimpleNamespace(
        role=role, index=index, identity=process, processes=[process], pulse=pulse, silent=0, cut=None, answers=answers
    )


def first_blame(workers):
    """After how many ticks, and on whom."""
    watch = Watch(HealthConfig())
    for tick in range(1, 2000):
        for one in workers:
            one.silent *= not one.answers
        if troubles := list(watch.tick(workers)):
            return tick, [(trouble.notice.process.index, trouble.notice.needs) for trouble in troubles]
    return None


def test_one_silent_node_among_others_is_lost_soon():
    assert first_blame([worker("rollout", 0, "a"), worker("rollout", 1, "b", answers=False)]) == (
        ticks(12),
        [(1, None)],
    )


def test_when_all_nodes_fall_silent_at_once_it_is_distrusted():
    assert first_blame([worker("rollout", n, str(n), answers=False) for n in range(3)])[0] == ticks(60)


def test_a_silent_worker_whose_neighbour_answers_may_be_computing():
    assert first_blame([worker("agent", 0, "a"), worker("rollout", 1, "a", answers=False)]) == (ticks(60), [(1, None)])


def test_a_worker_on_a_crowded_machine_has_longer_in_proportion():
    assert first_blame([worker("rollout", 0, "a", "working", share=0.25)]) == (ticks(240) + 1, [(0, None)])


def test_the_incident_has_the_whole_wait_and_not_the_part_that_counted():
    watch, crowded = Watch(HealthConfig()), worker("rollout", 0, "a", "working", share=0.25)
    troubles = []
    while not troubles:
        crowded.silent = 0
        troubles = list(watch.tick([crowded]))
    assert troubles[0].notice.fault.cause == "stuck: it has made no progress for 240 s"


@pytest.mark.parametrize(
    ("activities", "expected"),
    [
        (["idle", "idle"], None),
        (["waiting", "working"], (ticks(60) + 1, [(1, None)])),
        (["waiting", "starting"], (ticks(600) + 1, [(1, None)])),
        (["waiting", "idle"], (ticks(60) + 1, [(1, "restart group")])),
        (["waiting", "waiting"], (ticks(60) + 1, [(0, "restart group")])),
    ],
)
def test_ranks_that_wait_are_not_blamed_for_one_that_is_stuck(activities, expected):
    assert first_blame([worker("trainer_actor", n, "a", activity) for n, activity in enumerate(activities)]) == expected
