"""The engines as one: starting them, and seeing to it that those in service hold the committed weights."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from msgspec import structs

from health.faults import Fault
from health.probes import TICK, ticks
from orchestrator import folder
from orchestrator.trainers import Trainers
from orchestrator.troubles import Trouble, TroubleError
from orchestrator.worker import Worker
from workers.context import Context
from workers.engines.config import EngineConfig
from workers.engines.messages import Endpoint, Update
from workers.samples import WeightVersion
from workers.shell import Notice
from workers.trainers.messages import Packed

_FOR_A_DEATH_TO_SHOW = 2.0


class Engines:
    def __init__(self, actors: Sequence[Worker], config: EngineConfig, context: Context, trainers: Trainers) -> None:
        self.form = config.form(context.device)
        self._actors, self._config, self._context, self._trainers = actors, config, context, trainers
        self._serving: dict[Worker, tuple[Endpoint, str | None]] = {}

    @property
    def endpoints(self) -> list[Endpoint]:
        return [endpoint for endpoint, _ in self._serving.values()]

    def hold(self, weights: WeightVersion | None) -> bool:
        return weights is not None and all(held == weights.digest for _, held in self._serving.values())

    async def are_up(self) -> bool:
        await asyncio.gather(*(actor.hosted.wait() for actor in self._actors))
        return len(await self._those_up()) == len(self._actors)

    async def start(self) -> None:
        await self._start(self._actors)

    async def muster(self, *, all_of_them: bool, on_none: Callable[[], Awaitable[None]]) -> None:
        """Settles which ones serve the next rollout. One is enough, if the others would take long."""
        for _ in range(ticks(patience := self._context.health.capacity_timeout)):
            ready = [] if all_of_them or not self.form.foreign else await self._those_up()
            self._serving = await self._start(ready or self._actors)
            if self._serving:
                return
            await on_none()
            await asyncio.sleep(TICK)
        advice = "Bring one back, or raise health.capacity_timeout."
        fault = Fault(
            "engine", f"none of engine.urls has been in service for {patience:g} s", "", advice, False, "engine"
        )
        raise TroubleError(Trouble(Notice(fault, self._actors[0].identity)))

    async def rest(self) -> None:
        await asyncio.gather(*(actor.call("rest") for actor in self._actors))

    async def load(self, weights: WeightVersion, packed: Packed) -> None:
        if self._config.weight_sync == "collective":
            await self._broadcast(weights)
        await asyncio.gather(*(self._load(actor, weights, packed) for actor in self._serving))

    async def _those_up(self) -> list[Worker]:
        hosted = [actor for actor in self._actors if actor.hosted.is_set()]
        answers = await asyncio.gather(*(actor.call("is_up") for actor in hosted))
        return [actor for actor, up in zip(hosted, answers, strict=True) if up]

    async def _start(self, actors: Sequence[Worker]) -> dict[Worker, tuple[Endpoint, str | None]]:
        """Someone else's server may be out of service, and is then left out."""
        answers = await asyncio.gather(*(actor.call("start", self._config) for actor in actors))
        return {actor: answer for actor, answer in zip(actors, answers, strict=True) if answer}

    async def _broadcast(self, weights: WeightVersion) -> None:
        stale = await asyncio.gather(*(actor.call("open", weights.digest) for actor in self._serving))
        opened = [endpoint for endpoint, needs in zip(self.endpoints, stale, strict=True) if needs]
        if opened and (fault := await self._trainers.broadcast(weights, opened)):
            await asyncio.sleep(_FOR_A_DEATH_TO_SHOW)  # If one side has died, that is the incident, and ends this.
            raise TroubleError(
                Trouble(Notice(structs.replace(fault.of(opened[0].process), role="engine"), opened[0].process))
            )

    async def _load(self, actor: Worker, weights: WeightVersion, packed: Packed) -> None:
        path, endpoint = None, self._serving[actor][0]
        if self._config.weight_sync == "file":
            machine = "" if endpoint.external else actor.identity.machine
            path = await self._trainers.publish(weights, self.form, packed, machine)
        if fault := await actor.call("load", Update(path, weights.digest, packed.checksum, packed.probe)):
            await self._trainers.verify(weights, fault)
            folder.remove(self._context.layout.exchange.glob("weights-*"))
            server = endpoint.process
            raise TroubleError(Trouble(Notice(structs.replace(fault, kind="engine").of(server), server)))
