"""Ray actors: making one, and reading the ways in which one fails."""

from pathlib import Path
from typing import Any

import ray
import tenacity
from msgspec import Struct
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from health import processes
from health.diagnosis import log_tail, of_actor_death
from health.faults import Fault
from health.processes import Process
from orchestrator.placement import Node
from slime_run import Actor

_NODE_ID = "ray.io/node-id"
_Actor: Any = ray.remote(Actor)


class Birth(Struct, frozen=True):
    process: Process
    node_id: str
    address: str
    log: str
    log_offset: int
    gpus: tuple[str, ...]


def settle(role: str, index: int, log: str) -> Birth:
    """Runs in the new actor."""
    offset = processes.settle_in(Path(log))
    node_id, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
    return Birth(processes.identify(role, index), node_id, address, log, offset, tuple(map(str, ray.get_gpu_ids())))


def create(
    name: str,
    resources: dict[str, float],
    *,
    on: str | None = None,
    near: str | None = None,
    avoiding: list[str] | None = None,
) -> Any:
    """Detached and named, so that it outlives its maker and a successor can find it. Ray never restarts it."""
    custom = dict(resources)
    selector = on or (not near and avoiding and f"!in({','.join(avoiding)})")
    options: dict[str, Any] = {
        "name": name,
        "lifetime": "detached",
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
        "max_restarts": 0,
        "max_task_retries": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(near, soft=True) if near else "SPREAD",
        "label_selector": {_NODE_ID: selector} if selector else None,
        "enable_task_events": False,
    }
    return _Actor.options(**options).remote()


def named() -> dict[str, Any]:
    """The run's actors, by name."""
    found = {}
    for name in ray.util.list_named_actors():
        try:
            found[name] = ray.get_actor(name)
        except ValueError:  # It has died since the listing.
            continue
    return found


def nodes() -> list[Node]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [Node(node["NodeID"], node["NodeManagerHostname"], node["Resources"]) for node in alive]


def despite_cuts(stop: Any = tenacity.stop_never) -> dict[str, Any]:
    """Arguments for tenacity. `ActorUnavailableError` means "may have run, may be alive", so ask again."""
    retry = tenacity.retry_if_exception_type(ActorUnavailableError)
    return {"retry": retry, "wait": tenacity.wait_exponential(0.02, max=0.5), "stop": stop, "reraise": True}


def of_death(errors: list[RayError], birth: Birth | None) -> Fault:
    said = "\n".join(f"{type(error).__name__}: {error}" for error in errors)
    return of_actor_death(said, log_tail(Path(birth.log), birth.log_offset) if birth else "", born=birth is not None)
