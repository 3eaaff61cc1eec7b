"""The HTTP client of one engine."""

from collections.abc import AsyncGenerator

import httpx
import msgspec
from httpx_aiohttp import AiohttpTransport

from workers.engines.messages import Chunk, Health, Request, Update

CONNECT_TIMEOUT = 3.0
_CHUNKS = msgspec.json.Decoder(Chunk)


class EngineError(Exception):
    """The engine answered, but not with what was asked for."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text[:300]}")
        self.status, self.text = status, text


class EngineClient:
    def __init__(self, url: str, secret: str, silence: float | None = None, *, keep_alive: bool = True) -> None:
        # httpx's own pool costs CPU time that grows with the square of the connections in it.
        transport = AiohttpTransport(limits=httpx.Limits(max_connections=None), verify=False)
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {secret}"} | ({} if keep_alive else {"Connection": "close"}),
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT, read=silence),
            transport=transport,
            trust_env=False,  # A proxy must see neither the secret nor the samples.
        )

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Closing the stream aborts the request."""
        async with self._http.stream("POST", "/generate", content=msgspec.json.encode(request)) as response:
            await _check(response)
            finish = None
            async for line in response.aiter_lines():
                if (chunk := _CHUNKS.decode(line)).finish == "abort":
                    break
                finish = chunk.finish
                yield chunk
            if finish is None:
                raise EngineError(response.status_code, "the stream was cut short")

    async def update_weights(self, update: Update) -> None:
        await _check(await self._http.post("/update_weights", content=msgspec.json.encode(update)))

    async def health(self) -> Health:
        await _check(response := await self._http.get("/health"))
        return msgspec.json.decode(response.content, type=Health)

    async def close(self) -> None:
        await self._http.aclose()


async def _check(response: httpx.Response) -> None:
    if response.status_code != 200:
        await response.aread()
        raise EngineError(response.status_code, response.text)


FAILURES = (httpx.TransportError, EngineError, msgspec.DecodeError)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}".removesuffix(": ")
