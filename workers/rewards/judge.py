"""Getting a score for a sample, or a reason why there is none. An error is never a score."""

import asyncio
import time
from typing import Any

import tenacity
from msgspec import structs

from health.faults import Fault
from health.probes import expires
from workers.forking.child import ChildFailed, ChildGone
from workers.forking.pool import Pool
from workers.rewards.config import RewardConfig
from workers.samples import Sample
from workers.shell import Notice, Shell

_MOST_OUTSIDE_KILLS = 8
_ADVICE = "Mend the reward function or the data. reward.timeout, reward.retries and reward.outage set the patience."


class Judge:
    def __init__(self, shell: Shell, config: RewardConfig, settings: dict[str, Any], processes: int) -> None:
        first = shell.identity.index * config.max_processes
        indices = range(first, first + processes)
        self.pool = Pool(shell, "reward", indices, "workers.rewards.scorer:Scorer", config, settings)
        self._shell, self._config = shell, config
        self._reported_at = float("-inf")

    async def score(self, sample: Sample) -> float | Fault:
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

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ChildFailed),
            wait=tenacity.wait_exponential(0.1, max=4),
            stop=give_up,
            reraise=True,
        )
        try:
            reward: float = await retrying(self._score_once, sample)
        except ChildFailed as error:
            if not error.fault.retryable:
                raise ChildFailed(error.fault, error.process) from error
            return _about(sample, error)
        self._report_retry(sample, [error for error in charged if not isinstance(error, ChildGone)])
        return reward

    async def _score_once(self, sample: Sample) -> float:
        async with self.pool.borrow() as child:
            scoring = asyncio.ensure_future(child.call("score", sample))
            try:
                if await expires(scoring, self._config.timeout):
                    child.condemn(Fault("sample", f"no score within reward.timeout ({self._config.timeout:g} s)"))
                return await scoring
            finally:
                scoring.cancel()
                if child.is_busy:  # The next sample's deadline must not begin behind this one.
                    await child.dismiss()

    def _report_retry(self, sample: Sample, errors: list[ChildFailed]) -> None:
        """One incident stands for all the retries of a few seconds."""
        if errors and time.monotonic() > self._reported_at + 10:
            self._reported_at = time.monotonic()
            self._shell.post(Notice(_about(sample, errors[0]), errors[0].process, "retry"))


def _about(sample: Sample, error: ChildFailed) -> Fault:
    cause = f"the reward for sample {sample.index} failed: {error.fault.cause}"
    return structs.replace(error.fault, kind="sample", cause=cause, advice=_ADVICE)
