"""The embedded engine's actor: owns one server, gives it weights, and probes it without pause."""

import asyncio

from health.faults import Fault
from health.probes import TICK, ticks
from health.processes import Process
from workers.context import Context
from workers.engines.client import FAILURES, EngineError, describe
from workers.engines.config import EngineConfig
from workers.engines.embedded.client import EmbeddedClient
from workers.engines.messages import Endpoint, Terms, Update
from workers.forking.child import Child
from workers.forking.wire import Activity
from workers.shell import Shell

_WRONG_WEIGHTS = 422


class _Server:
    def __init__(self, child: Child, endpoint: Endpoint, secret: str) -> None:
        self.child, self.endpoint = child, endpoint
        # Each probe makes a new connection, as a new client would have to.
        self.client = EmbeddedClient(endpoint.url, secret, keep_alive=False)
        self.weights: str | None = None
        self.probing: asyncio.Task[None] | None = None


class EmbeddedHost(Shell):
    def __init__(self, identity: Process, context: Context, address: str, _: Terms) -> None:
        super().__init__(identity, context, address)
        self._server: _Server | None = None
        self._lock = asyncio.Lock()

    def activity(self) -> tuple[Activity, Process]:
        if self._server and not self._server.child.ended.done():
            return "working", self._server.child.process  # If only at answering probes.
        return ("starting" if self._lock.locked() else "idle"), next(iter(self.children), self.identity)

    async def is_up(self) -> bool:
        return self._server is not None and not self._server.child.ended.done()

    async def start(self, config: EngineConfig) -> tuple[Endpoint, str | None]:
        """The server, and the digest of the weights that it holds."""
        async with self._lock:
            if self._server is None or not await self.is_up():
                target = "workers.engines.embedded.server:Server"
                child = await self.spawn(
                    "engine", self.identity.index, target, self.context, config, python=config.python
                )
                endpoint = Endpoint(child.process, *await child.call("listen", self.address))
                self._server = server = _Server(child, endpoint, self.context.secret)
                server.probing = asyncio.create_task(self._probe(server))
            return self._server.endpoint, self._server.weights

    async def load(self, update: Update) -> Fault | None:
        """Returns a fault if the file did not hold the weights that it should."""
        async with self._lock:
            server = self._server
            assert server is not None
            server.child.check()
            if server.weights != update.weights:
                server.weights = None
                try:
                    await server.client.update_weights(update)
                except FAILURES as error:
                    if isinstance(error, EngineError) and error.status == _WRONG_WEIGHTS:
                        return Fault("checkpoint", error.text)
                    await server.child.blame(Fault("connection", f"sending it weights failed: {describe(error)}"))
                server.weights = update.weights
            return None

    async def rest(self) -> None:
        """Frees its GPU for the trainer."""
        async with self._lock:
            if (server := self._server) and await self.is_up():
                server.weights = None
                try:
                    await server.client.rest()
                except FAILURES as error:
                    await server.child.blame(Fault("connection", f"freeing its memory failed: {describe(error)}"))

    async def _probe(self, server: _Server) -> None:
        probing = asyncio.create_task(self._probe_forever(server))
        await asyncio.wait([server.child.ended])
        probing.cancel()
        await server.client.close()

    async def _probe_forever(self, server: _Server) -> None:
        """An unanswered probe is a lack of progress, which has its own deadline. A refused one is worse."""
        loop, failed_ticks, seen = asyncio.get_running_loop(), 0, -1
        while failed_ticks < ticks(self.context.health.frozen_timeout):
            await asyncio.sleep(TICK)
            began = loop.time()
            try:
                health = await server.client.health()
            except FAILURES as error:
                failed_ticks += min(ticks(loop.time() - began), 3)
                cause = f"it fails a direct probe: {describe(error)}"
            else:
                self.progress += health.pending == 0 or health.progress != seen
                failed_ticks, seen = 0, health.progress
        server.child.condemn(Fault("engine", cause, advice="The engine's log is in the run folder, under logs/."))
