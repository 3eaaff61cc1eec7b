"""Ray actors: making one, and reading the ways in which one fails."""

from pathlib import Path
from typing import Any

import ray
import tenacity
from msgspec import Struct, structs
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from health import processes
from health.diagnosis import log_tail, of_exception, of_exit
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


def despite_cuts(stop: Any = tenacity.stop_never, **options: Any) -> dict[str, Any]:
    """Arguments for tenacity. `ActorUnavailableError` means "may have run, may be alive", so ask again."""
    retry = tenacity.retry_if_exception_type(ActorUnavailableError)
    return {"retry": retry, "wait": tenacity.wait_exponential(0.02, max=0.5), "stop": stop, "reraise": True, **options}


def of_death(errors: list[RayError], birth: Birth | None) -> Fault:
    """Why an actor died. Ray keeps the exit status to itself, so the log and Ray's own words have to do."""
    said = "\n".join(f"{type(error).__name__}: {error}" for error in errors)
    stderr = log_tail(Path(birth.log), birth.log_offset) if birth else ""
    if "OutOfMemoryError" in said or "low on memory" in said:
        return structs.replace(of_exception(MemoryError(said)), cause="killed by Ray's memory monitor")
    if birth is None and ("creation task" in said or "Traceback" in said):
        return of_exit(1, said, starting=True)
    fault = of_exit(-15 if "SIGTERM" in said + stderr[-300:] else None, stderr)
    cause = "its node was lost" if "node has died" in said or "node was terminated" in said else fault.cause
    return structs.replace(fault, cause=cause, evidence=f"{fault.evidence}\n{of_exit(0, said).evidence}".strip())
