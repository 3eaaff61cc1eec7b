import pytest

from orchestrator import config as configs
from orchestrator.placement import Node, demands, shortage
from workers.context import Context
from workers.models.source import ModelFacts
from workers.trainers.host import slots_that_fit


@pytest.mark.parametrize(
    ("gpus", "ranks", "engines", "shares", "fits"),
    [(8, 4, 4, (1, 1), True), (1, 1, 1, (0.51, 0.49), True), (2, 2, 3, (0.51, 0.24), True), (1, 2, 1, (1, 1), False)],
)
def test_gpus_are_shared_only_when_there_are_too_few(gpus, ranks, engines, shares, fits):
    settings = {"model": "m", "data.path": "d", "reward.type": "math", "device": "cuda"}
    wanted = demands(configs.build(settings | {"trainer.world_size": ranks, "engine.count": engines}), gpus)
    assert (wanted["trainer_actor"].resources["GPU"], wanted["engine_actor"].resources["GPU"]) == shares
    assert (shortage(wanted, [Node("", "", {"CPU": 1, "GPU": gpus})]) is None) == fits


@pytest.mark.parametrize(("gib", "neighbours", "slots"), [(10, 1, 2), (9, 1, 1), (10, 2, 1)])
def test_snapshots_fit_themselves_to_the_memory(gib, neighbours, slots):
    context = Context("", "", "", None, ModelFacts(0, (), 2**30), 0, True, "cpu", None, {})
    assert slots_that_fit(context, gib * 2**30, neighbours) == slots
