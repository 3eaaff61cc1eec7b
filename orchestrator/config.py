"""The config file: reading it, overriding it, and refusing it with a reason.

Between the file and the typed `Config`, settings are a flat dict with dotted keys.
"""

import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec.structs import FieldInfo
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from health.config import Count, HealthConfig, MetricsConfig, Name, Natural, Positive, Section
from health.faults import Refusal
from health.text import is_secret
from orchestrator.paths import anchor
from workers.data.config import DataConfig
from workers.engines.config import EngineConfig
from workers.layout import Layout
from workers.rewards.config import RewardConfig
from workers.rollout.config import RolloutConfig
from workers.rollout.evaluation import EvalConfig
from workers.rollout.messages import Task
from workers.trainers.config import TrainerConfig

Settings = dict[str, Any]
S = TypeVar("S", bound=Section)

MAX_CONFIG_BYTES = 2**20
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_RIVALS = {"reward.type": "reward.path", "reward.path": "reward.type", "rollout.num_rollout": "rollout.num_epoch"}


class CheckpointConfig(Section, frozen=True):
    interval: Count = 10
    max_seconds: Positive = 1800.0
    keep: Count = 2


class ExportConfig(Section, frozen=True):
    interval: Count | None = None
    final: bool | None = None
    path: Name | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"

    def is_due(self, steps: int, num_rollout: int) -> bool:
        """Once so many rollouts have been trained on."""
        final = bool(self.interval or self.path) if self.final is None else self.final
        return steps > 0 and (
            (final and steps == num_rollout) or (self.interval is not None and steps % self.interval == 0)
        )

    def folder(self, layout: Layout, rollout_id: int) -> str:
        path = self.path or str(layout.exports)
        named = path if "{rollout_id}" in path else os.path.join(path, "rollout-{rollout_id}")
        return named.replace("{rollout_id}", str(rollout_id))


class Config(Section, frozen=True):
    model: Name
    data: DataConfig
    reward: RewardConfig
    seed: Natural = 1234
    deterministic: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    colocate: bool | None = None
    forward_env: tuple[Name, ...] = ()
    plugin_args: dict[str, Any] = {}
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    engine: EngineConfig = EngineConfig()
    trainer: TrainerConfig = TrainerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    export: ExportConfig = ExportConfig()
    health: HealthConfig = HealthConfig()
    metrics: MetricsConfig = MetricsConfig()

    def __post_init__(self) -> None:
        rollout, trainer, vllm = self.rollout, self.trainer, self.engine.backend == "vllm"
        try:
            tasks = self.tasks
        except ValueError as error:
            raise Refusal(f"In the config, eval.sets: {error}.") from error
        if vllm and not all(0.01 <= task.rollout.temperature <= 2 for task in tasks):
            raise Refusal("With vLLM, a temperature must be from 0.01 to 2.")
        if vllm and trainer.needs_engine_log_probs and (rollout.top_p < 1 or rollout.top_k > 0):
            raise Refusal(
                "Under rollout.top_p or top_k, vLLM's log-probabilities are not the model's, "
                "so trainer.use_tis and trainer.use_rollout_logprobs cannot go with them."
            )
        if trainer.num_steps_per_rollout > (samples := rollout.batch_size * rollout.n_samples_per_prompt):
            raise Refusal(f"trainer.num_steps_per_rollout is above the {samples} samples that a rollout has.")
        for name in (name for name, value in self.plugin_args.items() if is_secret(name, value)):
            raise Refusal(f"plugin_args are stored, and {name} looks like a secret. Read it from the environment.")
        if self.colocate and rollout.ahead:
            raise Refusal("rollout.async needs GPUs of their own for the engines, so it cannot go with colocate.")
        if self.colocate and self.engine.weight_sync == "collective":
            raise Refusal("With colocate, engine.weight_sync must be file: NCCL cannot join two processes of one GPU.")
        if self.colocate and self.trainer.world_size > self.engine.gpus:
            raise Refusal(
                f"With colocate, each of the {self.trainer.world_size} ranks needs an engine's GPU, and the run's own "
                f"engines have {self.engine.gpus}. Raise engine.count or engine.tensor_parallel_size."
            )

    @property
    def training(self) -> Task:
        return Task("", self.data, self.rollout, self.reward)

    @property
    def tasks(self) -> list[Task]:
        """Training, and then each evaluation set."""
        return [self.training, *self.eval.tasks(self.training)]


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for field in msgspec.structs.fields(section):
        if isinstance(field.type, type) and issubclass(field.type, Section):
            yield from _fields(field.type, f"{field.name}.")
        else:
            yield prefix + field.encode_name, field


