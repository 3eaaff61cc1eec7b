"""slime's train.py and train_async.py: its flags, its log lines, and resuming it rightly."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from health.faults import Fault, FaultError, Refusal
from health.view import Phase
from orchestrator.events import Job
from orchestrator.importing import flags
from orchestrator.wrapping.dialect import Dialect, News, Resume, one_wandb_run
from orchestrator.wrapping.saves import TRACKER, Attic, Saves, read_tracker

_LOGGED = re.compile(r"(?<![\w-])(perf|rollout|step|eval|passrate) (\d{1,15}): \{(.*)")
_FIGURE = re.compile(r"""['"]([\w/@.-]{1,80})['"]: (?:[\w.]+\()?(-?\d+\.?\d*(?:e[+-]?\d+)?)""")
_BUSY = re.compile(
    r"Timer (\w+) (?:start|end)|(Rollout generation|Eval [^:]*|Update weights).*?(?:\| *|: )\d+(?:/\d+|it)"
)
_PHASES: dict[str, Phase] = {"save_model": "checkpoint", "update_weights": "sync", "train": "train"}
_NO_POSITION = re.compile(r"global_dataset_state_dict_\d+\.pt does not exist")
_CONFLICTING = ("load", "start_rollout_id", "ckpt_step", "finetune", "no_load_optim", "no_load_rng")
_MOST_FIGURES = 200


def looks_like(command: Sequence[str]) -> bool:
    return bool(flags.split(command)[1].keys() & {"num_rollout", "rollout_batch_size", "hf_checkpoint"})


class Slime(Dialect):
    kind = "slime"

    def __init__(self, command: Sequence[str], progress: re.Pattern[str] | None) -> None:
        super().__init__(command, progress)
        program, self._flags = flags.split(command)
        if missing := [name for name in ("save", "save_interval") if not self._flags.get(name)]:
            wanted = " ".join(
                {"save": "--save FOLDER", "save_interval": "--save-interval 20"}[name] for name in missing
            )
            raise Refusal(
                f"This job saves no checkpoints, so a restart would lose all of it. Add {wanted} to its flags."
            )
        self.saves_to, self.num_rollout = os.path.abspath(self._flags["save"][0]), self._number("num_rollout") or 0
        self.heals_engines = bool(self._flags.keys() & {"use_fault_tolerance", "rollout_session_id"})
        self._ahead = any("async" in os.path.basename(word) for word in program)
        self._generates_only = "debug_rollout_only" in self._flags
        self._saves = Saves(
            Path(self.saves_to),
            models=not self._generates_only,
            positions="disable_rollout_global_dataset" not in self._flags,
            background="async_save" in self._flags,
        )
        self._resumed = False
        self._samples = (self._number("rollout_batch_size") or 0) * (self._number("n_samples_per_prompt") or 1)

    def resume(self, job: Job, *, first: bool, known: int, below: int | None) -> Resume:
        saves, attic = self._saves, Attic(self._saves.root)
        newest = saves.newest(None if below is None else below - 1)
        env = one_wandb_run(job) | {"RAY_DEDUP_LOGS_ALLOW_REGEX": r"\b(perf|rollout|step) \d+: "}
        self._resumed = newest is not None
        if newest is None and (known or (first and read_tracker(saves.root) is not None)):
            cause = f"no checkpoint in {saves.root} has both its model and its data position whole"
            advice = "Restore one. To start over on purpose, give another --save and another run folder."
            raise FaultError(Fault("checkpoint", cause, advice=advice, retryable=False))
        if newest is None:
            if not first and saves.begun():
                saves.go_back_to(None, attic)
            elsewhere = Path(self._flags.get("load", [""])[0], TRACKER).exists()
            return Resume(self.command, self._number("start_rollout_id") or (None if elsewhere else 0), env=env)
        saves.go_back_to(newest, attic)
        command = [*flags.without(self.command, _CONFLICTING), "--load", self.saves_to]
        command += [f"--no-load-{part}" for part in ("optim", "rng") if f"no_save_{part}" in self._flags]
        command += ["--start-rollout-id", str(newest + 1)] * self._generates_only
        return Resume(command, newest + 1, "; ".join(self._mend(newest, attic)), env)

    def read(self, line: str) -> News | None:
        if self._progress and self._progress.search(line):
            return super().read(line)
        if found := _LOGGED.search(line):
            return self._of_figures(found[1], int(found[2]), found[3])
        if busy := _BUSY.search(line):
            phase = "eval" if busy[0].startswith("Eval") else "generate" if busy[0].startswith("Rollout") else None
            return News(busy[0], _PHASES.get(busy[1]) if busy[0].endswith("start") else phase)  # type: ignore[arg-type]
        if self._resumed and _NO_POSITION.search(line):
            cause, advice = "it did not find its data position, and began the data anew", "Let every node see --save."
            return News(fault=Fault("checkpoint", cause, line, advice, retryable=False))
        return None

    def saved_steps(self) -> int | None:
        return None if (newest := self._saves.newest()) is None else newest + 1

    def prune(self, keep: int) -> None:
        self._saves.prune(keep)

    def is_short(self, began: int, steps: int) -> bool:
        """Ray may not have passed the last lines on, but slime saves after its last rollout."""
        return max(steps, 0 if self._ahead else began + 1, self.saved_steps() or 0) < self.num_rollout

    def _of_figures(self, what: str, number: int, text: str) -> News:
        pairs = _FIGURE.findall(text)[:_MOST_FIGURES]
        metrics = {name: float(value) for name, value in pairs if math.isfinite(float(value))}
        sign = f"{what} {number} {len(metrics)}"
        if what in ("step", "eval", "passrate"):
            return News(sign, "train" if what == "step" else None, metrics=metrics if what == "step" else {})
        generated = what == "perf" and any(name.startswith(("rollout/", "perf/rollout_time")) for name in metrics)
        if generated and "rollout/response_len/mean" in metrics:
            metrics["rollout/tokens"] = metrics["rollout/response_len/mean"] * self._samples
        if what == "perf" and (self._generates_only or not generated):
            return News(sign, "generate", number, number, metrics)
        # In case its trainer's line is missed. That may also be relayed after the next rollout's.
        earlier = number - 1 - generated * (1 + self._ahead)
        return News(sign, "train", number, earlier if earlier >= 0 else None, metrics)

    def _mend(self, rollout_id: int, attic: Attic) -> list[str]:
        """Returns what cannot be mended."""
        lost, given = [], self._flags
        if self._ahead and "disable_rollout_global_dataset" not in given:
            groups = self._number("over_sampling_batch_size") or self._number("rollout_batch_size") or 0
            if not self._saves.take_back_a_batch(rollout_id, groups, attic):
                lost.append("the prompts of the rollout that was generated ahead are skipped")
        for name, words in (
            ("partial_rollout", "partial rollouts that were waiting in the buffer"),
            ("no_save_optim", "the optimizer's state"),
            ("no_save_rng", "the trainer's random state"),
            ("disable_rollout_global_dataset", "the position in a data source of the job's own"),
            ("ref_update_interval", "the updated reference model"),
            ("megatron_config_path", "any role that loads from a folder of its own may be at another rollout"),
        ):
            lost += [words] * (name in given)
        return lost

    def _number(self, name: str) -> int | None:
        try:
            return int(self._flags[name][0]) if name in self._flags else None
        except (ValueError, IndexError):
            raise Refusal(f"{flags.spelt(name)} takes a whole number.") from None
