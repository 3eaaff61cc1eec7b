"""httpx on aiohttp's connections, since its own pool costs CPU time that grows with the square of its size."""

import errno
import socket
from typing import Any

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

_IDLE_SECONDS = 3  # uvicorn closes an idle connection after 5 s.


class Transport(AiohttpTransport):
    """The kernel times each connect, at 3 to 7 s. A timer in a client that is starved would blame the server."""

    def get_client(self) -> aiohttp.ClientSession:
        pool = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self.ssl_context, socket_factory=_impatient_socket
        )
        return aiohttp.ClientSession(connector=pool, cookie_jar=aiohttp.DummyCookieJar())

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except httpx.ConnectError as error:
            if getattr(error.__cause__, "errno", None) == errno.ETIMEDOUT:
                raise httpx.ConnectTimeout(str(error)) from error
            raise


def _impatient_socket(address: tuple[Any, ...]) -> socket.socket:
    (end := socket.socket(*address[:3])).setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, 1)
    return end
