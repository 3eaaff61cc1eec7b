"""The embedded engine's client."""

import msgspec

from workers.engines.client import Client
from workers.engines.messages import Chunk, Health, Request, Update

_CHUNKS = msgspec.json.Decoder(Chunk)


class EmbeddedClient(Client):
    def _encode(self, request: Request) -> tuple[str, object]:
        return "/generate", request

    def _decode(self, data: str, request: Request, count: int) -> Chunk:
        return _CHUNKS.decode(data)

    async def update_weights(self, update: Update) -> None:
        await self._post("/update_weights", update)

    async def rest(self) -> None:
        await self._post("/release")

    async def health(self) -> Health:
        return msgspec.convert(await self._get("/health"), Health)
