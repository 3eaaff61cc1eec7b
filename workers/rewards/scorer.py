"""A reward process: one sample or group at a time, so that killing it for one harms no other."""

import asyncio
import inspect
from typing import Any, NamedTuple

from workers import attributes, plugins
from workers.rewards.config import RewardConfig
from workers.samples import Sample

_LARGEST = 1e30


class Score(NamedTuple):
    reward: float
    attributes: dict[str, Any]
    """Those that the function set, packed. A reward with parts is one of them."""


class Ruling(NamedTuple):
    """A dynamic-sampling filter's."""

    keep: bool
    reason: str = "filtered"
    keep_when_insufficient: bool = False


class Scorer:
    def __init__(self, host: plugins.Host, first: str | None) -> None:
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        self._loop, self._plugins = loop, plugins.Plugins(host)
        if first:
            self._plugins.load(first)

    def score(self, config: RewardConfig, samples: list[Sample]) -> list[Score]:
        if not config.path:
            from workers.rewards import built_in

            return [to_score(built_in.score(config, sample), config, {}) for sample in samples]
        before = [attributes.storable(sample) for sample in samples]
        answer = self._call(config.path, list(samples) if config.group else samples[0])
        if config.group and not (hasattr(answer, "__len__") and len(answer) == len(samples)):
            raise ValueError(f"a group reward must return a list of {len(samples)}, not {answer!r:.100}")
        return [
            to_score(value, config, attributes.changes(attributes.storable(sample), old))
            for value, sample, old in zip(answer if config.group else [answer], samples, before, strict=True)
        ]

    def filter(self, path: str, samples: list[Sample]) -> Ruling:
        answer = self._call(path, samples)
        if (keep := getattr(answer, "keep", answer)) is None:
            raise ValueError("the filter returned None, not whether to keep the group")
        reason = str(getattr(answer, "reason", None) or "filtered")[:60].encode(errors="replace").decode()
        return Ruling(bool(keep), reason, bool(getattr(answer, "keep_when_insufficient", False)))

    def _call(self, path: str, subject: Sample | list[Sample]) -> Any:
        value = self._plugins.load(path)(self._plugins.args, subject)
        return self._loop.run_until_complete(value) if inspect.isawaitable(value) else value


def to_score(value: Any, config: RewardConfig, changed: dict[str, Any]) -> Score:
    changed.pop("reward", None)
    if isinstance(value, dict):
        key = config.key or "score"
        if key not in value:
            names = ", ".join(map(repr, value))[:200]
            raise ValueError(f"the reward has no part {key!r}. Set reward.key to one of: {names}")
        changed, value = changed | {"reward": attributes.storable_items(value)}, value[key]
    if not hasattr(value, "__float__") or not abs(float(value)) <= _LARGEST:
        raise ValueError(f"the reward function returned {value!r:.100}, not a number within ±{_LARGEST:g}")
    return Score(float(value), changed)
