"""From slime's flags to settings. Each flag is used, dropped with a reason, or refused."""

import contextlib
import json
from pathlib import Path
from typing import Any

from health.faults import Refusal
from health.text import is_secret, is_secret_name
from orchestrator import config as configs
from orchestrator.config import Settings
from orchestrator.importing import others
from orchestrator.importing.flags import Flags, spelt
from orchestrator.slime_flags import KEYS
from workers.rollout.config import BUILT_IN_FILTERS
from workers.rollout.evaluation import EvalSet

_SLIMES_DEFAULTS: Settings = {
    "seed": 42,
    "colocate": False,
    "data.input_key": "input",
    "data.label_key": None,
    "data.shuffle": False,
    "data.add_special_tokens": False,
    "rollout.n_samples_per_prompt": 1,
    "rollout.max_response_len": 2**31,
    "rollout.skip_special_tokens": False,
    "engine.backend": "sglang",
    "trainer.backend": "megatron",
    "trainer.bf16": True,
    "trainer.lr_decay_style": "linear",
    "trainer.lr_warmup_init": 0.0,
    "trainer.weight_decay": 0.01,
    "trainer.weight_decay_vectors": False,
    "trainer.kl_loss_type": "k1",
}
_SWITCHES = {
    "disable_grpo_std_normalization": ("trainer.grpo_std_normalization", False),
    "disable_rewards_normalization": ("trainer.rewards_normalization", False),
    "skip_eval_before_train": ("eval.before_train", False),
}
_LISTS = ("rollout.stop", "rollout.stop_token_ids")
_FILTERS = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_"
_IN_A_SET = {
    "n_samples_per_eval_prompt": "n_samples_per_prompt",
    "rm_type": "reward_type",
    "custom_rm_path": "reward_path",
    "custom_generate_function_path": "custom_generate_function",
}
_TRACKER = "latest_checkpointed_iteration.txt"


