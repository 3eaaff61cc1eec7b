"""Weights for SGLang by a collective. After a failure the sender is killed, which frees the engines that wait."""

import asyncio
import itertools
from collections.abc import Awaitable

from health.faults import Fault, FaultError
from health.probes import TICK, expires, stalls
from workers.engines.client import FAILURES, describe
from workers.engines.messages import Endpoint
from workers.engines.sglang import SGLang
from workers.forking.child import Child
from workers.shell import Shell


class Broadcaster:
    def __init__(self, shell: Shell) -> None:
        self.is_busy = False
        self._shell, self._context = shell, shell.context
        self._sender: Child | None = None
        self._members: list[Endpoint] = []

    async def send(self, path: str, engines: list[Endpoint]) -> Fault | None:
        clients, self.is_busy = [SGLang(engine.url, self._context.secret) for engine in engines], True
        try:
            if self._sender is None or self._sender.ended.done() or self._members != engines:
                await self._form_group(engines, clients)
            assert self._sender is not None
            for number, bucket in enumerate(await self._sender.call("plan", path)):
                await self._together(self._sender.call("send", number), *(each.receive(bucket) for each in clients))
            return None
        except (*FAILURES, FaultError) as error:
            if self._sender:  # If it is dying, that is a fault of its own.
                await expires(self._sender.ended, TICK)
            await self._hang_up()
            return Fault("connection", f"the broadcast of the weights broke: {describe(error)}")
        finally:
            self.is_busy = False
            await asyncio.gather(*(client.close() for client in clients))

    async def _form_group(self, engines: list[Endpoint], clients: list[SGLang]) -> None:
        await self._hang_up()
        device, address = self._context.device, self._shell.address
        *firsts, size = itertools.accumulate((engine.ranks for engine in engines), initial=1)
        self._sender = await self._shell.spawn("sender", 0, "workers.engines.sender:Sender", device, address, size)
        port, backend = await self._sender.call("port"), "nccl" if device == "cuda" else "gloo"
        joins = [
            client.join(address, port, first, size, backend) for client, first in zip(clients, firsts, strict=True)
        ]
        await self._together(self._sender.call("join", backend), *joins)
        self._members = engines

    async def _together(self, *sides: Awaitable[object]) -> None:
        tasks = [asyncio.ensure_future(side) for side in sides]
        try:
            if await stalls(both := asyncio.gather(*tasks), seconds := self._context.health.stall_timeout):
                both.cancel()
                raise FaultError(Fault("hang", f"it has made no progress for {seconds:g} s"))
            both.result()
            self._shell.progress += 1
        finally:
            for task in tasks:
                task.cancel()

    async def _hang_up(self) -> None:
        self._members = []
        if self._sender and not self._sender.ended.done():
            await self._sender.dismiss()
