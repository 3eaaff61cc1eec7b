import pytest

from orchestrator import config as configs
from orchestrator.placement import Node, demands, shortage
from workers.context import Context
from workers.models.source import ModelFacts
from workers.trainers.config import TrainerConfig
from workers.trainers.host import slots_that_fit


@pytest.mark.parametrize(
    ("nodes", "ranks", "engines", "width", "colocate", "asked", "seats", "fits"),
    [
        ([8], 4, 2, 2, None, (1, 2), 0, True),
        ([8], 4, 2, 2, True, (0, 2), 2, True),
        ([8], 8, 4, 2, None, (0, 2), 2, True),
        ([1], 1, 1, 1, None, (0, 1), 1, True),
        ([1], 1, 1, 1, False, (1, 1), 0, False),
        ([2], 2, 1, 1, None, (1, 1), 0, False),
        ([6, 6], 1, 3, 4, None, (0, 4), 4, False),
    ],
)
def test_gpus_are_shared_when_asked_or_when_there_are_too_few(
    nodes, ranks, engines, width, colocate, asked, seats, fits
):
    settings = {"model": "m", "data.path": "d", "reward.type": "math", "device": "cuda", "colocate": colocate}
    settings |= {"engine.backend": "sglang", "engine.count": engines, "engine.tensor_parallel_size": width}
    wanted = demands(configs.build(settings | {"trainer.world_size": ranks}), sum(nodes))
    assert tuple(wanted[role].resources.get("GPU", 0) for role in ("trainer_actor", "engine_actor")) == asked
    assert wanted["trainer_actor"].seats == seats
    assert (shortage(wanted, [Node("", "", {"CPU": 1, "GPU": gpus}) for gpus in nodes]) is None) == fits


@pytest.mark.parametrize(
    ("gib", "ranks", "fsdp", "slots"), [(10, 1, False, 2), (9, 1, False, 1), (15, 2, False, 1), (15, 2, True, 2)]
)
def test_snapshots_fit_themselves_to_the_memory(gib, ranks, fsdp, slots):
    context = Context("", "", "", None, ModelFacts(0, (), 2**30), 0, True, "cpu", None, {})
    assert slots_that_fit(context, TrainerConfig(world_size=ranks, fsdp=fsdp), gib * 2**30, ranks) == slots
