"""Children of one kind, lent out one at a time. More are forked while callers wait and more would help."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from health.limits import available_memory, cores
from health.processes import is_runnable, resident_bytes
from workers.forking.child import Child
from workers.shell import Shell

_PATIENCE = 0.1


class Pool:
    def __init__(self, shell: Shell, role: str, indices: range, target: str, *args: Any) -> None:
        self._shell, self._role, self._indices, self._recipe = shell, role, indices, (target, *args)
        self._members: dict[int, Child] = {}
        self._idle: list[Child] = []
        self._waiters: collections.deque[asyncio.Future[Child]] = collections.deque()
        self._forking = asyncio.Lock()
        self._growing: asyncio.Task[None] | None = None
        self._cores = cores()

    async def start(self) -> None:
        """Sees to it that there is at least one."""
        async with self._forking:
            if not self._alive():
                await self._add()

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Child]:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._lend()
        self.replenish()
        try:
            yield await waiter
        finally:
            if not waiter.cancelled():
                self._idle.append(waiter.result())
                self._lend()

    def replenish(self) -> None:
        if self._growing is None or self._growing.done():
            self._growing = asyncio.create_task(self._grow())

    def _alive(self) -> list[Child]:
        self._members = {index: child for index, child in self._members.items() if not child.ended.done()}
        return list(self._members.values())

    def _lend(self) -> None:
        while self._idle and self._waiters:
            if self._waiters[0].cancelled():
                self._waiters.popleft()
            elif not (child := self._idle.pop()).ended.done():
                self._waiters.popleft().set_result(child)

    async def _grow(self) -> None:
        while self._waiters or not self._alive():
            try:
                await self.start()
                await asyncio.sleep(_PATIENCE)
                async with self._forking:
                    if self._waiters and self._would_help():
                        await self._add()
            except Exception as error:
                self._shell.report(error)
                await asyncio.sleep(1)

    def _would_help(self) -> bool:
        """Only while a core is free, as when those that there are wait for a judge's answer."""
        members = self._alive()
        if not members or len(members) >= len(self._indices):
            return not members
        computing = sum(is_runnable(child.process.pid) for child in members)
        return computing < self._cores and available_memory() > 4 * resident_bytes(members[0].process.pid)

    async def _add(self) -> None:
        index = next(index for index in self._indices if index not in self._members)
        self._members[index] = child = await self._shell.spawn(self._role, index, *self._recipe)
        self._idle.append(child)
        self._lend()
