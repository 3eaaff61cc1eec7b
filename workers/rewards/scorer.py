"""A reward process: one sample at a time, so that killing it for one sample harms no other."""

import asyncio
import inspect
import sys
from typing import Any

from workers import plugins
from workers.rewards.config import RewardConfig
from workers.samples import Sample

_LARGEST = 1e30


class Scorer:
    def __init__(self, config: RewardConfig, settings: dict[str, Any]) -> None:
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed()  # Or every process forked from the spare would draw the same numbers.
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        self._loop = loop
        self._function = plugins.load(config.path or "workers.rewards.maths.score", config.python_path)
        self._args = plugins.namespace(settings)

    def score(self, sample: Sample) -> float:
        value = self._function(self._args, sample)
        if inspect.isawaitable(value):
            value = self._loop.run_until_complete(value)
        if not hasattr(value, "__float__") or not abs(float(value)) <= _LARGEST:
            raise ValueError(f"the reward function returned {value!r:.100}, not a number within ±{_LARGEST:g}")
        return float(value)
