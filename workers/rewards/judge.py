"""Having samples scored and groups filtered, in the reward processes."""

import asyncio
import functools
from typing import Any

from health.faults import Fault
from health.probes import stalls
from workers import plugins
from workers.forking.pool import Pool
from workers.patience import Patience
from workers.rewards.config import RewardConfig
from workers.rewards.scorer import Ruling, Score
from workers.samples import Sample
from workers.shell import Shell


class Judge:
    def __init__(self, shell: Shell, config: RewardConfig, host: plugins.Host, processes: int) -> None:
        first = shell.identity.index * config.max_processes
        indices = range(first, first + processes)
        self.pool = Pool(shell, "reward", indices, "workers.rewards.scorer:Scorer", host, config.path)
        self._patience, self._timeout = Patience(shell, config), config.timeout

    async def score(self, config: RewardConfig, samples: list[Sample]) -> list[Score]:
        whose = f"group {samples[0].group_index}" if config.group else f"sample {samples[0].index}"
        asking = functools.partial(self._ask, "score", config, samples)
        return await self._patience.insist(f"the reward for {whose}", asking)

    async def filter(self, path: str, samples: list[Sample]) -> Ruling:
        asking = functools.partial(self._ask, "filter", path, samples)
        return await self._patience.insist(f"the filter for group {samples[0].group_index}", asking)

    async def _ask(self, method: str, *args: Any) -> Any:
        async with self.pool.borrow() as child:
            asking = asyncio.ensure_future(child.call(method, *args))
            try:
                if await stalls(asking, self._timeout):
                    child.condemn(Fault("sample", f"no score within reward.timeout ({self._timeout:g} s)"))
                return await asking
            finally:
                asking.cancel()
                if child.is_busy:  # The next sample's deadline must not begin behind this one.
                    await child.dismiss()