KEYS = dict(_fields(Config))
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise Refusal(f"{path} is larger than the limit of 1 MiB for a config.")
        return _yaml(text, str(path))
    except OSError as error:
        raise Refusal(f"Cannot read the config {path}: {error.strerror}.") from error


def read_file(path: Path) -> Settings:
    if not isinstance(tree := read_yaml(path), dict):
        raise Refusal(f"{path} must hold `key: value` lines, with at least model, data and reward.")
    settings: Settings = {}
    for key, value in _flatten(tree):
        if key in settings:
            raise Refusal(f"{path} sets {key} twice.")
        settings[key] = value
    if "rollout.num_rollout" in settings and settings.get("rollout.num_epoch"):
        raise Refusal(f"{path} sets both rollout.num_rollout and rollout.num_epoch. Keep one.")
    return anchor(settings, [path.absolute().parent])


def read_overrides(overrides: Sequence[str], folder: Path) -> Settings:
    """A relative path is looked for in `folder`, the config file's, and then in the working folder."""
    settings: Settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise Refusal(f"{override!r} is not an override. Write KEY=VALUE, such as rollout.num_rollout=50.")
        literal = key in KEYS and Name in (KEYS[key].type, *get_args(KEYS[key].type)) and text != "null"
        literal = literal and not text.startswith("[")
        settings.update(_flatten({key: text if literal else _yaml(text, f"The value of {key}")}))
    for key, rival in _RIVALS.items():
        if settings.get(key) is not None:
            settings.setdefault(rival, None)
    return anchor(settings, [folder, Path.cwd()])


def build(settings: Settings) -> Config:
    for key, field in KEYS.items():
        if field.required and key not in settings:
            raise Refusal(f"The config lacks {key}, which has no default.")
    tree: dict[str, Any] = {section: {} for section in _SECTIONS}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = value
    tree.setdefault("deterministic", tree["engine"].get("backend", "embedded") == "embedded")
    try:
        return msgspec.convert(tree, Config)
    except msgspec.ValidationError as error:
        reason, _, where = str(error).rpartition(" - at `$.")
        raise Refusal(f"In the config, {where.rstrip('`')}: {reason}.") from error


def section(kind: type[S], name: str, settings: Settings) -> S:
    own = {key.removeprefix(f"{name}."): value for key, value in settings.items() if key.startswith(f"{name}.")}
    return msgspec.convert(own, kind)


def checked(tree: dict[str, Any]) -> Settings:
    return dict(_flatten(tree))


def flat(config: Config) -> Settings:
    """Every setting, defaults included, as it would come back from JSON."""
    return checked(msgspec.to_builtins(config))


def _yaml(text: str | bytes, source: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{source}{line} is not valid YAML: {error.problem}.") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise Refusal(f"{source} is not valid YAML in UTF-8: {reason}.") from error


def _flatten(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (key := f"{prefix}{name}") in KEYS:
            yield key, _checked(key, value)
        elif key not in _SECTIONS:
            raise Refusal(f"Unknown config key {key!r}. Did you mean {_nearest(key)}?")
        elif isinstance(value, dict):
            yield from _flatten(value, f"{key}.")
        elif value is not None:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise Refusal(f"In the config, {key} is a section: it holds keys such as {example}.")


def _nearest(key: str) -> str:
    name = key.rpartition(".")[2].replace("-", "_")
    misplaced = [known for known in KEYS if known.rpartition(".")[2] == name]
    return difflib.get_close_matches(key, misplaced or [*KEYS, *_SECTIONS], n=1, cutoff=0)[0]


def _checked(key: str, value: Any) -> Any:
    kind = KEYS[key].type
    if kind in (bool, bool | None) and isinstance(value, str):
        value = _BOOLEANS.get(value.lower(), value)
    try:
        return msgspec.json.decode(msgspec.json.encode(msgspec.convert(value, kind, strict=False)))
    except (msgspec.ValidationError, UnicodeError, TypeError, RecursionError) as error:
        choices = [
            choice for option in (kind, *get_args(kind)) for choice in get_args(option) if isinstance(choice, str)
        ]
        reason = f"Choose from: {', '.join(choices)}" if choices else str(error).replace("`", "")
        shown = "that" if isinstance(value, list | dict) else f"{value!r:.80}"
        raise Refusal(f"In the config, {key} cannot be {shown}. {reason}.") from error
