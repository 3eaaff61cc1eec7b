"""The checks before any worker starts. `launch` refuses on the first failure; `doctor` prints them all."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import msgspec

from health.diagnosis import log_tail, of_exit
from health.faults import Refusal
from health.probes import expires, stalls
from health.text import size
from orchestrator import placement, slime_flags
from orchestrator.cluster import Cluster
from orchestrator.config import Config
from orchestrator.placement import Demand
from orchestrator.progress import say
from workers import plugins
from workers.checkup import Finding, Survey, versions
from workers.data.corpus import Corpus
from workers.engines.config import EngineConfig
from workers.forking import spare
from workers.forking.child import Child, ChildFailed
from workers.forking.wire import Spec
from workers.layout import Layout
from workers.models.source import Model, ModelFacts
from workers.trainers.config import TrainerConfig

_TRIES = 3
_PROCESS_BYTES = 100 * 2**20
_SERVER_BYTES = 2 * 2**30


def make_survey(layout: Layout, config: Config | None, *, thorough: bool = False) -> Survey:
    named = [config.model, config.trainer.ref_model or ""] if config else []
    named += [plugins.split(path)[0] for _, path in _plugins(config)] if config else []
    backends = (config.engine, config.trainer) if config else (EngineConfig(), TrainerConfig())
    return Survey(
        str(layout.root), str(layout.marker), tuple(filter(os.path.isabs, named)), versions(), *backends, thorough
    )


def refuse_failures(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.verdict == "failed":
            raise Refusal(f"On {finding.node}, the check of {finding.check} failed: {finding.text}")


async def check_plugins(config: Config, layout: Layout) -> None:
    """Imports each in a process of its own, which need not wait for torch."""
    for (key, path), (parameters, awaits) in _plugins(config).items():
        try:
            host = slime_flags.plugin_host(config, None, 0)
            await _ask(layout, None, config, "workers.plugins:Plugins", (host,), "check", path, parameters, awaits)
        except ChildFailed as error:
            hint = " Porting it takes a few lines: see docs/from-slime.md." * ("named 'slime'" in error.fault.cause)
            raise Refusal(f"Cannot load {key}, {path}: {error.fault.cause}{'.' * bool(hint)}{hint}") from error


def _plugins(config: Config) -> dict[tuple[str, str], tuple[tuple[str, ...], bool]]:
    """By their settings and paths: their parameters, and whether they must be async."""
    found: dict[tuple[str, str], tuple[tuple[str, ...], bool]] = {}
    for task in config.tasks:
        if path := task.reward.path:
            found["reward.path", path] = ("args", "samples" if task.reward.group else "sample"), False
        if path := task.rollout.filter_path:
            found["rollout.dynamic_sampling_filter", path] = ("args", "samples"), False
        if path := task.rollout.custom_generate_function:
            found["rollout.custom_generate_function", path] = ("args", "sample", "sampling_params"), True
    return found


class EarlySpare:
    """A spare for the launcher's own questions. The node's agent goes on using it."""

    def __init__(self, launch: str, model: Model, config: Config, layout: Layout) -> None:
        self._launch, self._model, self._trainer, self._layout = launch, model, config.trainer.rank_class, layout
        self._start()

    async def inspect(
        self, config: Config, reference: Model | None, corpora: dict[str, Corpus]
    ) -> tuple[ModelFacts, bool, dict[str, int]]:
        """The model's facts, whether torch sees a GPU here, and how many prompts of each new corpus are too long."""
        args = self._model, reference, config.tasks, config.trainer
        digests = {name: corpus.digest for name, corpus in corpora.items() if corpus.too_long is None}
        question = "report", self._layout.data, digests, config.engine.context_margin
        try:
            facts, has_cuda, lengths = await self.ask(config, "workers.models.inspection:Inspection", args, *question)
        except ChildFailed as error:
            raise Refusal(
                f"Cannot use the model {config.model}: {error.fault.cause.removeprefix('ValueError: ')}"
            ) from error
        for token in (token for task in config.tasks for token in task.rollout.stop_token_ids):
            if token >= facts.vocabulary:
                raise Refusal(f"stop_token_ids holds {token}, and the model has {facts.vocabulary} tokens.")
        for each in lengths.values():
            if each.refusal:
                raise Refusal(each.refusal)
            if each.report:
                say(f"Warning: {each.report}")
        return facts, has_cuda, {name: each.too_long for name, each in lengths.items()}

    async def ask(self, config: Config, target: str, args: tuple[Any, ...], *question: Any) -> Any:
        asking = asyncio.create_task(_ask(self._layout, spare.address(self._launch), config, target, args, *question))
        try:
            return await self.attend(asking)
        finally:
            asking.cancel()

    async def attend(self, work: asyncio.Task[Any]) -> Any:
        """Keeps a spare alive until the work is done."""
        deaths = 0
        while await expires(work, 0.1):
            if (status := self._process.poll()) is not None:
                fault = of_exit(status, log_tail(self._layout.log("spare"), self._offset), starting=True)
                if not fault.retryable or (deaths := deaths + 1) >= _TRIES:
                    raise Refusal(f"On {os.uname().nodename}, Python cannot import what workers need: {fault.cause}")
                self._start()
        return work.result()

    def _start(self) -> None:
        log = self._layout.log("spare")
        self._offset = log.stat().st_size if log.exists() else 0
        self._process: subprocess.Popen[bytes] = spare.start(self._launch, self._model.family, self._trainer, log)


