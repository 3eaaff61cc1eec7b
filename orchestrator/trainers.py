"""The trainer ranks as one: bringing them to the committed step from the nearest source, and stepping them together."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn, Protocol

from msgspec import structs

from health.faults import Fault
from health.processes import Process
from orchestrator import events, folder
from orchestrator.events import Event
from orchestrator.state import State
from orchestrator.troubles import Trouble, TroubleError
from workers.engines.messages import Endpoint
from workers.layout import Layout
from workers.samples import WeightVersion
from workers.shell import Notice
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Checkpoint, Form, Holding, Lesson, Outcome, Packed, Sums, digest_of


class Rank(Protocol):
    processes: list[Process]

    async def call(self, method: str, *args: Any) -> Any: ...


class Trainers:
    def __init__(
        self,
        ranks: Sequence[Rank],
        config: TrainerConfig,
        layout: Layout,
        state: Callable[[], State],
        record: Callable[..., None],
    ) -> None:
        self._ranks, self._config, self._layout, self._state, self._record = ranks, config, layout, state, record

    async def restore(self, turn: Callable[[], Awaitable[object]] | None = None) -> None:
        """Leaves ranks that are whole alone, even in the middle of a step. Others wait for their `turn` on the GPUs."""
        if await self._are_whole():
            return
        if turn:
            await turn()
        await self._all("leave")
        holdings = await self._start()
        folder.remove(self._layout.exchange.glob("group-*"))
        await self._all("join", f"group-{secrets.token_hex(8)}")
        version = await self._from_memory(holdings) or await self._from_disk()
        if missing := self._state().steps_after(version.steps):
            self._record(events.Replaying(len(missing)))
        for step in missing:
            version = (await self.train(version, step.lesson))[0].weights
        if version != self._state().weights:
            self._record(events.Replayed(version))

    async def train(self, version: WeightVersion, lesson: Lesson) -> list[Outcome]:
        outcomes: list[Outcome | Fault] = await asyncio.gather(*(r.call("train", version, lesson) for r in self._ranks))
        if setback := _first_cause(self._ranks, outcomes):
            await self._explain(*setback, version)
        done = [outcome for outcome in outcomes if isinstance(outcome, Outcome)]
        if len({outcome.weights for outcome in done}) > 1:
            await self._all("forget")
            self._raise(self._ranks[0], Fault("numerical", "the ranks' weights differ after a step"), roll_back=True)
        return done

    async def release(self) -> None:
        if not await self._are_whole():
            await self._all("leave")
        await self._all("release")

    async def pack(self, version: WeightVersion, form: Form) -> Packed:
        return (await self._all("pack", version, form))[0]

    async def packed(self, version: WeightVersion, form: Form) -> Packed | None:
        """What has been packed already, which takes no GPU."""
        return await self._ranks[0].call("packed", version, form)

    async def publish(self, version: WeightVersion, form: Form, packed: Packed, machine: str) -> str:
        holders = self._ranks if self._config.needs_no_packing(form) else self._ranks[:1]
        rank = min(holders, key=lambda rank: rank.processes[0].machine != machine)
        if isinstance(path := await rank.call("publish", version, form, packed.checksum, machine), Fault):
            self._raise(rank, path, roll_back=True)
        return str(path)

    async def broadcast(self, version: WeightVersion, engines: list[Endpoint]) -> Fault | None:
        return await self._ranks[0].call("broadcast", version, engines)

    async def verify(self, version: WeightVersion, fault: Fault) -> None:
        """Rolls back, giving `fault` as the symptom, if the state in any rank's memory has been harmed."""
        for rank, sound in zip(self._ranks, await self._all("verify", version), strict=True):
            if not sound:
                self._raise(rank, structs.replace(fault, cause=f"{fault.cause}; its state is tainted"), roll_back=True)

    async def save(self, version: WeightVersion, name: str) -> events.Saved | None:
        sums: list[Sums] = await self._all("save", version, name, ranks=self._ranks[: self._config.shards])
        if not all(sums):
            return None
        optimizer = digest_of([each.optimizer for each in sums])
        return events.Saved(Checkpoint(name, version, optimizer, tuple(sums) if len(sums) > 1 else ()))

    async def _are_whole(self) -> bool:
        holdings, want = await self._start(), self._state().weights
        groups = {holding.group for holding in holdings}
        in_one_group = len(groups) == 1 and None not in groups
        return want is not None and in_one_group and all(want in self._usable(holding) for holding in holdings)

    def _usable(self, holding: Holding) -> list[WeightVersion | None]:
        return [*holding.versions, *([holding.stepping_from] if self._state().batch else [])]

    async def _start(self) -> list[Holding]:
        machines = [rank.processes[0].machine for rank in self._ranks]
        return await asyncio.gather(
            *(r.call("start", machines.count(m)) for r, m in zip(self._ranks, machines, strict=True))
        )

    async def _from_memory(self, holdings: list[Holding]) -> WeightVersion | None:
        state = self._state()
        committed = {step.weights for step in state.history} | {
            state.pretrained if state.replays_from_pretrained else None
        }
        held = [version for holding in holdings for version in holding.versions if version in committed]
        if self._config.sharded:  # No rank can stand in for another.
            held = [version for version in held if all(version in holding.versions for holding in holdings)]
        if not held or (version := max(held, key=lambda version: version.steps)).steps < state.saved_steps:
            return None
        holders = [version in holding.versions for holding in holdings]
        if not all(holders):
            await self._all("share", version, holders.index(True))
        return version

    async def _from_disk(self) -> WeightVersion:
        state = self._state()
        if state.checkpoints:
            checkpoint = state.checkpoints[-1]
            await self._all("check", checkpoint, cure=events.Lost(checkpoint.name))
            if len(versions := set(await self._all("load", checkpoint))) > 1:
                self._raise(self._ranks[0], Fault("checkpoint", "the ranks read it differently"), roll_back=True)
            return versions.pop()
        if not state.replays_from_pretrained:
            advice = "Restore a checkpoint from a backup, or start over on purpose with `slime-run resume --from 0`."
            self._raise(self._ranks[0], Fault("checkpoint", "no whole checkpoint is left", "", advice, retryable=False))
        loaded: list[WeightVersion] = await self._all("load", None)
        if state.pretrained is None and len(set(loaded)) == 1:
            self._record(events.Loaded(loaded[0]))
        elif set(loaded) != {state.pretrained}:
            cause, advice = "the model's weights are not those that the run began with", "Put the original model back."
            self._raise(self._ranks[0], Fault("checkpoint", cause, "", advice, retryable=False))
        return loaded[0]

    async def _explain(self, rank: Rank, fault: Fault, version: WeightVersion) -> NoReturn:
        """Every rank has answered, so none died: what remains is the state, the batch, or the network."""
        if fault.kind != "connection":
            await self.verify(version, fault)
        if fault.kind == "checkpoint":  # The state is sound, so it is the stored batch: generate it again.
            self._raise(rank, fault, events.Rewound(version.steps), roll_back=True)
        self._raise(rank, fault)

    async def _all(self, method: str, *args: Any, cure: Event | None = None, ranks: Sequence[Rank] = ()) -> list[Any]:
        answers = await asyncio.gather(*(rank.call(method, *args) for rank in ranks or self._ranks))
        if setback := _first_cause(ranks or self._ranks, answers):
            self._raise(*setback, *([cure] if cure else []), roll_back=setback[1].kind == "checkpoint")
        return answers

    def _raise(self, rank: Rank, fault: Fault, *cure: Event, roll_back: bool = False) -> NoReturn:
        process = rank.processes[-1]
        fault = structs.replace(fault.of(process), role="trainer")
        raise TroubleError(Trouble(Notice(fault, process, needs="roll back" if roll_back else None), cure))


def _first_cause(ranks: Sequence[Rank], answers: Sequence[object]) -> tuple[Rank, Fault] | None:
    """One rank's fault breaks the others' connections."""
    faults = [(rank, fault) for rank, fault in zip(ranks, answers, strict=True) if isinstance(fault, Fault)]
    return min(faults, key=lambda pair: pair[1].kind == "connection", default=None)
