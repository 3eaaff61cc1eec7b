"""Runs inside vLLM, whose own key leaves its control routes open. So it imports nothing of slime-run."""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any


class Guard:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['SLIME_RUN_ENGINE_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(offered, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This engine serves one run only."})
