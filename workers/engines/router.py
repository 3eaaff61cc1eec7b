"""Sending each request to an engine that works, however often that takes, and saying which ones did not."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator

import tenacity
from msgspec import structs

from health import totals
from health.diagnosis import of_exception
from health.faults import Fault, FaultError
from health.limits import spare_descriptors
from health.probes import TICK, StallWatch
from workers.context import Context
from workers.engines.client import FAILURES, WRONG_WEIGHTS, Client, EngineError, describe
from workers.engines.dialect import client_class
from workers.engines.messages import Chunk, Endpoint, Request
from workers.engines.stops import Stops
from workers.shell import Notice, Shell

_REST = 1.0
"""Seconds for which an engine that failed is passed over, if another works."""
_QUIET = 5.0
"""Seconds for which further failures of an engine count as the same incident."""
_FAILED_ROUNDS = 12
"""One request's failures on one engine before the supervisor is asked to act: about ten seconds of backing off."""
_RESERVED_DESCRIPTORS = 48


class _Route:
    """The way to one engine."""

    def __init__(self, endpoint: Endpoint, context: Context) -> None:
        # The embedded engine keeps every stream alive. In the others, a request waits its turn in silence.
        silence = context.health.stall_timeout if endpoint.backend == "embedded" else None
        self.endpoint = endpoint
        self.client: Client = client_class(endpoint.backend)(endpoint.url, context.secret, silence)
        self.chunks = 0
        self.listening = asyncio.create_task(self._listen(context.health.startup_timeout))
        self.load: collections.Counter[int] = collections.Counter()
        self.in_flight: set[asyncio.Timeout] = set()
        self.failed_at = self.reported_at = self.escalated_at = float("-inf")
        self.unreported: Notice | None = None

    def hang_up(self) -> None:
        for deadline in self.in_flight:
            if not deadline.expired():
                deadline.reschedule(0)

    async def _listen(self, seconds: float) -> None:
        """If none of its streams says anything for so long, their connections have been lost without a reset."""
        watch = StallWatch(seconds)
        while True:
            await asyncio.sleep(TICK)
            if watch.tick(self.chunks, busy=bool(self.in_flight)):
                watch.reset()
                self.hang_up()


