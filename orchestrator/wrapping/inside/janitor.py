"""A short-lived Ray driver that looks at, and clears away, what one job has on a cluster.

python janitor.py ADDRESS TAG examine|sweep|retain [ACTOR_ID ...]    prints JSON

The actors that are named had stopped answering. Ray does not see one die while a process that it has forked lives.
"""

import contextlib
import json
import logging
import sys
import time
from typing import TYPE_CHECKING, Any

import ray
from ray._private import state, worker
from ray.core.generated import gcs_pb2 as tables
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

if TYPE_CHECKING:
    from orchestrator.wrapping.inside import tagged
elif __name__ == "__main__":
    import tagged

_NODE_SECONDS = 45
_RETAINER = "ServingCluster"
"""The detached actor in which later versions of slime keep their engines for the next driver."""
_ON_PURPOSE = ("ray.kill", "out of scope", "references to the actor", "its owner has died", "INTENDED_", "job finished")
_DEAD = 4


def rows(table: str, kind: Any, *filters: Any) -> list[Any]:
    ray.nodes()  # Connects the accessor.
    private: Any = state.state
    accessor = getattr(private, "_global_state_accessor", None) or private.global_state_accessor
    return [kind.FromString(row) for row in getattr(accessor, table)(*filters)]


def visit(tag: str, errand: str, spared: list[int], dead: list[int], alive: list[int]) -> dict[str, Any]:
    """Runs on each node."""
    node: Any = worker._global_node
    words = {pid: tagged.last_words(node.get_logs_dir_path(), pid) for pid in dead + tagged.gone(alive)}
    if errand != "examine":
        tagged.end(tag, spared)
    return {"processes": tagged.examine(tag) if errand == "examine" else [], "words": words}


def on_purpose(actor: Any) -> bool:
    return any(word in str(actor.death_cause) for word in _ON_PURPOSE)


def retained(alive: list[Any]) -> list[Any]:
    """The detached actors and all that they have made, if the job is one that retains its engines."""
    if not any(actor.is_detached and actor.class_name == _RETAINER for actor in alive):
        return []
    kept = [actor for actor in alive if actor.is_detached]
    for owner in kept:  # It grows.
        kept += [a for a in alive if not a.is_detached and a.owner_address.worker_id == owner.address.worker_id]
    return kept


def main(address: str, tag: str, errand: str, *silent: str) -> dict[str, Any]:
    ray.init(address, namespace="slime-run-janitor", log_to_driver=False, logging_level=logging.ERROR)
    ray.cloudpickle.register_pickle_by_value(tagged)
    kinds: Any = tables
    core = vars(worker.global_worker)["core_worker"]
    jobs = {job.job_id for job in rows("get_job_table", kinds.JobTableData) if tag in str(job.config)}
    actors = [actor for actor in rows("get_actor_table", kinds.ActorTableData, None, None) if actor.job_id in jobs]
    alive = [actor for actor in actors if actor.state != _DEAD]
    kept = retained(alive) if errand == "retain" else []
    deaths = [a for a in actors if a.state == _DEAD and not on_purpose(a)]
    deaths = sorted(deaths, key=lambda actor: actor.end_time)[-64:]
    deaths += [actor for actor in actors if actor.actor_id.hex() in silent and actor not in deaths]
    doubtful = [actor for actor in alive if actor.pid and errand == "examine"]
    if errand != "examine":
        for actor in (actor for actor in alive if actor.is_detached and actor not in kept):
            with contextlib.suppress(ValueError):
                if actor.name:
                    ray.kill(ray.get_actor(actor.name, actor.ray_namespace))
                else:
                    core.kill_actor(ray.ActorID(actor.actor_id), True)
        for group in [] if kept else rows("get_placement_group_table", kinds.PlacementGroupTableData):
            if group.creator_job_id in jobs and group.state != group.REMOVED:
                core.remove_placement_group(ray.PlacementGroupID(group.placement_group_id))
    names, visits, task = {}, {}, ray.remote(num_cpus=0, max_retries=0)(visit)
    for node in ray.nodes():
        names[key := bytes.fromhex(node["NodeID"])] = node["NodeManagerHostname"]
        pids = ([actor.pid for actor in some if actor.address.node_id == key] for some in (kept, deaths, doubtful))
        if node["Alive"]:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            visits[key] = task.options(scheduling_strategy=there).remote(tag, errand, *pids)
    answers, deadline = {}, time.monotonic() + _NODE_SECONDS
    for key, visiting in visits.items():
        with contextlib.suppress(ray.exceptions.RayError):
            answers[key] = ray.get(visiting, timeout=max(0.1, deadline - time.monotonic()))
    words = {(key, pid): text for key, answer in answers.items() for pid, text in answer["words"].items()}
    deaths += [actor for actor in doubtful if (actor.address.node_id, actor.pid) in words]
    return {
        "retained": bool(kept),
        "forgotten": not jobs,
        "unreached": [names[key] for key in visits if key not in answers],
        "processes": [each | {"node": names[key]} for key, answer in answers.items() for each in answer["processes"]],
        "deaths": [
            {
                "title": actor.class_name,
                "pid": actor.pid,
                "node": names.get(actor.address.node_id, ""),
                "at": actor.end_time / 1000 or time.time(),
                "said": "" if on_purpose(actor) else str(actor.death_cause).replace("\\n", "\n"),
                "stderr": words.get((actor.address.node_id, actor.pid), ""),
            }
            for actor in deaths
        ],
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), flush=True)
