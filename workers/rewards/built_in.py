"""The rewards that need no plug-in, by slime's names."""

from typing import Any

from workers.rewards import maths, remote, words
from workers.rewards.config import RewardConfig
from workers.samples import Sample


def score(config: RewardConfig, sample: Sample) -> Any:
    kind, response, label = config.type_of(sample.metadata), sample.response, sample.label
    match kind:
        case "math" if not config.require_boxed:
            return maths.lenient(response, label)
        case "math" | "boxed_math":
            return maths.boxed(response, label)
        case "deepscaler":
            return maths.deepscaler(response, label)
        case "dapo":
            return maths.dapo(response, label)
        case "remote_rm":
            return remote.score(config.url or "", sample)
    response = maths.last_boxed(response) if kind.startswith("boxed_") else response
    return words.f1(response, label) if kind.endswith("f1") else words.multiple_choice(response, label, sample.metadata)