class Conversion:
    def __init__(self, flags: Flags, *, asynchronous: bool) -> None:
        self.settings = dict(_SLIMES_DEFAULTS)
        self.dropped: dict[str, list[str]] = {}
        """Flags, by the reason."""
        self.notes: list[str] = []
        self._flags, self._refusals = dict(flags), list[str]()
        self._take_settings()
        for step in (self._rewards, self._batches, self._loss, self._models, self._layout, self._evaluation):
            step()
        self._plugin_args()
        if asynchronous:
            self.settings |= {"rollout.async": True, "eval.before_train": False}
        for name in list(self._flags):
            self._place(name)
        if self._refusals:
            lines = "".join(f"\n  {line}" for line in self._refusals)
            raise Refusal(f"No config would learn the same as these flags:{lines}\n`slime-run wrap` runs slime itself.")
        self.settings = configs.checked(self.settings)
        configs.build(self.settings)

    def _take_settings(self) -> None:
        for name, key in KEYS.items():
            if name not in self._flags:
                continue
            if configs.KEYS[key].type in (bool, bool | None):
                self.settings[key] = self._switch(name)
            elif key in _LISTS:
                self.settings[key] = self._flags.pop(name)
            elif key == "data.apply_chat_template_kwargs":
                self.settings[key] = self._json(name)
            else:
                self.settings[key] = self._one(name)
            try:
                self.settings |= configs.checked({key: self.settings[key]})
            except Refusal as refusal:
                self._refuse(name, str(refusal).removeprefix("In the config, "))
                self.settings[key] = configs.KEYS[key].default if key != "reward.type" else "math"
        self.settings |= {key: value for name, (key, value) in _SWITCHES.items() if self._switch(name)}
        for key in ("model", "data.path", "rollout.batch_size"):
            if key not in self.settings:
                raise Refusal(f"The flags lack {spelt(next(name for name in KEYS if KEYS[name] == key))}.")
        if "rollout.num_rollout" in self.settings and self.settings.pop("rollout.num_epoch", None):
            self._drop("num_epoch", "slime goes by --num-rollout too")
        if not self.settings.keys() & {"rollout.num_rollout", "rollout.num_epoch"}:
            raise Refusal("The flags lack --num-rollout or --num-epoch.")

    def _rewards(self) -> None:
        settings = self.settings
        if "reward.path" in settings:
            if settings.pop("reward.type", None):
                self._drop("rm_type", "slime goes by --custom-rm-path too")
        else:
            settings |= {"reward.type": settings.get("reward.type", "by_row"), "reward.require_boxed": True}
            if settings.pop("reward.group", None):
                self._drop("group_rm", "a built-in reward scores each sample alone")
        if (name := settings.get("rollout.dynamic_sampling_filter", "").removeprefix(_FILTERS)) in BUILT_IN_FILTERS:
            settings["rollout.dynamic_sampling_filter"] = name
        if name:
            settings.setdefault("rollout.over_sampling_batch_size", settings["rollout.batch_size"])
        for flag, key in KEYS.items():
            if flag.endswith("_path") and str(settings.get(key)).startswith("slime."):
                self._refuse(flag, "it names a part of slime itself")

    def _batches(self) -> None:
        settings = self.settings
        samples = settings["rollout.batch_size"] * settings["rollout.n_samples_per_prompt"]
        if size := self._number("global_batch_size", 0):
            steps = settings.setdefault("trainer.num_steps_per_rollout", max(1, samples // size))
            if steps * size != samples:
                self._refuse("global_batch_size", f"{steps} steps of it are not a rollout's {samples} samples")
        elif "trainer.num_steps_per_rollout" not in settings:
            self.notes.append("With no --global-batch-size, each rollout is one optimizer step.")
        if settings.get("rollout.top_p", 1) < 1:
            self.notes.append("Under top-p, slime renormalises the trainer's probabilities. Here they are the model's.")

    def _loss(self) -> None:
        settings = self.settings
        if not self._switch("use_kl_loss") and settings.pop("trainer.kl_loss_coef", None) is not None:
            self._drop("kl_loss_coef", "it does nothing without --use-kl-loss")
        if "kl_coef" in self._flags:
            in_reward = settings.get("trainer.advantage_estimator") == "reinforce_plus_plus_baseline"
            if not _same(self._one("kl_coef"), "0") and in_reward:
                self._refuse("kl_coef", "there is no KL term in the reward. --kl-loss-coef puts one in the loss")
            self._drop("kl_coef", "it does nothing in this recipe")
        if not self._flags.keys() >= {"attention_dropout", "hidden_dropout"}:
            self.notes.append("There is no dropout here. Megatron's default is 0.1, which slime's recipes turn off.")
        if "moe_router_load_balancing_type" in self._flags:  # Its coefficient is what counts.
            self._drop("moe_router_load_balancing_type", "it does nothing in this recipe")

    def _models(self) -> None:
        """slime starts from --load if that holds a model, and otherwise from --ref-load."""
        settings, own = self.settings, self.settings["model"]
        load, reference = self._one("load"), self._one("ref_load")
        if load and Path(load, _TRACKER).exists() and load != reference:
            self._refuse("load", "it holds a Megatron checkpoint. Convert that to a Hugging Face folder, and load that")
        folders = [path for path in (load, reference) if path and Path(path, "config.json").exists()]
        settings["model"] = next(iter(folders), own)
        if load and load not in folders:
            self._drop("load", "the run folder and the supervisor do that")
        if reference and reference not in folders:
            self._drop("ref_load", "it is taken to be --hf-checkpoint, converted. If it is not, set `model`")
        other = reference if reference in folders else own
        if settings.get("trainer.kl_loss_coef") and other != settings["model"]:
            settings["trainer.ref_model"] = other
        if "export.path" in settings:
            settings |= {"export.interval": settings.get("checkpoint.interval"), "export.dtype": "bfloat16"}

    def _layout(self) -> None:
        settings = self.settings
        ranks = self._number("actor_num_nodes", 1) * self._number("actor_num_gpus_per_node", 8)
        gpus, each = self._number("rollout_num_gpus", ranks), settings.get("engine.tensor_parallel_size", 1)
        settings |= {"trainer.world_size": ranks, "engine.count": max(1, gpus // each)}
        if self._one("recompute_granularity"):
            settings["trainer.recompute"] = True
        if addresses := self._flags.pop("rollout_external_engine_addrs", None):
            settings["engine.urls"] = [each if "://" in each else f"http://{each}" for each in addresses]
        for name in [name for name in self._flags if name.startswith("sglang_")]:
            if addresses or is_secret_name(name):
                self._drop(name, "it is for the servers' own start")
            elif not others.why_harmless(name) and not others.is_missing(name):
                settings.setdefault("engine.args", []).extend([spelt(name[7:]), *self._flags.pop(name)])

    def _evaluation(self) -> None:
        words, file, sets = self._flags.pop("eval_prompt_data", []), self._one("eval_config"), dict[str, Any]()
        if file:
            sets = self._sets_in(Path(file))
        elif len(words := ["aime", *words] if len(words) == 1 else words) % 2:
            self._refuse("eval_prompt_data", "it takes pairs of a name and a path")
        else:
            sets = dict(zip(words[::2], words[1::2], strict=True))
        if sets and "eval.interval" in self.settings:
            self.settings["eval.sets"] = sets
        elif sets:
            self._drop("eval_config" if file else "eval_prompt_data", "slime does not evaluate without --eval-interval")

    def _sets_in(self, file: Path) -> dict[str, Any]:
        try:
            tree = configs.read_yaml(file)
            tree = tree.get("eval", tree)
            listed = tree["datasets"]
            named = listed if isinstance(listed, dict) else {own["name"]: own for own in listed}
            sets = {name: (tree.get("defaults") or {}) | own for name, own in named.items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise Refusal(f"{file} must hold `datasets`, each with a name and a path.") from error
        for name, own in sets.items():
            sets[name] = own = {_IN_A_SET.get(key, key): value for key, value in own.items() if key != "name"}
            if own.get("reward_path") or "reward.path" in self.settings:  # In slime a plug-in wins.
                own.pop("reward_type", None)
            for key in own.keys() - set(EvalSet.__struct_fields__):
                self._refuse("eval_config", f"{name} has {key}, which a set cannot have here")
            if "${" in json.dumps(own, default=str):
                self._refuse("eval_config", f"{name} has an interpolation. Write its value")
        return sets

    def _plugin_args(self) -> None:
        own: dict[str, Any] = {}
        if context := self._number("rollout_max_context_len", 0):
            own["rollout_max_context_len"] = context
            self.settings.setdefault("data.max_prompt_len", context - 1)
        if file := self._one("custom_config_path"):
            if not isinstance(tree := configs.read_yaml(Path(file)) or {}, dict):
                raise Refusal(f"{file} must hold `key: value` lines.")
            for key, value in tree.items():
                if key in KEYS or key in others.NEUTRAL:
                    self._refuse("custom_config_path", f"it sets {key}. Give that as {spelt(key)}")
                elif is_secret(str(key), value):
                    self.notes.append(f"{key} in {file} is left out, as configs are stored. Read it from a variable.")
                else:
                    own[key] = value
        self.settings["plugin_args"] = own

    def _place(self, name: str) -> None:
        if name in others.NEUTRAL:
            if _same(self._one(name), others.NEUTRAL[name]):
                self._drop(name, "that is what happens here")
            else:
                self._refuse(name, f"only {others.NEUTRAL[name]} is supported")
        elif reason := others.why_harmless(name):
            self._drop(name, reason)
        elif others.is_missing(name):
            self._refuse(name, "slime-run does not have this")
        else:
            self._refuse(name, "it is not known. Leave it out, if it changes nothing that is learnt")

    def _switch(self, name: str) -> bool:
        if values := self._flags.pop(name, None):
            self._refuse(name, "it takes no value")
        return values is not None

    def _one(self, name: str) -> str | None:
        if (values := self._flags.pop(name, None)) is not None and len(values) != 1:
            raise Refusal(f"{spelt(name)} takes one value, and has {len(values)}.")
        return values[0] if values else None

    def _number(self, name: str, default: int) -> int:
        if (text := self._one(name)) is not None and not (text.isascii() and text.isdecimal() and len(text) < 10):
            raise Refusal(f"{spelt(name)} takes a whole number, not {text!r:.40}.")
        return int(text or default)

    def _json(self, name: str) -> Any:
        try:
            return json.loads(self._one(name) or "")
        except json.JSONDecodeError as error:
            raise Refusal(f"{spelt(name)} takes JSON: {error}.") from error

    def _drop(self, name: str, reason: str) -> None:
        self._flags.pop(name, None)
        self.dropped.setdefault(reason, []).append(spelt(name))

    def _refuse(self, name: str, reason: str) -> None:
        self._refusals.append(f"{spelt(name)}: {reason.rstrip('.')}.")


def _same(text: str | None, neutral: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(text or "") == float(neutral)
    return text == neutral
