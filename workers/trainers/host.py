"""The trainer actor: holds one rank's snapshots, owns the process that computes, and writes checkpoints."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from health.faults import Fault, FaultError
from health.limits import available_memory
from health.probes import expires
from health.processes import Process
from workers.context import Context
from workers.engines.messages import Endpoint
from workers.forking.child import Child, ChildGone
from workers.forking.wire import Activity
from workers.records import is_intact
from workers.samples import WeightVersion
from workers.shell import Shell
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Checkpoint, Form, Holding, Lesson, Outcome, Packed, Sums, digest_of
from workers.trainers.snapshot import FILES_A_SLOT, Label, MemoryFile, Slot

if TYPE_CHECKING:
    from workers.engines.broadcaster import Broadcaster

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_WITH_PEERS = 5.0
_HEADROOM = 2**29


def slots_that_fit(context: Context, config: TrainerConfig, available: int, neighbours: int) -> int:
    """With two, the last step's state survives a death during the next. With one, such a death costs a replay."""
    copies = (3 if context.device == "cpu" else 0) + (config.kl_loss_coef > 0) / config.shards
    working = copies * context.facts.weight_bytes
    outbox = context.facts.weight_bytes * config.sharded / neighbours
    snapshots = 2 * context.facts.snapshot_bytes / config.shards
    return 2 if available / neighbours > snapshots + working + outbox + _HEADROOM else 1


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
        self._outbox = MemoryFile("outbox", self._advance)
        self._packed: tuple[WeightVersion, str | None, Packed] | None = None
        """What the outbox holds, and the group that put it there."""
        self._broadcaster: Broadcaster | None = None

    def roster(self) -> list[Process]:
        return [self.identity, *sorted(self.children, key=lambda process: process.role == "trainer")]

    def activity(self) -> tuple[Activity, Process]:
        if self._broadcaster and self._broadcaster.is_busy:  # It has a deadline of its own.
            return "idle", self.identity
        for process, child in self.children.items():
            if child.is_busy:
                return "starting" if self._fresh and child.activity != "waiting" else _busy(child.activity), process
        return "starting" if self._starting.locked() else super().activity()[0], self.identity

    async def inherit(self, paths: list[str]) -> None:
        """Takes over the snapshots of the actor before it, which the node's agent has kept open."""
        async with self._starting:
            if not self._slots:
                with contextlib.suppress(FileNotFoundError):  # The agent has died too.
                    starts = range(0, len(paths), FILES_A_SLOT)
                    self._slots = [Slot(n, self._advance, paths[at : at + FILES_A_SLOT]) for n, at in enumerate(starts)]
                await self._drop_harmed()

    async def snapshot_paths(self) -> list[str]:
        return [path for slot in self._slots for path in slot.paths]

    async def start(self, neighbours: int) -> Holding:
        """`neighbours` is the number of ranks on this machine."""
        async with self._starting:
            if not self._slots:
                count = slots_that_fit(self.context, self._config, available_memory(), neighbours)
                self._slots = [Slot(number, self._advance) for number in range(count)]
            if self._child is None or self._child.ended.done():
                self._group, self._fresh, rank = None, True, self.identity.index
                args = self._config.rank_class, self.context, self._config, self._temperature, rank
                files = [self._outbox.descriptor, *(each for slot in self._slots for each in slot.descriptors)]
                self._child = await self.spawn("trainer", rank, *args, descriptors=files)
        versions = [slot.version for slot in self._slots if slot.version]
        return Holding(self._group, versions, self._last[0] if self._last else None)

    async def leave(self) -> None:
        """Calls off what it is doing. A process that waits for a peer who will never answer has to go."""
        child, self._group = self._child, None
        assert child is not None
        leaving, seen = asyncio.ensure_future(child.call("leave")), child.progress
        while await expires(leaving, _PATIENCE_WITH_PEERS):
            # A sharded rank also waits inside its library, where it cannot say so.
            if child.activity == "waiting" or (self._config.sharded and seen == (seen := child.progress)):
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

    async def release(self) -> None:
        """Frees its GPU for an engine."""
        async with self._working:
            if self._child and not self._child.ended.done():
                await self._call("release")

    @_setbacks
    async def check(self, checkpoint: Checkpoint) -> None:
        """The ranks share out the reading of its files."""
        files = list((checkpoint.files("model") | checkpoint.files("optimizer")).items())
        for name, expected in files[self.identity.index :: self._config.world_size]:
            path = self.context.layout.checkpoints / checkpoint.name / name
            if not await asyncio.to_thread(is_intact, path, expected, self._advance):
                raise FaultError(Fault("checkpoint", f"{path} is damaged or missing"))

    @_setbacks
    async def load(self, checkpoint: Checkpoint | None) -> WeightVersion:
        """Loads its part of a checkpoint of any layout, or with None of the pretrained model."""
        async with self._working, self._filling(self._slots[0]) as slot:
            if checkpoint:
                folder = self.context.layout.checkpoints / checkpoint.name
                files = checkpoint.files("model"), checkpoint.files("optimizer")
                await self._call("load_files", slot.number, *([str(folder / name) for name in part] for part in files))
            else:
                await self._call("load_pretrained", slot.number)
            return await self._seal(slot, checkpoint.weights.steps if checkpoint else 0)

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
                if await self._seal(slot, version.steps) != version:
                    raise FaultError(
                        Fault("checkpoint", f"the weights that rank {root} sent are not the committed ones")
                    )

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
                        source.label = None
                    raise
                after = await self._seal(slot, version.steps + 1)
            self._last = version, lesson, (outcome := Outcome(after, metrics, tokens, seconds))
            self._fresh &= not tokens
            return outcome

    async def verify(self, version: WeightVersion) -> bool:
        """Whether it holds these weights unharmed. Any harmed snapshot is forgotten."""
        async with self._working:
            self._packed = None
            await self._drop_harmed()
            return any(slot.version == version for slot in self._slots)

    async def forget(self) -> None:
        async with self._working:
            self._group = self._last = self._packed = None
            for slot in self._slots:
                async with slot.lock:
                    slot.label = None

    @_setbacks
    async def pack(self, version: WeightVersion, form: Form) -> Packed:
        """Puts the whole model in one file, unless a snapshot is that file already. Rank 0's answer counts."""
        slot = self._holding(version)
        if self._config.needs_no_packing(form):
            return Packed(version.digest, [])
        async with self._working:
            if self._packed is None or self._packed[:2] != (version, self._group):
                self._packed = None
                probe = await self._call("pack", form, slot.number, slot.stamp)
                await self._drop_harmed()  # Or the file's own checksum would vouch for harmed weights.
                self._holding(version)
                checksum = await asyncio.to_thread(self._outbox.checksum) if self.identity.index == 0 else ""
                self._packed = version, self._group, Packed(checksum, probe)
            return self._packed[2]

    async def packed(self, version: WeightVersion, form: Form) -> Packed | None:
        if not any(slot.version == version for slot in self._slots):
            return None
        if self._config.needs_no_packing(form):
            return Packed(version.digest, [])
        return self._packed[2] if self._packed and self._packed[0] == version else None

    @_setbacks
    async def publish(self, version: WeightVersion, form: Form, checksum: str, machine: str) -> str:
        """A path from which that machine can read the packed weights."""
        slot = self._holding(version)
        file = slot.model if self._config.needs_no_packing(form) else self._outbox
        if machine == self.identity.machine:
            return file.path
        path = self.context.layout.exchange / f"weights-{version.steps}-{checksum}.safetensors"
        async with slot.lock:
            if not path.exists():
                for older in path.parent.glob("weights-*"):
                    older.unlink(missing_ok=True)
                with self._trusting(self._holding(version)):
                    await asyncio.to_thread(file.write, path, checksum)
        return str(path)

    async def broadcast(self, version: WeightVersion, engines: list[Endpoint]) -> Fault | None:
        """Sends the packed weights to engines that are open for them."""
        from workers.engines.broadcaster import Broadcaster  # Its HTTP libraries would slow every restart.

        self._broadcaster = self._broadcaster or Broadcaster(self)
        async with self._working:
            assert self._packed and self._packed[0] == version
            return await self._broadcaster.send(self._outbox.path, engines)

    @_setbacks
    async def save(self, version: WeightVersion, name: str) -> Sums | None:
        """Returns None if a later step has overwritten that state."""
        folder = self.context.layout.checkpoints / name
        for slot in [slot for slot in self._slots if slot.version == version]:
            async with self._saving, slot.lock:
                if slot.version == version:
                    with self._trusting(slot):
                        return await asyncio.to_thread(slot.save, folder, self.identity.index, self._config.shards)
        return None

    async def _drop_harmed(self) -> None:
        for slot in self._slots:
            if (label := slot.label) and await asyncio.to_thread(slot.model.checksum) != label.checksum:
                slot.label = self._last = None

    async def _seal(self, slot: Slot, steps: int) -> WeightVersion:
        """Names what the slot now holds. The digest of sharded weights is made of every rank's."""
        own = await asyncio.to_thread(slot.model.checksum)
        version = WeightVersion(steps, digest_of(await self._call("everyones", own) if self._config.sharded else [own]))
        slot.label = Label(version, own)
        return version

    @contextlib.contextmanager
    def _trusting(self, slot: Slot) -> Iterator[None]:
        try:
            yield
        except FaultError:
            slot.label = self._packed = None
            raise

    def _holding(self, version: WeightVersion) -> Slot:
        for slot in self._slots:
            if slot.version == version:
                return slot
        self._group = None
        raise FaultError(Fault("checkpoint", f"it no longer holds the state after {version.steps} steps"))

    @contextlib.asynccontextmanager
    async def _filling(self, slot: Slot) -> AsyncIterator[Slot]:
        async with slot.lock:
            slot.label, slot.stamp = None, next(self._stamps)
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
