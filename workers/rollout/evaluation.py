"""The settings of evaluation. A set takes what it does not say from the section, and that from training."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, structs

from health.config import Count, Name, Natural, Section
from workers.data.config import DataConfig, Paths
from workers.rewards.config import RewardConfig, RewardType
from workers.rollout.config import RolloutConfig, TopK, TopP
from workers.rollout.messages import Task

S = TypeVar("S", bound=Section)

MOST_SETS = 64


class _Options(Section, frozen=True, omit_defaults=True):
    n_samples_per_prompt: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e3)] | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    max_response_len: Count | None = None
    max_prompt_len: Count | None = None
    input_key: Name | None = None
    label_key: Name | None = None
    tool_key: Name | None = None
    reward_key: Name | None = None


class EvalSet(_Options, frozen=True, kw_only=True):
    path: Paths
    metadata_key: Name | None = None
    apply_chat_template: bool | None = None
    apply_chat_template_kwargs: dict[str, Any] | None = None
    stop: Name | tuple[Name, ...] | None = None
    stop_token_ids: tuple[Natural, ...] | None = None
    skip_special_tokens: bool | None = None
    custom_generate_function: Name | None = None
    reward_type: RewardType | None = None
    reward_path: Name | None = None


class EvalConfig(_Options, frozen=True, omit_defaults=False):
    sets: Annotated[dict[str, Paths | EvalSet], Meta(max_length=MOST_SETS)] = {}
    interval: Count | None = None
    before_train: bool = True

    def __post_init__(self) -> None:
        if self.interval and not self.sets:
            raise ValueError("interval does nothing without sets, such as sets: {aime: aime.jsonl}")
        for name in self.sets:
            if not 0 < len(name) <= 64 or not name.isprintable():
                raise ValueError(f"the name of a set must have from 1 to 64 printable characters, unlike {name!r:.70}")

    def is_due(self, steps: int, num_rollout: int) -> bool:
        """Once so many rollouts have been trained on."""
        regular = steps == num_rollout or (self.interval is not None and steps % self.interval == 0)
        return bool(self.sets) and (regular if steps else self.before_train)

    def tasks(self, training: Task) -> list[Task]:
        sets = {name: each if isinstance(each, EvalSet) else EvalSet(path=each) for name, each in self.sets.items()}
        return [self._task(name, each, training) for name, each in sets.items()]

    def _task(self, name: str, own: EvalSet, training: Task) -> Task:
        said = {key: value for part in (self, own) for key, value in structs.asdict(part).items() if value is not None}
        said.setdefault("n_samples_per_prompt", 1)
        said.setdefault("max_prompt_len", None)
        if said.get("temperature", 1) < 1e-3:
            said |= {"temperature": 1.0, "top_k": 1}
        if own.apply_chat_template is False:
            said.setdefault("apply_chat_template_kwargs", {})
        reward: dict[str, Any] = {"key": said.get("reward_key", training.reward.key)}
        if own.reward_type or own.reward_path:
            reward |= {"type": own.reward_type, "path": own.reward_path, "group": False}
        unfiltered = {"dynamic_sampling_filter": None, "over_sampling_batch_size": None, "batch_size": 1}
        data: DataConfig = _with(training.data, said | {"shuffle": False})
        rollout: RolloutConfig = _with(training.rollout, said | unfiltered)
        rewards: RewardConfig = _with(training.reward, reward)
        return Task(name, data, rollout, rewards)


def _with(section: S, changes: dict[str, Any]) -> S:
    return type(section)(**{key: changes.get(key, value) for key, value in structs.asdict(section).items()})
