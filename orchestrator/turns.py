"""Who has the GPUs, when engines and trainer ranks share them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

Side = Literal["engines", "trainers"]


class Turns:
    def __init__(self, shared: bool, vacate: dict[Side, Callable[[], Awaitable[None]]]) -> None:
        """After a fault nobody knows who has them, so the first turn also begins with the other side making room."""
        self.shared, self._vacate = shared, vacate
        self.holder: Side | None = None
        self._had = {side: asyncio.Event() for side in vacate}

    async def give(self, side: Side) -> None:
        if self.shared and self.holder != side:
            await self._vacate["trainers" if side == "engines" else "engines"]()
            self.holder = side
            self._had[side].set()

    async def wait_for(self, side: Side) -> None:
        """For a side's first turn. The loop awaits what waits here before it gives the GPUs to the other."""
        if self.shared:
            await self._had[side].wait()
