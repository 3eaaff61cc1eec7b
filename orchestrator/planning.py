"""From a command and what the run folder holds to the plan of this launch, or to a refusal that names the change."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from health.faults import Refusal
from health.limits import cores
from orchestrator import config as configs
from orchestrator import corpora, events, folder
from orchestrator.config import Config, Settings
from orchestrator.events import Event, Plan
from orchestrator.paths import PLUGIN_KEYS
from orchestrator.state import State
from workers.data.corpus import Corpus, files_of
from workers.models.source import Model, find_model

# A run that was planned before these settings existed had their features off.
_FORMAT_1: Settings = {"data.tool_key": None, "reward.type_key": None}
_FIXED = (
    "seed",
    "data.apply_chat_template",
    "data.add_special_tokens",
    "data.shuffle",
    "rollout.batch_size",
    "rollout.n_samples_per_prompt",
    "rollout.temperature",
    "trainer.adam_",
    "trainer.weight_decay",
    "trainer.clip_grad",
    "trainer.eps_clip",
    "trainer.use_",
    "trainer.tis_",
    "trainer.kl_",
    "trainer.entropy_coef",
    "trainer.num_steps_per_rollout",
    "trainer.advantage_estimator",
    "trainer.rewards_normalization",
    "trainer.grpo_std_normalization",
    "trainer.normalize_advantages",
    "trainer.calculate_per_token_loss",
)
# A replay does not read these, so they may differ from one lineage to the next.
_FIXED_IN_A_LINEAGE = (
    "reward.type",
    *PLUGIN_KEYS,
    "reward.key",
    "reward.group",
    "reward.require_boxed",
    "rollout.top_",
    "rollout.stop",
    "rollout.async",
    "rollout.over_sampling_batch_size",
    "rollout.max_response_len",
    "rollout.skip_special_tokens",
    "trainer.lr",
    "trainer.min_lr",
)
_LAYOUT = (
    "device",
    "deterministic",
    "engine.backend",
    "engine.python",
    "engine.dtype",
    "engine.tensor_parallel_size",
    "engine.threads",
    "trainer.threads",
    "trainer.backend",
    "trainer.world_size",
    "trainer.fsdp",
    "trainer.tensor_model_parallel_size",
    "trainer.pipeline_model_parallel_size",
    "trainer.expert_model_parallel_size",
    "trainer.bf16",
    "trainer.max_tokens_per_gpu",
)
_MOST_DEFAULT_THREADS = 16


class Command(Struct, frozen=True):
    """`launch`, or without a config file `resume`."""

    config_file: Path | None
    overrides: Sequence[str]
    address: str | None = None
    rewind_to: int | None = None


class Intent(NamedTuple):
    config: Config
    given: Settings
    config_folder: str
    address: str | None


def intend(command: Command, state: State) -> Intent:
    """Reads no file but the config. On a run that exists, only what the command says anew is changed."""
    if state.wrapping:
        raise Refusal("This folder is of a wrapped job. Go on with the same `slime-run wrap` command.")
    before, stored = state.plan, _settings_of(state)
    if command.config_file:
        home = command.config_file.absolute().parent
        given = configs.read_file(command.config_file) | configs.read_overrides(command.overrides, home)
        configs.build(given)
        settings, address = dict(given), command.address
        if before and _has_work(state):
            dropped = before.given.keys() - given.keys()
            settings = {key: value for key, value in stored.items() if key not in dropped}
            settings |= {key: value for key, value in given.items() if before.given.get(key, ()) != value}
    elif before:
        home, given, address = Path(before.config_folder), before.given, command.address or before.address
        settings = stored | configs.read_overrides(command.overrides, home)
    else:
        raise Refusal("This run was ended before it had stored its config. Start it again with `slime-run launch`.")
    config = configs.build(settings)
    # Thread counts change the last bits, so they are settled once and then kept, whatever machine resumes the run.
    for role, count in (("engine", config.engine.count), ("trainer", config.trainer.world_size)):
        if settings.get(f"{role}.threads") is None:
            settings[f"{role}.threads"] = max(1, min(_MOST_DEFAULT_THREADS, cores() // count))
    if config.device == "auto" and before and _has_work(state):
        settings["device"] = before.settings["device"]
    if address and "://" in address:
        raise Refusal(
            f"--address takes the head's HOST:PORT or `auto`, not {address}. Launch on a node of the cluster."
        )
    intent = Intent(configs.build(settings), given, str(home), None if address == "local" else address)
    _check_changes(configs.flat(intent.config), state, command.rewind_to)
    return intent


def config_of(plan: Plan) -> Config:
    return configs.build(_FORMAT_1 | plan.settings)


def make_plan(intent: Intent, state: State, data_folder: Path, *, sketch: bool = False) -> Plan:
    """Finds the models, and copies the data into `data_folder`."""
    config, before, earlier = intent.config, state.plan, {}
    if before:
        known = {"": Corpus(before.data_digest, 0)} | before.corpora
        earlier = {task.name: (task, known[task.name]) for task in config_of(before).tasks if task.name in known}
    distrust = state.diagnosis is not None and state.diagnosis.kind == "checkpoint"
    copies = {t.name: corpora.update(t, earlier.get(t.name), data_folder, distrust=distrust) for t in config.tasks}
    if before and _has_work(state) and (digest := copies[""].digest) != before.data_digest:
        if all(digest != corpus.digest for corpus in before.corpora.values()):
            folder.remove(files_of(data_folder, digest))
        raise _changed(f"The data in {', '.join(config.data.paths)} has changed since this run began.")
    model, reference = find_models(config, state, sketch=sketch)
    settings, home = configs.flat(config), intent.config_folder
    return with_length(Plan(settings, intent.given, home, intent.address, model, copies[""].digest, copies, reference))


def find_models(config: Config, state: State, *, sketch: bool = False) -> tuple[Model, Model | None]:
    """The model, and the reference model if that is another."""
    before, name = state.plan, config.trainer.ref_model
    model = find_model(config.model, before.model if before else None, sketch=sketch)
    reference = find_model(name, before.reference if before else None, sketch=sketch) if name else None
    if before and _has_work(state):
        for now, then in ((model, before.model), (reference or model, before.reference or before.model)):
            if now.fingerprint != then.fingerprint:
                raise _changed(f"The model {now.name} is not the one that this run began with ({then.name}).")
    return model, reference


def with_length(plan: Plan, too_long: Mapping[str, int] | None = None) -> Plan:
    """Takes in the counts of prompts that are too long, and turns epochs into rollouts."""
    counted = {name: structs.replace(plan.corpora[name], too_long=count) for name, count in (too_long or {}).items()}
    copies = plan.corpora | counted
    return structs.replace(plan, settings=_in_rollouts(plan.settings, copies[""]), corpora=copies)


def unchecked_config(intent: Intent, data_folder: Path) -> Config:
    """With its epochs as rollouts, as far as that can be told without the model."""
    if not intent.config.rollout.num_epoch:
        return intent.config
    corpus = corpora.update(intent.config.training, None, data_folder, distrust=True)
    return configs.build(_in_rollouts(configs.flat(intent.config), corpus))


def check_length(planned: int, state: State, rewind_to: int | None) -> None:
    if planned < (state.steps if rewind_to is None else rewind_to):
        raise Refusal(f"rollout.num_rollout is {planned}, but {state.steps} rollouts have been trained on already.")


def consequences(plan: Plan, state: State, rewind_to: int | None) -> list[Event]:
    """What taking up this plan does to the run."""
    stored = _settings_of(state)
    changed = [key for key, value in plan.settings.items() if stored.get(key, value) != value]
    if not _has_work(state):
        same = state.plan and (state.plan.model, state.plan.data_digest) == (plan.model, plan.data_digest)
        meant = any(key.startswith((*_FIXED, *_FIXED_IN_A_LINEAGE, *_LAYOUT, "eval.")) for key in changed)
        return [events.Rewound(0)] if state.pretrained and (meant or not same or rewind_to == 0) else []
    result: list[Event] = [] if rewind_to is None else [events.Rewound(rewind_to)]
    if rewind_to != 0 and (layout := [key for key in changed if key in _LAYOUT]):
        result.append(events.Diverged(f"{', '.join(layout)} changed"))
    return result


def _in_rollouts(settings: Settings, corpus: Corpus) -> Settings:
    prompts = (settings["rollout.num_epoch"] or 0) * max(1, corpus.rows - (corpus.too_long or 0))
    return settings | ({"rollout.num_rollout": -(-prompts // settings["rollout.batch_size"])} if prompts else {})


def _settings_of(state: State) -> Settings:
    return configs.flat(config_of(state.plan)) if state.plan else {}


def _has_work(state: State) -> bool:
    return state.steps > 0 or state.batch is not None


def _check_changes(settings: Settings, state: State, rewind_to: int | None) -> None:
    steps, oldest = state.steps, state.oldest_steps
    if rewind_to and not (oldest is not None and oldest <= rewind_to <= steps):
        reach = f"0, or from {oldest} to {steps}" if oldest else f"from 0 to {steps}" if oldest == 0 else "only 0"
        raise Refusal(
            f"The run cannot go on from rollout {rewind_to}. With what its folder holds, --from takes {reach}."
        )
    if not settings["rollout.num_epoch"]:
        check_length(settings["rollout.num_rollout"], state, rewind_to)
    stored = _settings_of(state)
    for key, value in settings.items() if _has_work(state) else ():
        if (was := stored[key]) != value:
            change = f"{key} was {was!r} in this run, and is now {value!r}."
            if key.startswith(_FIXED):
                raise _changed(change)
            moved = key in PLUGIN_KEYS and was and value and Path(was).name == Path(value).name
            if key.startswith(_FIXED_IN_A_LINEAGE) and rewind_to is None and not moved:
                raise Refusal(
                    f"{change} That changes what is learnt. Change it back, or make it a new lineage "
                    f"with `slime-run resume DIR --from {steps} {key}=VALUE`."
                )


def _changed(what: str) -> Refusal:
    return Refusal(f"{what} That would change its meaning. Change it back, or launch into a new folder.")
