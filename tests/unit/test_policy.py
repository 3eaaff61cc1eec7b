import itertools
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from health.faults import Fault, Incident, Kind
from orchestrator.injector import ROLES
from orchestrator.policy import decide, too_many_set_aside

faults = st.builds(
    Fault,
    kind=st.sampled_from(get_args(Kind)),
    cause=st.just(""),
    role=st.sampled_from(ROLES),
    index=st.integers(0, 1),
    node=st.sampled_from(["a", "b"]),
)
needs = st.sampled_from([None, None, "roll back", "restart group"])


def meet(history, fault, rollout_id, **options):
    action = decide(fault, rollout_id, history, **options).action
    history.append(Incident(fault, action, "launch", rollout_id, 0.0, charged=True))
    return action


@given(st.lists(st.tuples(faults, needs, st.integers(0, 5)), min_size=1, max_size=6), st.booleans())
def test_every_history_without_progress_ends_in_a_stop(cycle, elsewhere):
    """The rollout may go back and forth, as it does when a rewind leads to the same fault again."""
    history = []
    for fault, need, rollout_id in itertools.islice(itertools.cycle(cycle), 10 * len(cycle)):
        if meet(history, fault, rollout_id, needs=need, elsewhere=elsewhere) == "stop":
            return
    pytest.fail("it would retry for ever")


@given(st.lists(faults, max_size=200))
def test_budgets_refill_with_progress(sequence):
    history = []
    assert "stop" not in [meet(history, fault, rollout_id) for rollout_id, fault in enumerate(sequence)]


@given(st.lists(faults, max_size=40))
def test_the_numbers_change_only_after_an_unchanged_retry(sequence):
    history = []
    for fault in sequence:
        if meet(history, fault, 0) in ("shrink memory", "skip batch"):
            same = [
                i.action
                for i in history[:-1]
                if (i.fault.role, i.fault.index, i.fault.kind) == (fault.role, fault.index, fault.kind)
            ]
            assert same[0] in ("retry", "restart worker")


@given(faults)
def test_what_a_restart_cannot_cure_stops_at_once(fault):
    assert decide(Fault(fault.kind, "", retryable=False, role=fault.role), 0, []).action == "stop"


def test_incidents_that_needed_no_decision_spend_no_budget():
    fault = Fault("crash", "", role="reward")
    assert decide(fault, 0, [Incident(fault, "restart worker", "", 0, 0.0)] * 99).action == "restart worker"


@pytest.mark.parametrize(
    ("nodes", "elsewhere", "last"),
    [("aaaaaa", True, "avoid node"), ("aabaaa", True, "restart worker"), ("aaaaaa", False, "restart worker")],
)
def test_a_node_that_keeps_failing_alone_is_avoided(nodes, elsewhere, last):
    history = []
    actions = [
        meet(history, Fault("crash", "", role="engine", node=n), i, elsewhere=elsewhere) for i, n in enumerate(nodes)
    ]
    assert actions == ["restart worker"] * 5 + [last]


@pytest.mark.parametrize(
    ("counts", "size", "share", "stops"),
    [
        ([1], 4, 0.25, False),
        ([1], 1, 0.25, False),
        ([0, 4], 4, 0.25, True),
        ([2, 2, 2], 4, 0.25, True),
        ([1] * 20, 4, 0.25, False),
        ([4] * 20, 4, 1, False),
        ([1], 4, 0, True),
    ],
)
def test_the_budget_for_groups_set_aside(counts, size, share, stops):
    assert too_many_set_aside(counts, size, share) == stops
