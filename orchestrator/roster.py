"""A launch's actors by name, and the look-ups that must stay quick with thousands of them."""

import collections
import functools

from health.processes import Process
from orchestrator.worker import Worker


class Roster:
    """A snapshot. Make a new one when an actor comes or goes."""

    def __init__(self, workers: dict[str, Worker]) -> None:
        self._workers = workers

    @functools.cached_property
    def by_role(self) -> dict[str, list[Worker]]:
        roles = collections.defaultdict(list)
        for worker in sorted(self._workers.values(), key=lambda worker: worker.index):
            roles[worker.role].append(worker)
        return roles

    @functools.cached_property
    def agents(self) -> dict[str | None, Worker]:
        """By their nodes' ids."""
        return {agent.pinned_to: agent for agent in self.by_role["agent"]}

    @functools.cached_property
    def by_machine(self) -> dict[str, list[Worker]]:
        machines = collections.defaultdict(list)
        for worker in self._workers.values():
            if worker.processes:
                machines[worker.processes[0].machine].append(worker)
        return machines

    def owner(self, process: Process) -> Worker | None:
        among = self.by_machine[process.machine] if process.machine else self._workers.values()
        return next((w for w in among if process == w.identity or process in w.processes), None)
