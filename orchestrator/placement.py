"""What each worker asks of the cluster, and whether the cluster could ever give it."""

import collections
import math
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


def demands(config: Config, gpus: int) -> dict[str, Demand]:
    """By the actors' roles. With too few GPUs for one each, engines share the trainers'."""
    ranks, engines = config.trainer.world_size, config.engine.count
    rank_share = engine_share = 0.0
    if config.device == "cuda":
        rank_share = engine_share = 1.0
        if ranks <= gpus < ranks + engines:
            rank_share = 0.51  # Over half, since two ranks cannot share one.
            engine_share = math.floor(49 / math.ceil(engines / gpus)) / 100

    def demand(count: int, share: float, asked: Resources) -> Demand:
        return Demand(count, _CRUMB | ({"GPU": share} if share else {}) | asked)

    return {
        "trainer_actor": demand(ranks, rank_share, config.trainer.resources),
        "engine_actor": demand(engines, engine_share, config.engine.resources),
        "rollout": demand(config.rollout.workers, 0, config.rollout.resources),
    }


def count_gpus(nodes: list[Node]) -> int:
    return int(sum(node.resources.get("GPU", 0) for node in nodes))


def shortage(wanted: dict[str, Demand], nodes: list[Node]) -> str | None:
    totals = collections.defaultdict[str, float](float)
    for role, (count, resources) in wanted.items():
        for name, amount in resources.items():
            totals[name] += count * amount
            if totals[name] > (has := sum(node.resources.get(name, 0) for node in nodes)) + 1e-6:
                return f"the run needs {totals[name]:g} of the resource {name}, and the cluster has {has:g}"
        if not any(all(node.resources.get(name, 0) >= amount for name, amount in resources.items()) for node in nodes):
            return f"no one node has all that a {role.removesuffix('_actor')} needs: {resources}"
    return None


def check(wanted: dict[str, Demand], nodes: list[Node]) -> None:
    if lack := shortage(wanted, nodes):
        names = ", ".join(sorted({node.name for node in nodes}))
        raise Refusal(f"On {names}: {lack}. Add nodes, or lower the worker counts or `resources` in the config.")
