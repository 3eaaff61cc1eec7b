"""The launcher's hands in Ray. It is a process apart, since a driver that loses Ray's head exits without a word."""

import logging
import os
import sys
from typing import Any

import ray
import tenacity
from ray.exceptions import GetTimeoutError, RayError

from health.faults import Fault
from health.processes import Process
from orchestrator import actors
from orchestrator.link import Brief
from orchestrator.placement import Node
from workers.checkup import Finding, Survey
from workers.context import Context

_SURVEY_SECONDS = 120


class Driver:
    def __init__(self) -> None:
        os.chdir("/")  # Ray puts the driver's working folder first on every worker's path.
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (Ray prints each death here; incidents say more.)
        self._supervisor: Any = None

    def connect(self, address: str, namespace: str) -> tuple[str, list[Node]]:
        """Returns the head's address, which "auto" does not say, and the nodes."""
        ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.WARNING)
        return ray.get_runtime_context().gcs_address, actors.nodes()

    def survey(self, launch: str, survey: Survey) -> list[Finding]:
        """Checks every node that a worker could land on."""
        nodes = [node for node in actors.nodes() if node.resources.get("CPU")]
        hands = [actors.create(f"{launch}/survey/{node.id}", {}, on=node.id) for node in nodes]
        answers = [hand.perform.remote("workers.checkup:check_node", survey) for hand in hands]
        ray.wait(answers, num_returns=len(answers), timeout=_SURVEY_SECONDS)
        findings = []
        for node, hand, answer in zip(nodes, hands, answers, strict=True):
            try:
                findings += ray.get(answer, timeout=0.1)
            except RayError as error:
                if not (fault := actors.of_death([error], None)).retryable:
                    findings.append(Finding("imports", "failed", f"{fault.cause}. {fault.advice}", node.name))
                else:
                    findings.append(Finding("node", "warning", f"it could not be checked: {fault.cause}", node.name))
            ray.kill(hand)
        return findings

    def sweep(self, spared: str | None) -> None:
        """Ends the run's actors, but for the workers of the launch that is `spared`."""
        for name, handle in actors.named().items():
            if name.split("/")[0] != spared or name.split("/")[1] in ("supervisor", "survey"):
                ray.kill(handle)

    def create_supervisor(self, name: str, log: str) -> tuple[Process, int] | Fault:
        """Returns its process, and where in the log its output begins."""
        self._birth: actors.Birth | None = None
        self._supervisor = actors.create(name, {}, on=ray.get_runtime_context().get_node_id())
        answer = self._ask("settle", "supervisor", 0, log)
        if isinstance(answer, Fault):
            return answer
        self._birth = answer
        return answer.process, answer.log_offset

    def brief_supervisor(self, context: Context, brief: Brief) -> Fault | None:
        return self._ask("host", "orchestrator.supervisor:Supervisor", context, brief)

    def autopsy(self) -> Fault | None:
        """Why the supervisor died, if Ray says so promptly."""
        try:
            if self._supervisor:
                ray.get(self._supervisor.settle.remote("supervisor", 0, ""), timeout=2)
        except GetTimeoutError:
            pass
        except RayError as error:
            return actors.of_death([error], self._birth)
        return None

    def _ask(self, method: str, *args: Any) -> Any:
        retrying = tenacity.Retrying(**actors.despite_cuts(tenacity.stop_after_delay(10)))
        try:
            return retrying(lambda: ray.get(getattr(self._supervisor, method).remote(*args)))
        except RayError as error:
            return actors.of_death([error], self._birth)
