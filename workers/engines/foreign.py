"""An engine actor for another maker's server. It believes no reply of success: it checks what the server then does."""

import abc
import asyncio
import contextlib
import math
import shutil
import statistics
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import NoReturn, TypeVar

from health.diagnosis import of_hang
from health.faults import Fault, FaultError
from health.limits import share_of_a_core
from health.probes import TICK, StallWatch, ticks
from health.processes import Process
from workers.context import Context
from workers.engines.client import FAILURES, EngineError, describe
from workers.engines.config import EngineConfig
from workers.engines.dialect import NO_WEIGHTS, Dialect, check_version
from workers.engines.messages import Endpoint, Request, Terms, Update
from workers.records import is_intact
from workers.shell import Shell

T = TypeVar("T")

PROBE_INTERVAL = 2.0
_EXACT_DIFF, _ROUNDED_DIFF = 0.005, 0.3
_UNAVAILABLE = 503


class ForeignHost(Shell, abc.ABC):
    _config: EngineConfig
    _client: Dialect
    _endpoint: Endpoint

    def __init__(self, identity: Process, context: Context, address: str, terms: Terms) -> None:
        super().__init__(identity, context, address)
        self._terms, self._lock = terms, asyncio.Lock()
        self._weights: str | None = None
        self._asleep = self._synced_once = False
        self._probing: asyncio.Task[None] | None = None
        self._control, self._generation = (StallWatch(context.health.stall_timeout) for _ in range(2))

    @abc.abstractmethod
    async def is_up(self) -> bool: ...

    @abc.abstractmethod
    async def _fail(self, fault: Fault) -> NoReturn:
        """The server is of no use as it is."""

    async def open(self, weights: str) -> bool:
        """Makes it ready for a broadcast, unless it holds those weights."""
        async with self._lock:
            if self._weights != weights:
                async with self._controlling("preparing it for weights"):
                    await self._clear()
                    await self._patiently(self._client.expect_broadcast())
            return self._weights != weights

    async def load(self, update: Update) -> Fault | None:
        """Returns a fault if the file did not hold the weights that it should."""
        async with self._lock:
            if self._weights == update.weights:
                return None
            # A damaged file crashes some servers, and others load a part of it and report success.
            if update.path and not await asyncio.to_thread(is_intact, Path(update.path), update.checksum):
                return Fault("checkpoint", f"the weights in {update.path} are not those that were packed")
            async with self._controlling("sending it weights"):
                if update.path:
                    await self._clear()
                    await self._load_file(update.path, update.checksum)
                await self._patiently(self._client.resume())
                self._compare(await self._patiently(self._client.score(list(self.context.facts.probe))), update.probe)
                await self._patiently(self._client.label(update.weights))
                check_version({await self._patiently(self._client.version())}, update.weights)
                if self.context.deterministic and not self._synced_once:
                    await self._patiently(self._check_seeds(update.weights))
            self._weights, self._synced_once = update.weights, True
            self._probing = asyncio.create_task(self._probe_forever())
            return None

    async def rest(self) -> None:
        """Frees its GPUs for the trainer."""
        async with self._lock:
            if await self.is_up() and not self._asleep:
                async with self._controlling("freeing its memory"):
                    await self._patiently(self._client.pause())
                    await self._patiently(self._client.sleep())
                    self._asleep = True

    def _withdraw(self) -> None:
        self._weights = None
        if self._probing and self._probing is not asyncio.current_task():
            self._probing.cancel()  # A paused server fails its probes, and a sleeping one dies of them.

    @contextlib.asynccontextmanager
    async def _controlling(self, doing: str) -> AsyncIterator[None]:
        self._withdraw()
        try:
            yield
        except FAILURES as error:
            await self._fail(Fault("engine", f"{doing} failed: {describe(error)}"))
        except FaultError as error:
            await self._fail(error.fault)

    async def _clear(self) -> None:
        await self._patiently(self._client.pause())
        if self._asleep:
            await self._patiently(self._client.wake())
            self._asleep = False
            await self._patiently(self._client.pause())
        await self._patiently(self._client.label(NO_WEIGHTS))
        if self._config.scramble:
            await self._patiently(self._client.scramble())

    async def _load_file(self, path: str, checksum: str) -> None:
        """Servers load folders."""
        exchange, prefix = self.context.layout.exchange, f"engine-{self.identity.index}-"
        for older in exchange.glob(f"{prefix}*"):
            shutil.rmtree(older, ignore_errors=True)
        (folder := exchange / f"{prefix}{checksum}").mkdir()
        (folder / "model.safetensors").symlink_to(path)
        shutil.copyfile(Path(self.context.model.folder(), "config.json"), folder / "config.json")
        await self._patiently(self._client.load(folder))

    def _compare(self, served: list[float], expected: list[float]) -> None:
        config = self._config
        rounded = self._terms.rounds or config.urls or config.dtype_on(self.context.device) != "float32"
        most = config.max_log_prob_diff or (_ROUNDED_DIFF if rounded else _EXACT_DIFF)
        pairs = zip(served, expected, strict=False)
        diff = statistics.fmean(abs(a - b) if a is not None else math.inf for a, b in pairs)
        if not diff <= most or len(served) != len(expected):
            cause = f"it does not hold the weights that it was sent: its log-probabilities are off by {diff:.3g}"
            advice = "If it quantizes the model, raise engine.max_log_prob_diff. See also engine.scramble."
            raise FaultError(Fault("engine", f"{cause}, and {most:g} is allowed", advice=advice))

    async def _check_seeds(self, weights: str) -> None:
        request = Request("", weights, list(self.context.facts.probe), 8, temperature=2.0, seed=1)
        first, second = [[t async for chunk in self._client.generate(request) for t in chunk.tokens] for _ in range(2)]
        if first != second:
            advice = (
                "Set deterministic: false. SGLang 0.5 heeds them only with --enable-deterministic-inference, on GPUs."
            )
            raise FaultError(Fault("startup", "it ignores the seeds of requests", advice=advice, retryable=False))

    async def _patiently(self, work: Awaitable[T], watch: StallWatch | None = None) -> T:
        """Raises a hang if the server takes far longer than it ever has."""
        task, watch = asyncio.ensure_future(work), watch or self._control
        loose = None if self._synced_once else self.context.health.startup_timeout
        try:
            while not watch.tick(task, busy=True, loose=loose, share=share_of_a_core()):
                if (await asyncio.wait([task], timeout=TICK))[0]:
                    return task.result()
        finally:
            task.cancel()
        fault = of_hang("stuck: it has made no progress", watch.seconds)
        watch.reset()
        raise FaultError(fault)

    async def _probe_forever(self) -> None:
        try:
            try:
                while True:
                    await asyncio.sleep(PROBE_INTERVAL)
                    await self._patiently(self._until_it_generates(), self._generation)
                    self._on_healthy()
            except FaultError as error:
                self._withdraw()
                await self._fail(error.fault)
        except FaultError as error:
            self.report(error)

    def _on_healthy(self) -> None:
        self.progress += 1

    async def _until_it_generates(self) -> None:
        """A 503 is a lack of progress, which has its own deadline. A refused probe is worse."""
        loop, failed_ticks = asyncio.get_running_loop(), 0
        while failed_ticks < ticks(self.context.health.frozen_timeout):
            began = loop.time()
            try:
                if (held := await self._client.version()) != self._weights:
                    raise FaultError(Fault("engine", f"it holds the weights {held}, not those that it was sent"))
                return await self._client.check_generation()
            except FAILURES as error:
                if not (isinstance(error, EngineError) and error.status == _UNAVAILABLE):
                    failed_ticks += min(ticks(loop.time() - began), 3)
                cause = f"it fails a direct probe: {describe(error)}"
            await asyncio.sleep(TICK)
        raise FaultError(Fault("engine", cause))
