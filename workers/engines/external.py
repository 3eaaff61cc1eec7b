"""The actor of a server that someone else runs. It is taken out of service and admitted again, and never killed."""

import asyncio
from typing import NoReturn

from msgspec import structs

from health.faults import Fault, FaultError
from health.probes import expires
from health.processes import Process
from workers.context import Context
from workers.engines.client import FAILURES, EngineError, describe
from workers.engines.config import KEY_VARIABLE, EngineConfig
from workers.engines.dialect import Dialect, client_class
from workers.engines.foreign import PROBE_INTERVAL, ForeignHost
from workers.engines.messages import Endpoint, Terms
from workers.forking.wire import Activity
from workers.shell import Notice, first_error

_UNKNOWN_CONNECTIONS = 2**16
_MISFITS = {
    401: f"Put its key in {KEY_VARIABLE}.",
    403: f"Start SGLang with the same --api-key and --admin-api-key, and put that in {KEY_VARIABLE}.",
    404: "Check engine.backend. vLLM has its control routes only with VLLM_SERVER_DEV_MODE=1.",
}


class _OutOfService(FaultError):
    pass


class ExternalHost(ForeignHost):
    def __init__(self, identity: Process, context: Context, address: str, terms: Terms) -> None:
        super().__init__(identity, context, address, terms)
        self._admitting: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()

    def activity(self) -> tuple[Activity, Process]:
        return "idle", self.identity

    async def is_up(self) -> bool:
        return self._admitting is not None and self._admitting.done()

    async def start(self, config: EngineConfig) -> tuple[Endpoint, str | None] | None:
        """None while it is out of service."""
        async with self._lock:
            if self._admitting is None:
                url, dialect = config.urls[self.identity.index], client_class(config.backend)
                assert issubclass(dialect, Dialect)
                self._config, self._client = config, dialect(url, self.context.secret, keep_alive=False)
                ranks = config.tensor_parallel_size
                self._endpoint = Endpoint(
                    self.identity, url, _UNKNOWN_CONNECTIONS, config.backend, ranks, external=True
                )
                self._admitting = asyncio.create_task(self._admit())
            await self._tried.wait()
            return (self._endpoint, self._weights) if await self.is_up() else None

    def report(self, error: BaseException) -> None:
        if not isinstance(first_error(error), _OutOfService):
            super().report(error)

    async def _fail(self, fault: Fault) -> NoReturn:
        self._take_out(fault)
        self._admitting = asyncio.create_task(self._admit())
        raise _OutOfService(fault)

    def _take_out(self, fault: Fault) -> None:
        cause = f"at {self._endpoint.url}, {fault.cause}"
        fault = structs.replace(fault.of(self.identity), role="engine", cause=cause, node="")
        self.post(Notice(fault, self.identity, needs="take out of service"))

    async def _admit(self) -> None:
        """Ends when the server generates again. An update that was cut off may have left it paused."""
        while fault := await self._try():
            if not self._tried.is_set() or not fault.retryable:
                self._take_out(fault)
            self._tried.set()
            await asyncio.sleep(PROBE_INTERVAL)
        self._synced_once = False
        self._tried.set()

    async def _try(self) -> Fault | None:
        async def revive() -> Fault | None:
            await self._client.version()
            if misfit := await self._client.misfit():
                return Fault("startup", misfit, retryable=False)
            await self._client.pause()
            await self._client.resume()
            await self._client.check_generation()
            return None

        trying = asyncio.create_task(revive())
        try:
            if await expires(trying, self.context.health.stall_timeout):
                return Fault("hang", "it does not answer")
            return trying.result()
        except FAILURES as error:
            advice = _MISFITS.get(error.status, "") if isinstance(error, EngineError) else ""
            return Fault("startup" if advice else "connection", describe(error), advice=advice, retryable=not advice)
        finally:
            trying.cancel()
