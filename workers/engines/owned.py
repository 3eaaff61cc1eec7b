"""The actor of an SGLang or vLLM server that the run starts, and may kill."""

import asyncio
import collections
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import psutil
from msgspec import structs

from health import network, processes
from health.faults import Fault
from health.limits import spare_descriptors
from health.probes import TICK, expires
from health.processes import Process
from workers.context import Context
from workers.engines.client import FAILURES
from workers.engines.config import KEY_VARIABLE, EngineConfig
from workers.engines.dialect import Dialect, Launch, client_class
from workers.engines.foreign import ForeignHost
from workers.engines.messages import Endpoint, Terms
from workers.forking.child import Child, ChildFailed
from workers.forking.wire import Activity, Spec
from workers.layout import scratch_of

_RESERVED_DESCRIPTORS = 128
_QUIET = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}


class OwnedHost(ForeignHost):
    def __init__(self, identity: Process, context: Context, address: str, terms: Terms) -> None:
        super().__init__(identity, context, address, terms)
        self._child: Child | None = None
        self._parts: dict[int, Process] = {}
        self._minding: asyncio.Task[None] | None = None

    def roster(self) -> list[Process]:
        return [self.identity, *(self._parts.values() if self.children else ()), *self.children]

    def activity(self) -> tuple[Activity, Process]:
        """Once it has started, each request to it has a deadline of its own."""
        starting = self._lock.locked() and not (self._child and self._child.started)
        return ("starting" if starting else "idle"), next(iter(self.children), self.identity)

    async def is_up(self) -> bool:
        return self._child is not None and self._child.started and not self._child.ended.done()

    async def start(self, config: EngineConfig) -> tuple[Endpoint, str | None]:
        """The server, and the digest of the weights that it holds."""
        async with self._lock:
            if not await self.is_up():
                await self._launch(config)
            return self._endpoint, self._weights

    async def end(self, doomed: list[Process], reason: Fault) -> None:
        """A part goes with its server."""
        whole = list(self.children) if set(doomed) & set(self._parts.values()) else []
        await super().end(whole + doomed, reason)

    async def _launch(self, config: EngineConfig) -> None:
        context, dialect = self.context, client_class(config.backend)
        assert issubclass(dialect, Dialect)
        self._withdraw()
        self._config, self._parts, self._asleep, self._synced_once = config, {}, False, False
        model = await asyncio.to_thread(context.model.folder)
        with network.listen_on(self.address) as probe:
            port = probe.getsockname()[1]
        scratch = Path(tempfile.mkdtemp(prefix=f"{scratch_of(context.launch)}-"))
        launch = Launch(
            config, model, context.device, self.address, port, scratch, context.deterministic, self._terms.colocated
        )
        arguments, needed = dialect.command(launch)
        python = config.python or sys.executable
        command = tuple(map(str, [python, "-P", *arguments, *config.args]))
        env = self._environment(launch, python) | needed
        log = str(context.layout.log("engine", self.identity.index))
        spec = Spec("engine", self.identity.index, "", log, env, str(scratch), command=command)
        self._child = child = self.adopt(await Child.start(spec, None))
        url, room = network.url_of(self.address, port), spare_descriptors(_RESERVED_DESCRIPTORS)
        self._endpoint = Endpoint(child.process, url, room, config.backend, config.tensor_parallel_size)
        self._client = client = dialect(url, context.secret, keep_alive=False)
        self._minding = asyncio.create_task(self._mind(child, client))
        while not child.started:
            await asyncio.wait([child.ended], timeout=TICK / 2)
            child.check()
            with contextlib.suppress(*FAILURES, RuntimeError):  # The client is closed when the server dies.
                await client.version()
                await client.check_generation()
                self._find_parts(child, client)
                child.started = True

    def _environment(self, launch: Launch, python: str) -> dict[str, str]:
        # Its parts are known by their titles, which setproctitle cannot set once the first variable has been changed.
        env = {"SLIME_RUN_ENGINE": str(self.identity.index), **os.environ, **_QUIET}
        env |= network.collective_environment(self.address)
        env |= {KEY_VARIABLE: self.context.secret, "TMPDIR": str(launch.scratch)}
        env["OMP_NUM_THREADS"] = str(launch.config.threads or 1)
        env["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])  # It builds kernels with ninja.
        env["no_proxy"] = ",".join(filter(None, [self.address, env.get("no_proxy", env.get("NO_PROXY"))]))
        return env

    async def _mind(self, child: Child, client: Dialect) -> None:
        """A server may outlive its scheduler, and go on answering."""
        while await expires(child.ended, TICK):
            if not child.started:
                self._find_parts(child, client)
            elif lost := next((part for part in self._parts.values() if not part.is_alive()), None):
                await expires(child.ended, TICK)  # For its last words to reach the log.
                fault = child.diagnose(None)
                child.condemn(structs.replace(fault, cause=f"it has lost its {lost.role}: {fault.cause}"))
        if child is self._child:
            self._withdraw()
        await client.close()

    def _find_parts(self, child: Child, client: Dialect) -> None:
        counts, self._parts = collections.Counter[str](), {}
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(child.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    title = " ".join(process.cmdline())
                    for role in (role for start, role in client.PARTS.items() if title.startswith(start)):
                        index = self.identity.index + self._config.count * counts[role]
                        self._parts[process.pid] = processes.identify(role, index, process.pid, foreign=True)
                        counts[role] += 1

    def _on_healthy(self) -> None:
        assert self._child is not None
        self._child.forgive()

    async def _fail(self, fault: Fault) -> NoReturn:
        child = self._child
        assert child is not None
        if fault.kind == "hang":  # It is killed only after its stacks have been read.
            raise ChildFailed(fault, child.process)
        if not all(part.is_alive() for part in self._parts.values()):
            await asyncio.wait([child.ended])
        await child.blame(fault)