class Router:
    def __init__(self, shell: Shell, max_concurrency: int) -> None:
        self._shell, self._max_concurrency = shell, max_concurrency
        self._routes: dict[Endpoint, _Route] = {}
        self._room: asyncio.Semaphore | None = None
        self._rerouted = asyncio.Event()

    async def route(self, endpoints: list[Endpoint], clients: int, reserve: int) -> None:
        """From now on, uses these engines, which `clients` routers share. Leaves `reserve` descriptors unused."""
        if self._room is None and endpoints:
            # Every engine may be left with a full set of idle connections.
            own = spare_descriptors(_RESERVED_DESCRIPTORS + reserve) // len(endpoints)
            theirs = min(endpoint.connections for endpoint in endpoints) // clients
            self._room = asyncio.Semaphore(max(1, min(self._max_concurrency, own, theirs)))
        if list(self._routes) == endpoints:
            return
        context, old = self._shell.context, self._routes
        self._routes = {
            endpoint: old.pop(endpoint) if endpoint in old else _Route(endpoint, context) for endpoint in endpoints
        }
        self._rerouted.set()
        self._rerouted = asyncio.Event()
        for route in old.values():
            route.listening.cancel()
            route.hang_up()  # A lost node sends no reset.
        for route in old.values():
            while route.in_flight:
                await asyncio.sleep(0)
            await route.client.close()

    async def generate(self, request: Request, affinity: int, stops: Stops | None = None) -> Chunk:
        """Requests with the same `affinity` share a prompt, and go to the same engine when that costs nothing."""
        assert self._room is not None
        result, failures = Chunk(), collections.Counter[Endpoint]()
        async with self._room:
            async for attempt in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type((*FAILURES, TimeoutError)),
                wait=tenacity.wait_exponential(0.02, max=1.5),
                sleep=self._back_off,
            ):
                with attempt:
                    # A prefill rounds differently from decoding, so only a fresh start gives the same bits.
                    if self._shell.context.deterministic:
                        result = Chunk()
                    elif result.tokens and result.tokens[-1] in request.stop_tokens:  # Cut just before its last word.
                        result.finish = "stop"
                    elif len(result.tokens) == request.max_new_tokens:
                        result.finish = "length"
                    if result.finish is None:
                        await self._continue(self._choose(request, affinity), request, result, failures, stops)
        return result

    def _choose(self, request: Request, affinity: int) -> _Route:
        if not (routes := list(self._routes.values())):
            raise TimeoutError("no engine is in service")
        turn, rested = affinity % len(routes), time.monotonic() - _REST
        return min(routes[turn:] + routes[:turn], key=lambda r: (max(r.failed_at, rested), r.load[request.lane]))

    async def _back_off(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._rerouted.wait(), seconds)

    async def _continue(
        self,
        route: _Route,
        request: Request,
        result: Chunk,
        failures: collections.Counter[Endpoint],
        stops: Stops | None,
    ) -> None:
        began, kept = time.monotonic(), len(result.tokens)
        rest = structs.replace(
            request,
            input_ids=request.input_ids + result.tokens,
            max_new_tokens=request.max_new_tokens - len(result.tokens),
            eager=stops is not None or not self._shell.context.deterministic,
        )
        if stops:
            stops.reset()
        try:
            async with self._use(route, request), contextlib.aclosing(route.client.generate(rest)) as chunks:
                async for chunk in chunks:
                    route.chunks += 1
                    self._shell.progress += len(chunk.tokens)
                    totals.add(self._shell.totals, "tokens", len(chunk.tokens))
                    result.extend(chunk)
                    if stops and (end := stops.find(result.tokens)):
                        tokens, log_probs = result.tokens[:end], result.log_probs[:end]
                        del result.tokens[kept:], result.log_probs[kept:]  # They count only once confirmed.
                        result.finish = None
                        await chunks.aclose()
                        await route.client.confirm(request)
                        result.tokens, result.log_probs, result.finish = tokens, log_probs, "stop"
        except (*FAILURES, TimeoutError) as error:
            status = error.status if isinstance(error, EngineError) else None
            totals.add(self._shell.totals, f"errors/{route.endpoint.process.index}")
            # Some servers say only at the end which weights served, and someone else's may have restarted.
            if result.finish is None and (status == WRONG_WEIGHTS or route.endpoint.external):
                del result.tokens[kept:], result.log_probs[kept:]
            if isinstance(error, TimeoutError):
                raise
            if status in (400, 413):
                raise FaultError(Fault("sample", f"the engine refused the prompt: {error}")) from error
            failures[route.endpoint] += 1
            # The death of someone else's server shows only in its probes, which must have had their say by then.
            rounds = _FAILED_ROUNDS * (5 if route.endpoint.external else 1)
            self._note_failure(route, error, persistent=failures[route.endpoint] % rounds == 0)
            raise
        totals.observe(self._shell.totals, "latency", time.monotonic() - began)
        totals.add(self._shell.totals, f"errors/{route.endpoint.process.index}", 0)
        # Only now is it known that the engine lives. Had it died, its death would be the incident.
        if route.unreported and began > route.failed_at:
            self._shell.post(route.unreported)
            route.unreported, route.reported_at = None, time.monotonic()

    @contextlib.asynccontextmanager
    async def _use(self, route: _Route, request: Request) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as deadline:
            route.in_flight.add(deadline)
            route.load[request.lane] += 1
            try:
                yield
            finally:
                route.in_flight.remove(deadline)
                route.load[request.lane] -= 1

    def _note_failure(self, route: _Route, error: Exception, *, persistent: bool) -> None:
        route.failed_at = now = time.monotonic()
        complain = route.unreported is None and now > route.reported_at + _QUIET
        escalate = persistent and now > route.escalated_at + _QUIET
        if not (complain or escalate):
            return
        engine, own, known = route.endpoint.process, self._shell.identity, of_exception(error)
        cause, advice = f"a request to engine {engine.index} failed: {describe(error)}", known.advice
        unreachable = known.kind == "descriptors" or type(error).__name__.startswith("Connect")
        fault = Fault("connection" if unreachable else "engine", cause, known.evidence, advice).of(engine)
        if known.kind == "descriptors":
            fault = known.of(own)
        if complain:
            route.unreported = Notice(fault, engine, "retry", witness_of=engine)
        if escalate:
            # An engine's own actor probes it. If it is still in service, the way there is what is broken.
            culprit, route.escalated_at = own if unreachable else engine, now
            kind = "descriptors" if fault.kind == "descriptors" else "engine"
            self._shell.post(Notice(structs.replace(fault, kind=kind).of(culprit), culprit, witness_of=engine))
