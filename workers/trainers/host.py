"""The trainer actor: holds one rank's snapshots, owns the process that computes, and writes checkpoints."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from health.faults import Fault, FaultError
from health.limits import available_memory
from health.probes import expires
from health.processes import Process
from workers.context import Context
from workers.forking.child import Child, ChildGone
from workers.forking.wire import Activity
from workers.samples import WeightVersion
from workers.shell import Shell
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Checkpoint, Holding, Lesson, Outcome
from workers.trainers.snapshot import FILES, Slot

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_WITH_PEERS = 5.0
_HEADROOM = 2**29


def slots_that_fit(context: Context, available: int, neighbours: int) -> int:
    """With two, the last step's state survives a death during the next. With one, such a death costs a replay."""
    working = 3 * context.facts.weight_bytes if context.device == "cpu" else 0
    return 2 if available / neighbours > 2 * context.facts.snapshot_bytes + working + _HEADROOM else 1


def _setbacks(
    method: Callable[Concatenate["TrainerHost", P], Awaitable[T]],
) -> Callable[Concatenate["TrainerHost", P], Awaitable[T | Fault]]:
    """Returns the faults that are not this rank's own: only the supervisor can tell whose they are."""

    @functools.wraps(method)
    async def wrapper(host: "TrainerHost", /, *args: P.args, **options: P.kwargs) -> T | Fault:
        try:
            return await method(host, *args, **options)
        except FaultError as error:
            if isinstance(error, ChildGone) or error.fault.kind not in ("connection", "checkpoint", "numerical"):
                raise
            return error.fault

    return wrapper


