"""`export`. Steps after the newest checkpoint are replayed here, by the trainers' own code and without Ray."""

import asyncio
import itertools
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

from msgspec import structs

from health import processes
from health.faults import FaultError, Refusal
from health.processes import Process
from orchestrator import events, folder, planning, preflight
from orchestrator.exits import FAILED, FINISHED
from orchestrator.journal import Follower
from orchestrator.progress import describe_fault, say
from orchestrator.state import State
from orchestrator.trainers import Trainers
from orchestrator.troubles import TroubleError
from workers.context import Context
from workers.layout import Layout
from workers.records import is_intact
from workers.trainers.config import TrainerConfig
from workers.trainers.host import TrainerHost
from workers.trainers.messages import Form

_FOREVER = 1e9


class LocalRank:
    def __init__(self, host: TrainerHost) -> None:
        self.processes: list[Process] = [host.identity]
        self._host, self._keys = host, itertools.count()

    async def call(self, method: str, *args: Any) -> Any:
        reply = await self._host.call((0, 0), next(self._keys), method, *args)
        if reply.failed:
            raise FaultError(reply.pulse.notices[0].fault)
        return reply.value


def export(layout: Layout, out: Path) -> int:
    state, out = Follower(layout.journal).state, out.resolve()
    if state.wrapping:
        raise Refusal(f"{layout.root} is of a wrapped job, whose weights are in its own checkpoints.")
    if not state.steps:
        raise Refusal(f"{layout.root} has trained on no rollout yet, so there is nothing to export.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise Refusal(f"{out} exists already. Give a new or an empty folder.")
    processes.adopt_orphans()
    draft = (out if out.exists() else out.parent) / f".{out.name}.{secrets.token_hex(4)}.part"
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise Refusal(f"Cannot write {out}: {error.strerror}.") from error
    try:
        with tempfile.TemporaryDirectory(prefix="slime-export-") as scratch:
            asyncio.run(_export(state, _beside(layout, Path(scratch)), draft))
        if draft.parent == out:  # It may be a mount point. The config goes last, since a loader looks for it first.
            for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(out / path.name)
        else:
            draft.rename(out)
    except FaultError as error:
        say(f"The export failed. {describe_fault(error.fault)}", sys.stderr)
        return FAILED
    finally:
        processes.kill_descendants()
        folder.remove([draft])
    say(f"Exported the weights after rollout {state.steps - 1} to {out}")
    return FINISHED


def _beside(layout: Layout, scratch: Path) -> Layout:
    """Reads the run's batches and checkpoints, and writes nothing to its folder."""
    stand_in = Layout(scratch)
    stand_in.batches.symlink_to(layout.batches)
    stand_in.checkpoints.symlink_to(layout.checkpoints)
    return preflight.scratch_layout(scratch)


async def _export(state: State, layout: Layout, out: Path) -> None:
    assert state.plan is not None
    config, launch = planning.config_of(state.plan), secrets.token_hex(5)
    model, reference = planning.find_models(config, state)
    spare = preflight.EarlySpare(launch, model, config, layout)
    if (paths := _whole_checkpoint(state, layout)) is None:
        facts, has_cuda, _ = await spare.inspect(config, reference, {})
        trainer = config.trainer
        device = "cuda" if has_cuda and config.device == "cuda" and trainer.world_size == 1 else "cpu"
        health = structs.replace(config.health, lease=_FOREVER)
        context = Context(
            str(layout.root), launch, "", model, facts, config.seed, config.deterministic, device, health, {}, reference
        )
        hosts = [
            TrainerHost(
                processes.identify("trainer_actor", rank), context, "127.0.0.1", trainer, config.rollout.temperature
            )
            for rank in range(trainer.world_size)
        ]
        paths = await spare.attend(asyncio.create_task(_replay(state, trainer, layout, hosts)))
    await spare.ask(config, "workers.models.exporter:Exporter", (model,), "write", paths, str(out))


def _whole_checkpoint(state: State, layout: Layout) -> list[str] | None:
    if state.saved_steps != state.steps:
        return None
    checkpoint = state.checkpoints[-1]
    files = {layout.checkpoints / checkpoint.name / name: sum for name, sum in checkpoint.files("model").items()}
    return list(map(str, files)) if all(itertools.starmap(is_intact, files.items())) else None


async def _replay(state: State, config: TrainerConfig, layout: Layout, hosts: list[TrainerHost]) -> list[str]:
    def record(event: events.Event) -> None:
        state.apply(event, 0)
        if isinstance(event, events.Replaying):
            say(f"Replaying the {event.steps} steps that no checkpoint holds")
        elif isinstance(event, events.Replayed):
            say(
                "The replay differs from the run in its last bits: this is other hardware, or another layout.",
                sys.stderr,
            )

    trainers = Trainers([LocalRank(host) for host in hosts], config, layout, lambda: state, record)
    while True:
        try:
            await trainers.restore()
            assert state.weights is not None
            packed = await trainers.pack(state.weights, Form())
            return [await trainers.publish(state.weights, Form(), packed, processes.this_machine())]
        except TroubleError as error:
            notice, cure = error.trouble
            if not cure or not isinstance(cure[0], events.Lost):
                raise FaultError(notice.fault) from error
            say(f"Falling back: {notice.fault.cause}", sys.stderr)
            record(cure[0])
