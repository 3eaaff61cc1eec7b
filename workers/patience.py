"""Calling a user's code until it answers, or has used up its tries. An error is never an answer."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity
from msgspec import structs

from health.faults import Fault, FaultError
from workers.forking.child import ChildFailed, ChildGone
from workers.rewards.config import RewardConfig
from workers.shell import Notice, Shell

T = TypeVar("T")

_MOST_OUTSIDE_KILLS = 8
_ADVICE = "Mend the function or the data. reward.retries, reward.outage and the timeouts set the patience."


class Patience:
    def __init__(self, shell: Shell, config: RewardConfig) -> None:
        self._shell, self._config = shell, config
        self._reported_at = float("-inf")

    async def insist(self, what: str, once: Callable[[], Awaitable[T]]) -> T:
        """Raises a fault of the kind `sample` when the tries have run out."""
        charged: list[ChildFailed] = []
        outside_kills, waited = 0, 0.0

        def give_up(state: tenacity.RetryCallState) -> bool:
            nonlocal outside_kills, waited
            error = state.outcome.exception() if state.outcome else None
            assert isinstance(error, ChildFailed)
            if error.came_from_outside:
                outside_kills += 1
                return outside_kills > _MOST_OUTSIDE_KILLS
            charged.append(error)
            if error.fault.kind == "connection":
                waited += state.upcoming_sleep
                return waited > self._config.outage
            spent = sum(earlier.fault.kind != "connection" for earlier in charged)
            return not error.fault.retryable or spent > self._config.retries

        try:
            async for attempt in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(ChildFailed),
                wait=tenacity.wait_exponential(0.1, max=4),
                stop=give_up,
                reraise=True,
            ):
                with attempt:
                    answer = await once()
        except ChildFailed as error:
            if not error.fault.retryable:
                raise ChildFailed(error.fault, error.process) from error
            raise FaultError(_about(what, error)) from error
        self._report_retry(what, [error for error in charged if not isinstance(error, ChildGone)])
        return answer

    def _report_retry(self, what: str, errors: list[ChildFailed]) -> None:
        """One incident stands for all the retries of a few seconds."""
        if errors and time.monotonic() > self._reported_at + 10:
            self._reported_at = time.monotonic()
            self._shell.post(Notice(_about(what, errors[0]), errors[0].process, "retry"))


def _about(what: str, error: ChildFailed) -> Fault:
    return structs.replace(error.fault, kind="sample", cause=f"{what} failed: {error.fault.cause}", advice=_ADVICE)
