"""The embedded engine's HTTP side."""

import asyncio
import contextlib
import hmac
import socket
import threading
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from health import network
from health.limits import spare_descriptors
from workers.context import Context
from workers.engines.config import EngineConfig
from workers.engines.embedded.decoders import make_decoder
from workers.engines.embedded.scheduler import Scheduler, Sequence, WrongWeights
from workers.engines.messages import Abort, Chunk, Health, Request, Update
from workers.forking.inside import owner
from workers.models.weights import prepare_torch, read_config

_MOST_REQUEST_BYTES = 2**26
_RESERVED_DESCRIPTORS = 32


class Server:
    def __init__(self, context: Context, config: EngineConfig) -> None:
        self._context, self._threads = context, config.threads or 1
        # If this thread had a team of its own too, OpenMP would see too few cores, and sleep between operations.
        prepare_torch(context.device, 1, deterministic=context.deterministic)
        decoder = make_decoder(read_config(context.model.folder()), context.device)
        self._vocabulary: int = decoder.model.get_input_embeddings().weight.shape[0]
        self._loop = asyncio.new_event_loop()
        self._scheduler = Scheduler(decoder, config.max_running_requests, self._publish)
        self._sequences: set[Sequence] = set()
        self._updates = 0

    def listen(self, address: str) -> tuple[str, int]:
        """Starts serving. Returns the URL, and how many connections there are descriptors for."""
        listener = network.listen_on(address)
        app = web.Application(middlewares=[self._guard], client_max_size=_MOST_REQUEST_BYTES)
        app.add_routes(
            [
                web.post("/generate", self._generate),
                web.post("/abort", self._abort),
                web.post("/update_weights", self._update_weights),
                web.post("/release", self._release),
                web.get("/health", self._health),
            ]
        )
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        self._loop.run_until_complete(runner.setup())
        self._loop.run_until_complete(web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start())
        for name, work in (("http", self._loop.run_forever), ("scheduler", self._schedule)):
            threading.Thread(target=_vital, args=(work,), name=name, daemon=True).start()
        return network.url_of(address, listener.getsockname()[1]), spare_descriptors(_RESERVED_DESCRIPTORS)

    def _schedule(self) -> None:
        prepare_torch(self._context.device, self._threads, deterministic=self._context.deterministic)
        while True:
            self._scheduler.step()

    def _publish(self, chunks: list[tuple[Sequence, Chunk]]) -> None:
        self._loop.call_soon_threadsafe(lambda: [sequence.deliver(chunk) for sequence, chunk in chunks])

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self._context.secret}".encode()):
            raise web.HTTPUnauthorized(text="This engine serves one run only.")
        try:
            return await handler(request)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=str(error)) from error

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        request = msgspec.json.decode(await http.read(), type=Request)
        if (length := len(request.input_ids) + request.max_new_tokens) > (most := self._context.facts.context_length):
            raise web.HTTPBadRequest(text=f"{length} tokens do not fit the model's context of {most}")
        if (token := max(request.input_ids)) >= self._vocabulary:
            raise web.HTTPBadRequest(text=f"the model has no token {token}")
        if request.weights != self._scheduler.weights:
            raise web.HTTPConflict(text=f"it holds the weights {self._scheduler.weights}, not {request.weights}")
        chunks: asyncio.Queue[Chunk] = asyncio.Queue()
        self._sequences.add(sequence := Sequence(request, chunks.put_nowait))
        self._scheduler.submit(sequence)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(http)
                while not (chunk := await self._next(chunks)).finish:
                    await response.write(msgspec.json.encode(chunk) + b"\n")
                await response.write_eof(msgspec.json.encode(chunk) + b"\n")
        finally:
            sequence.aborted = True
            self._sequences.remove(sequence)
        return response

    async def _next(self, chunks: asyncio.Queue[Chunk]) -> Chunk:
        chunk = Chunk()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._context.health.stall_timeout / 4):
                chunk = await chunks.get()
        while not chunks.empty():
            chunk.extend(chunks.get_nowait())
        return chunk

    async def _abort(self, http: web.Request) -> web.Response:
        abort = msgspec.json.decode(await http.read(), type=Abort)
        doomed = [sequence for sequence in self._sequences if sequence.request.id == abort.id]
        for sequence in doomed:
            sequence.aborted = True
        return web.json_response({"aborted": len(doomed)})

    async def _update_weights(self, http: web.Request) -> web.Response:
        update = msgspec.json.decode(await http.read(), type=Update)
        self._updates += 1
        try:
            await asyncio.wrap_future(self._scheduler.update(update))
        except WrongWeights as error:
            raise web.HTTPUnprocessableEntity(text=str(error)) from error
        finally:
            self._updates -= 1
        return web.json_response({"weights": update.weights})

    async def _release(self, _: web.Request) -> web.Response:
        await asyncio.wrap_future(self._scheduler.update(None))
        return web.json_response({})

    async def _health(self, _: web.Request) -> web.Response:
        health = Health(self._scheduler.weights, len(self._sequences) + self._updates, self._scheduler.progress)
        return web.json_response(body=msgspec.json.encode(health))


def _vital(work: Callable[[], None]) -> None:
    """Half a server would look alive and serve nothing."""
    try:
        work()
    except BaseException as error:
        owner.die(error)
