"""A launch's actors by name, and the look-ups that must stay quick with thousands of them."""

import collections

from health.processes import Process
from orchestrator.worker import Worker


class Roster:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self._by_role: dict[str, dict[str, Worker]] = collections.defaultdict(dict)
        self._by_machine: dict[str, dict[str, Worker]] = collections.defaultdict(dict)
        self._agents: dict[str, Worker] = {}

    def enter(self, worker: Worker) -> None:
        """Once more when its machine is known."""
        self.workers[worker.name] = self._by_role[worker.role][worker.name] = worker
        if worker.processes:
            self._by_machine[worker.identity.machine][worker.name] = worker
        if worker.role == "agent":
            self._agents[worker.pinned_to] = worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.name], self._by_role[worker.role][worker.name]
        self._by_machine[worker.identity.machine].pop(worker.name, None)
        if self._agents.get(worker.pinned_to) is worker:
            del self._agents[worker.pinned_to]

    def of(self, role: str) -> list[Worker]:
        return sorted(self._by_role[role].values(), key=lambda worker: worker.index)

    def on(self, machine: str) -> list[Worker]:
        return list(self._by_machine[machine].values())

    def agent_on(self, node_id: str | None) -> Worker | None:
        return self._agents.get(node_id or "")

    def owner(self, process: Process) -> Worker | None:
        among = self._by_machine[process.machine] if process.machine else self.workers
        return next((w for w in among.values() if process == w.identity or process in w.processes), None)
