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
from health.probes import expires
from health.text import size
from orchestrator import placement
from orchestrator.cluster import Cluster
from orchestrator.config import Config
from orchestrator.placement import Demand
from workers import plugins
from workers.checkup import Finding, Survey, versions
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
    named = [config.model, plugins.split(config.reward.path)[0] if config.reward.path else ""] if config else []
    backends = (config.engine, config.trainer) if config else (EngineConfig(), TrainerConfig())
    return Survey(
        str(layout.root), str(layout.marker), tuple(filter(os.path.isabs, named)), versions(), *backends, thorough
    )


def refuse_failures(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.verdict == "failed":
            raise Refusal(f"On {finding.node}, the check of {finding.check} failed: {finding.text}")


async def check_reward(config: Config, layout: Layout) -> None:
    """Imports the plug-in in a process of its own, which need not wait for torch."""
    if config.reward.path:
        try:
            args = config.reward, msgspec.to_builtins(config)
            await _ask(layout, None, config, "workers.rewards.scorer:Scorer", args)
        except ChildFailed as error:
            raise Refusal(f"Cannot load reward.path, {config.reward.path}: {error.fault.cause}") from error


class EarlySpare:
    """A spare for the launcher's own questions. The node's agent goes on using it."""

    def __init__(self, launch: str, model: Model, config: Config, layout: Layout) -> None:
        self._launch, self._model, self._trainer, self._layout = launch, model, config.trainer.rank_class, layout
        self._start()

    async def inspect(self, config: Config) -> tuple[ModelFacts, bool]:
        """The model's facts, and whether torch sees a GPU here."""
        try:
            args = self._model, config.data.apply_chat_template, config.trainer
            return await self.ask(config, "workers.models.inspection:Inspection", args, "report")
        except ChildFailed as error:
            raise Refusal(
                f"Cannot use the model {config.model}: {error.fault.cause.removeprefix('ValueError: ')}"
            ) from error

    async def ask(self, config: Config, target: str, args: tuple[Any, ...], method: str | None = None) -> Any:
        asking = asyncio.create_task(_ask(self._layout, spare.address(self._launch), config, target, args, method))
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
    layout: Layout, address: str | None, config: Config, target: str, args: tuple[Any, ...], method: str | None = None
) -> Any:
    async def once() -> Any:
        child = await Child.start(Spec("check", 0, target, str(layout.log("check")), dict(os.environ)), address)
        try:
            await child.call("__init__", *args)
            return await child.call(method) if method else None
        finally:
            await child.dismiss()

    for tries_left in reversed(range(_TRIES)):
        asking = asyncio.create_task(once())
        try:
            if await expires(asking, config.health.startup_timeout):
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
    need = ranks * facts.snapshot_bytes // trainer.shards + (ranks + engines + config.rollout.workers) * _PROCESS_BYTES
    need += 0 if trainer.needs_no_packing(form) else packed_bytes(config, facts)
    need += engine.gpus * _SERVER_BYTES * form.foreign
    if config.device != "cuda":
        need += (ranks + engines) * facts.weight_bytes + facts.snapshot_bytes * trainer.sharded
    return need


def packed_bytes(config: Config, facts: ModelFacts) -> int:
    return facts.weight_bytes // (1 if config.engine.dtype_on(config.device) == "float32" else 2)


def disk_needed(config: Config, facts: ModelFacts) -> int:
    """An old checkpoint goes only once a newer one is whole."""
    saves = -(-config.rollout.num_rollout // config.checkpoint.interval)
    published = packed_bytes(config, facts) if config.engine.urls and config.engine.weight_sync == "file" else 0
    return min(saves, config.checkpoint.keep + 1) * facts.snapshot_bytes + published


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