class TrainerHost(Shell):
    def __init__(self, identity: Process, context: Context, address: str, config: TrainerConfig, temperature: float):
        super().__init__(identity, context, address)
        self._config, self._temperature = config, temperature
        self._slots: list[Slot] = []
        self._stamps = itertools.count(1)
        self._child: Child | None = None
        self._starting, self._working, self._saving = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._group: str | None = None
        self._last: tuple[WeightVersion, Lesson, Outcome | None] | None = None
        self._fresh = True

    def activity(self) -> tuple[Activity, Process]:
        for process, child in self.children.items():
            if child.is_busy:
                return "starting" if self._fresh and child.activity != "waiting" else _busy(child.activity), process
        return "starting" if self._starting.locked() else super().activity()[0], self.identity

    async def inherit(self, paths: list[str]) -> None:
        """Takes over the snapshots of the actor before it, which the node's agent has kept open."""
        async with self._starting:
            if not self._slots:
                with contextlib.suppress(FileNotFoundError):  # The agent has died too.
                    starts = range(0, len(paths), len(FILES))
                    self._slots = [Slot(n, self._advance, paths[at : at + len(FILES)]) for n, at in enumerate(starts)]
                await self._drop_harmed()

    async def snapshot_paths(self) -> list[str]:
        return [path for slot in self._slots for path in slot.paths]

    async def start(self, neighbours: int) -> Holding:
        """`neighbours` is the number of ranks on this machine."""
        async with self._starting:
            if not self._slots:
                count = slots_that_fit(self.context, available_memory(), neighbours)
                self._slots = [Slot(number, self._advance) for number in range(count)]
            if self._child is None or self._child.ended.done():
                self._group, self._fresh, rank = None, True, self.identity.index
                args = "workers.trainers.torch_rank:TorchRank", self.context, self._config, self._temperature, rank
                files = [descriptor for slot in self._slots for descriptor in slot.descriptors.values()]
                self._child = await self.spawn("trainer", rank, *args, descriptors=files)
        versions = [slot.version for slot in self._slots if slot.version]
        return Holding(self._group, versions, self._last[0] if self._last else None)

    async def leave(self) -> None:
        """Calls off what it is doing. A process that waits for a peer who will never answer has to go."""
        child, self._group = self._child, None
        assert child is not None
        leaving = asyncio.ensure_future(child.call("leave"))
        while await expires(leaving, _PATIENCE_WITH_PEERS):
            if child.activity == "waiting":
                await child.dismiss()
        with contextlib.suppress(ChildGone):
            await leaving
        async with self._working:
            self._group = self._last = None

    @_setbacks
    async def join(self, group: str) -> None:
        async with self._working:
            await self._call("join", str(self.context.layout.exchange / group), self.address)
            self._group = group

    @_setbacks
    async def load(self, checkpoint: Checkpoint | None) -> WeightVersion:
        """Loads a checkpoint, or with None the pretrained model."""
        async with self._working, self._filling(self._slots[0]) as slot:
            if checkpoint:
                await asyncio.to_thread(slot.load, self.context.layout.checkpoints, checkpoint)
                version = checkpoint.weights
            else:
                await self._call("load_pretrained", slot.number)
                version = WeightVersion(0, await asyncio.to_thread(slot.digest))
            slot.version = version
            return version

    @_setbacks
    async def share(self, version: WeightVersion, root: int) -> None:
        """Every rank gets the state that `root` holds."""
        async with self._working:
            if root == self.identity.index:
                await self._call("broadcast", self._holding(version).number, root)
                return
            # Its own copy, if it has one, is kept in case the root dies half-way.
            async with self._filling(min(self._slots, key=lambda slot: slot.version == version)) as slot:
                await self._call("broadcast", slot.number, root)
                if await asyncio.to_thread(slot.digest) != version.digest:
                    raise FaultError(
                        Fault("checkpoint", f"the weights that rank {root} sent are not the committed ones")
                    )
                slot.version = version

    @_setbacks
    async def train(self, version: WeightVersion, lesson: Lesson) -> Outcome:
        async with self._working:
            if self._last and self._last[:2] == (version, lesson) and self._last[2]:
                return self._last[2]
            source, self._last = self._holding(version), (version, lesson, None)
            metrics, tokens, seconds = await self._call("backward", lesson, source.number, source.stamp)
            async with self._filling(self._slots[source.number - 1]) as slot:
                try:
                    await self._call("step", lesson, slot.number, slot.stamp)
                except FaultError as error:
                    if error.fault.kind == "numerical":  # A finite gradient does not do that to sound state.
                        source.version = None
                    raise
                slot.version = after = WeightVersion(version.steps + 1, await asyncio.to_thread(slot.digest))
            self._last = version, lesson, (outcome := Outcome(after, metrics, tokens, seconds))
            self._fresh &= not tokens
            return outcome

    async def verify(self, version: WeightVersion) -> bool:
        """Whether it holds these weights unharmed. Any harmed snapshot is forgotten."""
        async with self._working:
            await self._drop_harmed()
            return any(slot.version == version for slot in self._slots)

    async def forget(self) -> None:
        async with self._working:
            self._group = self._last = None
            for slot in self._slots:
                async with slot.lock:
                    slot.version = None

    @_setbacks
    async def publish(self, version: WeightVersion, machine: str) -> str:
        """A path from which that machine can read the weights."""
        slot = self._holding(version)
        if machine == self.identity.machine:
            return slot.model_path
        path = self.context.layout.exchange / f"weights-{version.steps}-{version.digest}.safetensors"
        async with slot.lock:
            if not path.exists():
                for older in path.parent.glob("weights-*"):
                    older.unlink(missing_ok=True)
                await asyncio.to_thread(self._holding(version).write_model, path, version)
        return str(path)

    @_setbacks
    async def save(self, version: WeightVersion, name: str) -> Checkpoint | None:
        """Returns None if a later step has overwritten that state."""
        for slot in [slot for slot in self._slots if slot.version == version]:
            async with self._saving, slot.lock:
                if slot.version == version:
                    return await asyncio.to_thread(slot.save, self.context.layout.checkpoints / name, version)
        return None

    async def _drop_harmed(self) -> None:
        for slot in self._slots:
            if (held := slot.version) and await asyncio.to_thread(slot.digest) != held.digest:
                slot.version = self._last = None

    def _holding(self, version: WeightVersion) -> Slot:
        for slot in self._slots:
            if slot.version == version:
                return slot
        self._group = None
        raise FaultError(Fault("checkpoint", f"it no longer holds the state after {version.steps} steps"))

    @contextlib.asynccontextmanager
    async def _filling(self, slot: Slot) -> AsyncIterator[Slot]:
        async with slot.lock:
            slot.version, slot.stamp = None, next(self._stamps)
            yield slot

    async def _call(self, method: str, *args: Any) -> Any:
        assert self._child is not None
        try:
            return await self._child.call(method, *args)
        except FaultError:
            self._group = None
            raise

    def _advance(self) -> None:
        self.progress += 1


def _busy(activity: Activity) -> Activity:
    """A child says what it does only a few times a second."""
    return "working" if activity == "idle" else activity
