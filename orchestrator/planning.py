"""From a command and what the run folder holds to the plan of this launch, or to a refusal that names the change."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from health.faults import Refusal
from health.limits import cores
from orchestrator import config as configs
from orchestrator import events, folder
from orchestrator.config import Config, Settings
from orchestrator.events import Event, Plan
from orchestrator.state import State
from workers.data import read_rows, store_rows
from workers.models.source import find_model

_FIXED = (
    "seed",
    "data.apply_chat_template",
    "data.shuffle",
    "rollout.batch_size",
    "rollout.n_samples_per_prompt",
    "rollout.temperature",
    "trainer.adam_",
    "trainer.weight_decay",
    "trainer.clip_grad",
    "trainer.eps_clip",
    "trainer.use_rollout_logprobs",
)
# A replay does not read these, so they may differ from one lineage to the next.
_FIXED_IN_A_LINEAGE = (
    "reward.type",
    "reward.path",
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
    before = state.plan
    if command.config_file:
        home = command.config_file.absolute().parent
        given = configs.read_file(command.config_file) | configs.read_overrides(command.overrides, home)
        configs.build(given)
        settings, address = dict(given), command.address
        if before and _has_work(state):
            dropped = before.given.keys() - given.keys()
            settings = {key: value for key, value in before.settings.items() if key not in dropped}
            settings |= {key: value for key, value in given.items() if before.given.get(key, ()) != value}
    elif before:
        home, given, address = Path(before.config_folder), before.given, command.address or before.address
        settings = before.settings | configs.read_overrides(command.overrides, home)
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


def make_plan(intent: Intent, state: State, data_folder: Path, *, sketch: bool = False) -> Plan:
    """Finds the model, and copies the data into `data_folder`."""
    config, before = intent.config, state.plan
    if before and config.data.path == before.settings["data.path"] and not os.path.exists(config.data.path):
        digest = before.data_digest  # The run has its own copy.
    else:
        digest = store_rows(read_rows(config.data, need_label=config.reward.type is not None), data_folder)
    if before and _has_work(state) and digest != before.data_digest:
        folder.remove(data_folder.glob(f"{digest}.*"))
        raise _changed(f"The data in {config.data.path} has changed since this run began.")
    model = find_model(config.model, before.model if before else None, sketch=sketch)
    if before and _has_work(state) and model.fingerprint != before.model.fingerprint:
        raise _changed(f"The model {config.model} is not the one that this run began with ({before.model.name}).")
    return Plan(configs.flat(config), intent.given, intent.config_folder, intent.address, model, digest)


def consequences(plan: Plan, state: State, rewind_to: int | None) -> list[Event]:
    """What taking up this plan does to the run."""
    changed = [key for key, value in plan.settings.items() if state.settings.get(key, value) != value]
    if not _has_work(state):
        same = state.plan and (state.plan.model, state.plan.data_digest) == (plan.model, plan.data_digest)
        meant = any(key.startswith(_FIXED + _FIXED_IN_A_LINEAGE + _LAYOUT) for key in changed)
        return [events.Rewound(0)] if state.pretrained and (meant or not same or rewind_to == 0) else []
    result: list[Event] = [] if rewind_to is None else [events.Rewound(rewind_to)]
    if rewind_to != 0 and (layout := [key for key in changed if key in _LAYOUT]):
        result.append(events.Diverged(f"{', '.join(layout)} changed"))
    return result


def _has_work(state: State) -> bool:
    return state.steps > 0 or state.batch is not None


def _check_changes(settings: Settings, state: State, rewind_to: int | None) -> None:
    steps, oldest = state.steps, state.oldest_steps
    if rewind_to and not (oldest is not None and oldest <= rewind_to <= steps):
        reach = f"0, or from {oldest} to {steps}" if oldest else f"from 0 to {steps}" if oldest == 0 else "only 0"
        raise Refusal(
            f"The run cannot go on from rollout {rewind_to}. With what its folder holds, --from takes {reach}."
        )
    if (planned := settings["rollout.num_rollout"]) < (steps if rewind_to is None else rewind_to):
        raise Refusal(f"rollout.num_rollout is {planned}, but {steps} rollouts have been trained on already.")
    for key, value in settings.items() if _has_work(state) else ():
        if (was := state.settings.get(key, value)) != value:
            change = f"{key} was {was!r} in this run, and is now {value!r}."
            if key.startswith(_FIXED):
                raise _changed(change)
            moved = key == "reward.path" and was and value and Path(was).name == Path(value).name
            if key.startswith(_FIXED_IN_A_LINEAGE) and rewind_to is None and not moved:
                raise Refusal(
                    f"{change} That changes what is learnt. Change it back, or make it a new lineage "
                    f"with `slime-run resume DIR --from {steps} {key}=VALUE`."
                )


def _changed(what: str) -> Refusal:
    return Refusal(f"{what} That would change its meaning. Change it back, or launch into a new folder.")
