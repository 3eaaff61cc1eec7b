"""The launcher's way into Ray: a head of its own or someone else's, and a driver."""

import asyncio
import contextlib
import os
import secrets
from pathlib import Path
from typing import Any

from msgspec import structs

from health import network, processes
from health.config import HealthConfig
from health.diagnosis import log_tail, of_exit
from health.faults import Fault, Refusal
from health.probes import stalls
from health.processes import Process
from orchestrator.placement import Node
from orchestrator.ray_environment import for_a_driver, private_environment
from workers.forking.child import Child, ChildFailed
from workers.forking.wire import Spec
from workers.layout import Layout, scratch_of
from workers.records import checksum


class Cluster:
    def __init__(self, launch: str, address: str | None, layout: Layout, health: HealthConfig) -> None:
        self.is_ours = address is None
        self.nodes: list[Node] = []
        self.scratch = None if address else scratch_of(launch)
        self._address, self._layout, self._health = address or "", layout, health
        self._env = for_a_driver() if address else private_environment(secrets.token_hex(32))
        self._namespace = f"slime-run-{checksum([os.fsencode(layout.root.resolve())])[:16]}"
        self._head: Child | None = None
        self._servers: list[Process] = []
        self._driver: Child | None = None
        self._connected = False

    @property
    def processes(self) -> list[Process]:
        """Causes come before their effects."""
        return [*self._servers, *(child.process for child in (self._head, self._driver) if child and child.started)]

    async def connect(self) -> None:
        """Starts whatever is not running."""
        if self._connected:
            return
        await self.drop_driver()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._start_driver())
            if self.scratch and not self._servers:
                tasks.create_task(self._start_head(self.scratch))
        self._address, self.nodes = await self.ask("connect", self._address, self._namespace)
        self._connected = True

    async def ask(self, method: str, *args: Any, patience: float = 0) -> Any:
        assert self._driver is not None
        return await self._call(self._driver, patience + self._health.stall_timeout, method, *args)

    async def autopsy(self) -> Fault | None:
        with contextlib.suppress(TimeoutError, ChildFailed):
            return await asyncio.wait_for(self.ask("autopsy"), 3) if self._connected else None
        return None

    async def head_answers(self) -> bool:
        return self.is_ours or await network.answers(self._address)

    async def require_head(self) -> None:
        if not await self.head_answers():
            raise Refusal(f"No Ray head answers at {self._address}. Start it, or leave --address out.")

    async def explain(self, process: Process) -> Fault:
        """Why one of `processes` has gone."""
        for child in (self._head, self._driver):
            if child and child.process == process:
                return await asyncio.shield(child.ended)
        name = "gcs_server" if process.role == "ray_head" else process.role
        return of_exit(None, log_tail(Path(self.scratch or "", "session_latest", "logs", f"{name}.err"))).of(process)

    async def drop_driver(self) -> None:
        driver, self._driver, self._connected = self._driver, None, False
        if driver:
            await driver.dismiss()

    async def drop_all(self) -> None:
        head, self._head, servers, self._servers = self._head, None, self._servers, []
        await asyncio.gather(self.drop_driver(), *([head.dismiss()] if head else []))
        await asyncio.to_thread(processes.kill, servers)

    async def close(self, seconds: float) -> None:
        """Leaves no actor of the run on someone else's cluster, if that can be done in the time."""
        if not self.is_ours and self.nodes and await self.head_answers():
            with contextlib.suppress(TimeoutError, ChildFailed, ExceptionGroup):
                async with asyncio.timeout(seconds):
                    await self.connect()
                    await self.ask("sweep", None)
        await self.drop_all()

    async def _start_driver(self) -> None:
        spec = Spec("driver", 0, "orchestrator.driver:Driver", str(self._layout.log("driver")), self._env)
        self._driver = await Child.start(spec, None)
        await self._call(self._driver, self._health.startup_timeout, "__init__")

    async def _start_head(self, scratch: str) -> None:
        if self._head:
            await self._head.dismiss()
        Path(scratch).mkdir(mode=0o700, exist_ok=True)
        spec = Spec(
            "ray_starter", 0, "orchestrator.ray_head:Head", str(self._layout.log("ray_head")), self._env, scratch
        )
        self._head = await Child.start(spec, None)
        try:
            await self._call(self._head, self._health.stall_timeout, "__init__", scratch)
        except ChildFailed as error:  # Such as a port lost to a race: Ray's errors do not tell which will last.
            raise ChildFailed(structs.replace(error.fault, retryable=True), error.process) from error
        self._address, self._servers = await self._head.call("describe")

    async def _call(self, child: Child, seconds: float, method: str, *args: Any) -> Any:
        asking = asyncio.ensure_future(child.call(method, *args))
        try:
            if await stalls(asking, seconds):
                child.condemn(Fault("hang", f"stuck: Ray has not answered it for {seconds:g} s"))
            return await asking
        finally:
            asking.cancel()
