"""The embedded Ray: one node, with no part that would call out or write into the user's home."""

import os
import re
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams

from health.limits import cores
from health.processes import Process, identify

_OBJECT_STORE_BYTES = 100 * 2**20  # Samples and weights do not go through it.
_PRUNE_SECONDS, _LONGEST_LOG = 5, 4096
_FIRST_ACTORS = 5
"""Every run has as many. Their processes start while the model is being inspected."""
_SYSTEM = {
    "enable_metrics_collection": False,
    "prestart_worker_first_driver": False,  # The driver would wait for them.
    "enable_worker_prestart": True,
    "num_workers_soft_limit": _FIRST_ACTORS,
    "enable_pipe_based_agent_to_parent_health_check": True,
    "maximum_gcs_destroyed_actor_cached_count": 100,
}
_IDLE = '/bin/sh -c "read never"'  # A raylet insists on a command. This one ends with the pipe that it is given.
_NO_AGENTS = (
    f"--dashboard_agent_command={_IDLE}",
    f"--runtime_env_agent_command={_IDLE}",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
)


class QuietNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """In Ray 2.61 that process asks cloud metadata addresses, even with usage statistics off."""
        self._webui_url = ""


class BareNode(QuietNode):
    """Without Ray's two agents, which a run does not use.

    A raylet aborts if they take 15 s to start, as on a busy machine or a slow file system, or if either dies.
    """

    def start_raylet(self, *args: Any, **options: Any) -> None:
        def start(command: list[str], *args: Any, **options: Any) -> Any:
            return real([*command, *_NO_AGENTS, *early], *args, **options)  # Of two flags alike, the later counts.

        at_once = max(_FIRST_ACTORS, cores())
        early = f"--num_prestart_python_workers={_FIRST_ACTORS}", f"--maximum_startup_concurrency={at_once}"
        real = services.start_ray_process
        with mock.patch.object(services, "start_ray_process", start):
            super().start_raylet(*args, **options)


def start_node(folder: str, kind: type[Node] = BareNode, *, head: bool = True, **options: Any) -> Node:
    defaults: dict[str, Any] = {
        "num_cpus": cores(),
        "no_monitor": True,
        "include_log_monitor": False,
        "include_dashboard": False,
        "temp_dir": folder,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_system_config": _SYSTEM if head else {},
    }
    return kind(RayParams(**defaults | options), head=head, shutdown_at_exit=False, spawn_reaper=False)


def _prune(logs: Path) -> None:
    """Ray keeps five files for every worker process that there has ever been, and notes each in two logs."""
    while True:
        time.sleep(_PRUNE_SECONDS)
        for path in logs.rglob("*"):
            found = re.search(r"(?:worker-.*|WORKER|TASK)[-_](\d+)\.(?:log|out|err)$", path.name)
            if found and not psutil.pid_exists(int(found[1])):
                path.unlink(missing_ok=True)
            elif path.name in ("raylet.err", "event_RAYLET.log") and path.stat().st_size > _LONGEST_LOG:
                os.truncate(path, 0)


class Head:
    def __init__(self, scratch: str) -> None:
        os.chdir(scratch)
        self._node = start_node(scratch)
        threading.Thread(target=_prune, args=[Path(self._node.get_logs_dir_path())], daemon=True).start()

    def describe(self) -> tuple[str, list[Process]]:
        roles = {"gcs_server": "ray_head", "raylet": "raylet"}
        started = self._node.all_processes
        return self._node.gcs_address, [identify(role, 0, started[name][0].process.pid) for name, role in roles.items()]