async def _ask(
    layout: Layout, address: str | None, config: Config, target: str, args: tuple[Any, ...], *question: Any
) -> Any:
    """`question` is a method of `target`, and its arguments."""

    async def once() -> Any:
        child = await Child.start(Spec("check", 0, target, str(layout.log("check")), dict(os.environ)), address)
        try:
            await child.call("__init__", *args)
            return await child.call(*question)
        finally:
            await child.dismiss()

    for tries_left in reversed(range(_TRIES)):
        asking = asyncio.create_task(once())
        try:
            if await stalls(asking, config.health.startup_timeout):
                raise Refusal(f"Loading {target} took longer than health.startup_timeout. See {layout.log('check')}.")
            return asking.result()
        except ChildFailed as error:
            if not (tries_left and error.came_from_outside):
                raise
        finally:
            asking.cancel()


def place(config: Config, cluster: Cluster, *, has_cuda: bool) -> tuple[Config, dict[str, Demand]]:
    """Settles `device: auto`, and refuses what the cluster could never give."""
    gpus = placement.count_gpus(cluster.nodes) if has_cuda or not cluster.is_ours else 0
    if config.device == "auto":
        config = msgspec.structs.replace(config, device="cuda" if gpus else "cpu")
    placement.check(demands := placement.demands(config, gpus), cluster.nodes)
    return config, demands


def memory_needed(config: Config, facts: ModelFacts) -> int:
    """Host memory, over all nodes, with one snapshot a rank. A second is kept where it fits."""
    trainer, engine, form = config.trainer, config.engine, config.engine.form(config.device)
    ranks, engines = trainer.world_size, 0 if engine.urls else engine.count
    held = ranks * facts.snapshot_bytes // trainer.shards
    need = held + (ranks + engines + config.rollout.workers) * _PROCESS_BYTES
    need += 0 if trainer.needs_no_packing(form) else packed_bytes(config, facts)
    need += engine.gpus * _SERVER_BYTES * form.foreign
    if config.device != "cuda":
        need += (ranks + engines) * facts.weight_bytes + (0 if trainer.steps_in_place else held)
    need += held // 3 * (trainer.kl_loss_coef > 0) + facts.weight_bytes * (_exports(config) > 0)
    return need


def packed_bytes(config: Config, facts: ModelFacts) -> int:
    return facts.weight_bytes // (1 if config.engine.dtype_on(config.device) == "float32" else 2)


def disk_needed(config: Config, facts: ModelFacts) -> int:
    """An old checkpoint goes only once a newer one is whole."""
    saves = -(-config.rollout.num_rollout // config.checkpoint.interval) + _exports(config)
    published = packed_bytes(config, facts) if config.engine.urls and config.engine.weight_sync == "file" else 0
    return min(saves, config.checkpoint.keep + 1) * facts.snapshot_bytes + published


def _exports(config: Config, done: int = 0) -> int:
    """How many are still to be made."""
    export, last = config.export, config.rollout.num_rollout
    regular = (last - 1) // export.interval - done // export.interval if export.interval else 0
    return max(0, regular) + export.is_due(last, last)


def export_bytes(config: Config, facts: ModelFacts, done: int) -> int:
    return _exports(config, done) * facts.weight_bytes // (1 if config.export.dtype == "float32" else 2)


def check_exports(config: Config, facts: ModelFacts, layout: Layout, done: int) -> list[Finding]:
    if not (need := export_bytes(config, facts, done)):
        return []
    home = next(path for path in Path(config.export.folder(layout, 0)).parents if path.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        return [Finding("exports", "failed", f"it cannot make folders in {home}. Set export.path.")]
    text = f"exports will take {size(need)}, and {home} has room for {size(free := shutil.disk_usage(home).free)}"
    return [Finding("exports", "warning" if need > free else "ok", text)]


def check_room(config: Config, facts: ModelFacts, layout: Layout, findings: list[Finding]) -> list[Finding]:
    free = sum({f.node: f.amount for f in findings if f.check == "memory"}.values())
    need = memory_needed(config, facts)
    text = f"the run needs {size(need)} and there is {size(free)}"
    memory = Finding("memory", "ok", text)
    if need > free > 0:
        memory = Finding("memory", "failed", f"{text}. Give it more, or use fewer workers or a smaller model.")
    held = sum(path.stat().st_size for path in layout.checkpoints.glob("*/*"))
    need, free = disk_needed(config, facts), shutil.disk_usage(layout.root).free + held
    text = f"checkpoints need {size(need)} and there is room for {size(free)}"
    if need > free:
        return [memory, Finding("disk", "failed", f"{text}. Free some, or lower checkpoint.keep.")]
    return [memory, Finding("disk", "ok", text)]


def scratch_layout(parent: Path) -> Layout:
    """A stand-in for a run folder, for commands that must not touch one."""
    layout = Layout(parent)
    for path in layout.folders:
        path.mkdir(exist_ok=True)
    layout.marker.touch()
    return layout
