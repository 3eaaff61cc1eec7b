"""The supervisor's CPU time with 1,000 workers on 125 machines. One real Ray actor answers for all of them."""

import asyncio
import itertools
import os
import secrets
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import ray

from health.config import HealthConfig
from health.probes import TICK, Sighting
from health.processes import Process, Vitals, collect_less_often
from orchestrator import actors
from orchestrator.fleet import Fleet, Role
from orchestrator.journal import Journal
from orchestrator.placement import Demand
from orchestrator.preflight import scratch_layout
from orchestrator.ray_environment import private_environment
from orchestrator.ray_head import start_node
from orchestrator.supervisor import Supervisor
from orchestrator.trends import Trends
from workers.context import Context
from workers.shell import Pulse

COUNTS, MACHINES, SECONDS = {"trainer_actor": 500, "engine_actor": 484, "rollout": 16}, 125, 20


@ray.remote(num_cpus=0, max_concurrency=10_000)
class Everyone:
    serials = itertools.count(1)

    def _crew(self, name):
        _, role, index, seat, _ = name.split("/")
        node = seat or str(int(index) % MACHINES)
        return [Process(own, int(index), 1, node, node, 0) for own in (role, f"{role}'s child")]

    async def settle(self, name, *_):
        return actors.Birth(own := self._crew(name)[0], own.node, "", "", 0, ())

    async def host(self, *_):
        return None

    async def invoke(self, name, method, epoch, watched, journalled, pause):
        await asyncio.sleep(pause * TICK)
        crew, serial = self._crew(name), next(self.serials)
        vitals = {process: Vitals(1, 1, 1) for process in crew}
        return Pulse(serial, crew, [], serial, "working", crew[1], Sighting(), vitals, {})


async def supervise(folder):
    everyone = Everyone.options(enable_task_events=False).remote()

    def create(name, *_, **__):
        def method(own):
            return SimpleNamespace(remote=lambda *args: getattr(everyone, own).remote(name, *args))

        return SimpleNamespace(**{own: method(own) for own in ("settle", "host", "invoke")})

    layout = scratch_layout(folder)
    context = Context(str(layout.root), "0", "", None, None, 0, True, "cpu", HealthConfig(), {})
    roles, demands = {role: Role("", ()) for role in [*COUNTS, "agent"]}, {r: Demand(n, {}) for r, n in COUNTS.items()}
    supervisor = mock.Mock(_context=context, _journal=Journal.take_over(layout.journal), _trends=Trends(2**40))
    supervisor._config = SimpleNamespace(
        tasks=[], reward=SimpleNamespace(timeout=60), rollout=SimpleNamespace(tool_timeout=0)
    )
    launcher = SimpleNamespace(is_closing=bool, write=len)
    async with asyncio.TaskGroup() as tasks:
        supervisor._fleet = fleet = Fleet(context, supervisor._journal, roles, demands, tasks)
        with mock.patch.object(actors, "create", create):
            began = time.monotonic()
            await fleet.hire("0")
            tasks.create_task(fleet.keep_watch())
            tasks.create_task(Supervisor._beat(supervisor, launcher))
            while not all(worker.hosted.is_set() for worker in fleet.workers.values()):
                await asyncio.sleep(0.2)
        print(f"{len(fleet.workers)} actors were hired in {time.monotonic() - began:.1f} s")
        await asyncio.sleep(fleet.pause * TICK + 1)
        cpu = time.process_time()
        await asyncio.sleep(SECONDS)
        print(f"supervisor: {(time.process_time() - cpu) / SECONDS:.1%} of a core; {len(fleet.troubles)} false alarms")
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()


def main():
    collect_less_often()
    with tempfile.TemporaryDirectory() as folder:
        node = start_node(folder)
        try:
            ray.init(node.gcs_address, logging_level="ERROR")
            asyncio.run(supervise(folder))
            ray.shutdown()
        finally:
            node.kill_all_processes(check_alive=False)


if __name__ == "__main__":
    if "RAY_AUTH_TOKEN" not in os.environ:  # Ray reads its environment as it is imported.
        os.execve(sys.executable, sys.orig_argv, private_environment(secrets.token_hex(32)))
    main()
