"""What the HTTP clients of all engines have in common."""

import abc
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import httpx
import msgspec

from workers.engines.messages import Chunk, Request
from workers.engines.transport import Transport

REFUSED, WRONG_WEIGHTS = 400, 409
_JSON = {"Content-Type": "application/json"}


class EngineError(Exception):
    """The engine answered, but not with what was asked for."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text[:300]}")
        self.status, self.text = status, text


class Client(abc.ABC):
    def __init__(self, url: str, secret: str, silence: float | None = None, *, keep_alive: bool = True) -> None:
        self._transport = Transport(verify=url.startswith("https"))
        self._templates: dict[str, httpx.Request] = {}
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {secret}"} | ({} if keep_alive else {"Connection": "close"}),
            timeout=httpx.Timeout(None, read=silence),
            transport=self._transport,
            trust_env=False,  # A proxy must see neither the secret nor the samples.
        )

    @abc.abstractmethod
    def _encode(self, request: Request) -> tuple[str, object]:
        """The route, and the body."""

    @abc.abstractmethod
    def _decode(self, data: str, request: Request, count: int) -> Chunk:
        """`count` tokens have come before this event."""

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Closing the stream aborts the request."""
        async with contextlib.aclosing(await self._stream(*self._encode(request))) as response:
            await _check(response)
            finish, count, last = None, 0, None
            async for line in response.aiter_lines():
                if (data := line.removeprefix("data: ")).startswith("{") and finish is None:
                    if (chunk := self._decode(data, request, count)).finish == "abort":
                        break
                    count, last = count + len(chunk.tokens), chunk.tokens[-1] if chunk.tokens else last
                    if last in request.stop_tokens:  # In the last place, SGLang 0.5 calls that "length".
                        chunk.finish = chunk.finish and "stop"
                    finish = chunk.finish
                    if finish == "length" and count < request.max_new_tokens:
                        raise EngineError(REFUSED, f"its context or its KV cache ends after {count} new tokens")
                    yield chunk
            if finish is None:
                raise EngineError(response.status_code, "the stream was cut short")

    async def confirm(self, request: Request) -> None:  # noqa: B027
        """For a stream that was closed early. Raises if other weights may have served it."""

    async def close(self) -> None:
        await self._http.aclose()

    async def _stream(self, route: str, body: object) -> httpx.Response:
        """Straight to the transport: the client's cookies, redirects and URL parsing would double its cost."""
        if (like := self._templates.get(route)) is None:
            like = self._templates[route] = self._http.build_request("POST", route, headers=_JSON)
            for needless in ("Accept", "Accept-Encoding", "User-Agent", "Content-Length"):
                del like.headers[needless]
        content = msgspec.json.encode(body)
        request = httpx.Request("POST", like.url, headers=like.headers, content=content, extensions=like.extensions)
        return await self._transport.handle_async_request(request)

    async def _get(self, route: str) -> Any:
        return await _answer(await self._http.get(route))

    async def _post(self, route: str, body: object = None) -> Any:
        return await _answer(await self._http.post(route, content=msgspec.json.encode(body or {}), headers=_JSON))


async def _answer(response: httpx.Response) -> Any:
    await _check(response)
    answer = msgspec.json.decode(response.content) if "json" in response.headers.get("Content-Type", "") else None
    if isinstance(answer, dict) and answer.get("success") is False:
        raise EngineError(response.status_code, response.text)
    return answer


async def _check(response: httpx.Response) -> None:
    if response.status_code != 200:
        await response.aread()
        raise EngineError(response.status_code, response.text)


FAILURES = (httpx.TransportError, EngineError, msgspec.DecodeError)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}".removesuffix(": ")
