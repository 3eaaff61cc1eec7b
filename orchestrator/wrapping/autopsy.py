"""Why an attempt ended: from its log, its exit status, and what Ray knows of its actors."""

import re

from msgspec import structs

from health.diagnosis import of_actor_death, of_exit
from health.faults import Fault
from health.signatures import ADVICE, CHECKLIST, Weight
from orchestrator.wrapping.attempt import Attempt, role_of
from orchestrator.wrapping.premises import Death, Survey

_LOG_LAG = 5.0


def silent_actors(attempt: Attempt) -> list[str]:
    logged = attempt.output.reader.cause()
    return re.findall(r"The actor ([0-9a-f]{32}) is unavailable", logged[0].cause) if logged else []


def of_end(attempt: Attempt, survey: Survey, *, heals_engines: bool) -> Fault:
    driver, (status, oom_killed) = attempt.child.process, attempt.child.status
    logged, weight = attempt.output.reader.cause() or (None, Weight.HINT)
    if oom_killed or (status is not None and status < 0 and weight > Weight.RESOURCE):
        return _for_a_job(of_exit(status, attempt.output.reader.tail(), oom_killed=oom_killed)).of(driver)
    deaths = [death for death in survey.deaths if death.at > attempt.moved_at - _LOG_LAG * bool(attempt.rollouts)]
    deaths = [death for death in deaths if not (heals_engines and role_of(death.title) == "engine")] or deaths[-1:]
    explains = logged is not None and weight <= Weight.ERROR and logged.advice != CHECKLIST and logged.kind != "crash"
    if deaths and not explains:
        return _of_death(deaths[0])
    if logged and weight < Weight.HINT:
        return logged.of(driver)
    if status == 0:
        return Fault("crash", "it exited with 0 before its last rollout", attempt.output.reader.tail()).of(driver)
    return _for_a_job(of_exit(status, attempt.output.reader.tail())).of(driver)


def of_stall(fault: Fault, attempt: Attempt, survey: Survey) -> Fault:
    """A job often waits for ever for a part that has frozen or failed."""
    for process in (process for process in survey.processes if process.frozen and "frozen" not in fault.cause):
        cause = f"frozen: {process.title}, pid {process.pid}, does not run"
        return structs.replace(fault, cause=cause, role=role_of(process.title) or "helper", node=process.node)
    for death in (death for death in survey.deaths if not death.said and "frozen" not in fault.cause):
        return _of_death(death)
    logged, weight = attempt.output.reader.cause() or (None, Weight.HINT)
    if logged and "frozen" not in fault.cause and (weight <= Weight.RESOURCE or logged.kind == "startup"):
        retryable = logged.retryable or logged.kind == "startup"  # It may have been an optional import.
        cause = f"{logged.cause}; and then it {fault.cause}"
        return structs.replace(logged, cause=cause, retryable=retryable, role=fault.role, node=fault.node)
    return structs.replace(fault, evidence=attempt.output.reader.tail())


def _of_death(death: Death) -> Fault:
    fault = _for_a_job(of_actor_death(death.said, death.stderr))
    unsure = ", or was cut off" if not death.said and "without a word" in fault.cause else ""
    cause = f"{death.title}, pid {death.pid}: {fault.cause}{unsure}"
    return structs.replace(fault, cause=cause, role=role_of(death.title) or "actor", node=death.node)


def _for_a_job(fault: Fault) -> Fault:
    return structs.replace(fault, advice=ADVICE.get(fault.kind, CHECKLIST if fault.kind == "crash" else fault.advice))
