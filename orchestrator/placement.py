"""What each worker asks of the cluster, and whether the cluster could ever give it."""

import collections
from typing import NamedTuple

from msgspec import Struct

from health.faults import Refusal
from orchestrator.config import Config

Resources = dict[str, float]

# Workers share cores by turns, so they reserve none. Asking for a crumb keeps them off nodes that offer no CPU.
_CRUMB = {"CPU": 0.001}


class Node(Struct, frozen=True):
    id: str
    name: str
    resources: Resources


class Demand(NamedTuple):
    workers: int
    resources: Resources
    seats: int = 0
    """For colocated ranks: how many sit on each engine's GPUs."""


def may_colocate(config: Config) -> bool:
    by_turns = config.engine.weight_sync == "file" and not config.rollout.ahead
    return by_turns and config.trainer.world_size <= config.engine.gpus


def colocates(config: Config, gpus: int) -> bool:
    """Unless the config says, only if there are too few GPUs for one each."""
    short = config.device == "cuda" and gpus < config.trainer.world_size + config.engine.gpus
    return short and may_colocate(config) if config.colocate is None else config.colocate


def demands(config: Config, gpus: int) -> dict[str, Demand]:
    """By the actors' roles."""
    engine, shared = config.engine, colocates(config, gpus)

    def wants(count: int, asked: Resources) -> Resources:
        return _CRUMB | ({"GPU": count} if count and config.device == "cuda" else {}) | asked

    seats = engine.tensor_parallel_size if shared else 0
    return {  # Those that need several GPUs on one node come first, before the nodes are in fragments.
        "engine_actor": Demand(engine.count, wants(engine.gpus // engine.count, engine.resources)),
        "trainer_actor": Demand(config.trainer.world_size, wants(not shared, config.trainer.resources), seats),
        "rollout": Demand(config.rollout.workers, wants(0, config.rollout.resources)),
    }


def count_gpus(nodes: list[Node]) -> int:
    return int(sum(node.resources.get("GPU", 0) for node in nodes))


def shortage(wanted: dict[str, Demand], nodes: list[Node]) -> str | None:
    totals = collections.defaultdict[str, float](float)
    for role, (count, resources, _) in wanted.items():
        for name, amount in resources.items():
            totals[name] += count * amount
            if totals[name] > (has := sum(node.resources.get(name, 0) for node in nodes)) + 1e-6:
                return f"the run needs {totals[name]:g} of the resource {name}, and the cluster has {has:g}"
        if not any(all(node.resources.get(name, 0) >= amount for name, amount in resources.items()) for node in nodes):
            return f"no one node has all that a {role.removesuffix('_actor')} needs: {resources}"
        if (each := resources.get("GPU", 0)) > 1 and count > sum(
            node.resources.get("GPU", 0) // each for node in nodes
        ):
            return f"the nodes' GPUs do not make {count} sets of {each:g}"
    return None


def check(wanted: dict[str, Demand], nodes: list[Node]) -> None:
    if lack := shortage(wanted, nodes):
        names = ", ".join(sorted({node.name for node in nodes}))
        raise Refusal(f"On {names}: {lack}. Add nodes, or lower the worker counts or `resources` in the config.")
