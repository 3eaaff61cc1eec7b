"""What rollout actors are asked, and what they answer."""

from typing import Any

from msgspec import Struct

from health.faults import Fault
from workers.data import DataConfig
from workers.rewards.config import RewardConfig
from workers.rollout.config import RolloutConfig
from workers.samples import Shard, WeightVersion


class RolloutSetup(Struct, frozen=True):
    rollout: RolloutConfig
    data: DataConfig
    data_digest: str
    reward: RewardConfig
    settings: dict[str, Any]
    """The whole config, for plug-ins."""


class Assignment(Struct, frozen=True):
    lineage: int
    weights: WeightVersion
    positions: range
    """Its share of the drawn prompts."""


class Harvest(Struct, frozen=True):
    shard: Shard
    rewards: list[list[float]]
    """For each group that was kept."""
    lengths: list[int]
    truncated: int
    set_aside: list[Fault]
