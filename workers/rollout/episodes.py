"""Playing episodes in generator processes. Samples share those; one that may have harmed its process goes on alone."""

import asyncio
import collections
import contextlib
import itertools
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from health.faults import Fault
from health.limits import share_of_a_core
from health.probes import TICK, expires, ticks
from workers.engines.messages import Chunk
from workers.forking import wire
from workers.forking.child import Child, ChildFailed, ChildGone
from workers.patience import Patience
from workers.records import checksum
from workers.rollout.generator import Episode
from workers.rollout.messages import RolloutSetup
from workers.rollout.sampler import Sampling
from workers.samples import Completion
from workers.shell import Shell

Respond = Callable[[list[int], Sampling, int], Awaitable[Chunk]]
"""From tokens, settings and a salt for the seed."""

MOST_ALONE = 16
_MOST_MISHAPS = 3
_TO_GIVE_UP = 5.0


class _Line:
    """The way to one generator process."""

    def __init__(self, child: Child, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.child, self._writer = child, writer
        self.listeners: dict[int, Callable[[str, Any], None]] = {}
        self._life = asyncio.gather(self._listen(reader), self._serve())

    def send(self, *message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(message))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while message := await wire.read(reader):
            if listener := self.listeners.get(message[0]):
                listener(*message[1:])

    async def _serve(self) -> None:
        with contextlib.suppress(ChildFailed):
            await self.child.call("serve")
        if not self.child.ended.done():
            self.child.condemn(Fault("crash", "its event loop was stopped"))
        self._writer.close()


class _Play:
    """One sample, over all of its tries."""

    def __init__(self, episode: Episode, respond: Respond) -> None:
        self.episode, self.alone, self.mishaps = episode, False, 0
        self.answers: dict[int, asyncio.Future[Chunk]] = {}
        """By salt. A later try that asks the same is not generated for again."""
        self._respond = respond

    def ask(self, tokens: list[int], sampling: Sampling, asked: collections.Counter[str]) -> asyncio.Future[Chunk]:
        """The seed depends on the request and on how often it has been made, and not on its place among others."""
        asked[request := checksum([msgspec.json.encode([tokens, sampling])])] += 1
        if (salt := int(checksum([f"{request}/{asked[request]}".encode()]), 16)) not in self.answers:
            self.answers[salt] = asyncio.ensure_future(self._respond(tokens, sampling, salt))
        return self.answers[salt]


class Episodes:
    def __init__(self, shell: Shell, setup: RolloutSetup) -> None:
        self._shell, self._setup, self._config = shell, setup, setup.training.rollout
        self._patience, self._keys = Patience(shell, setup.training.reward), itertools.count()
        self._shared: dict[int, _Line] = {}
        self._forking = collections.defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._cells: asyncio.Queue[int] = asyncio.Queue()
        for number in range(MOST_ALONE):
            self._cells.put_nowait(self._config.generate_processes + number)

    async def start(self) -> None:
        if self._config.custom_generate_function:
            await asyncio.gather(*map(self._shared_line, range(self._config.generate_processes)))

    async def play(self, episode: Episode, respond: Respond) -> Completion:
        play = _Play(episode, respond)
        try:
            return await self._patience.insist(f"generating sample {episode.sample.index}", lambda: self._try(play))
        finally:
            for answer in play.answers.values():
                answer.cancel()

    async def _try(self, play: _Play) -> Completion:
        while True:
            async with self._line_for(play) as line:
                if completion := await self._follow(play, line):
                    return completion

    async def _follow(self, play: _Play, line: _Line) -> Completion | None:
        """None if it failed in a way that may be a neighbour's doing."""
        key, asked, shared = next(self._keys), collections.Counter[str](), not play.alone
        end: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        waiting, idle, gone = 0, 0.0, asyncio.get_running_loop().create_future()

        def deliver(number: int, answer: asyncio.Future[Chunk]) -> None:
            nonlocal waiting, idle
            waiting, idle = waiting - 1, 0
            if not answer.cancelled() and (error := answer.exception()) is None:
                line.send("answer", number, answer.result())
            elif not answer.cancelled() and error and not end.done():
                end.set_result(error)

        def hear(kind: str, value: Any) -> None:
            nonlocal waiting
            if kind != "ask":
                gone.set_result(None)
                if not end.done():
                    end.set_result(value)
            elif not end.done():
                waiting += 1
                play.ask(value[1], value[2], asked).add_done_callback(lambda answer: deliver(value[0], answer))

        line.listeners[key] = hear
        line.send("begin", key, play.episode)
        try:
            while not end.done() and not line.child.ended.done() and idle < ticks(self._config.tool_timeout):
                await asyncio.wait([end, line.child.ended], timeout=TICK, return_when=asyncio.FIRST_COMPLETED)
                idle = 0 if waiting else idle + share_of_a_core()
            if end.done():
                if isinstance(outcome := end.result(), Completion):
                    return outcome
                raise ChildFailed(outcome, line.child.process) if isinstance(outcome, Fault) else outcome
            end.cancel()
            if line.child.ended.done():
                error: ChildFailed = ChildGone(line.child.ended.result(), line.child.process)
            else:
                cause = "it neither asked the engine nor returned within "
                cause += f"rollout.tool_timeout ({self._config.tool_timeout:g} s)"
                error = ChildFailed(Fault("sample", cause), line.child.process)
                line.send("cancel", key, None)
                if await expires(gone, _TO_GIVE_UP):  # Something blocks the event loop.
                    line.child.condemn(error.fault)
            if error.came_from_outside or not shared:
                raise error
            play.mishaps += 1
            play.alone = not waiting or play.mishaps >= _MOST_MISHAPS
            return None
        finally:
            del line.listeners[key]
            if not gone.done():
                line.send("cancel", key, None)

    @contextlib.asynccontextmanager
    async def _line_for(self, play: _Play) -> AsyncIterator[_Line]:
        if not play.alone:
            yield await self._shared_line(play.episode.sample.index % self._config.generate_processes)
            return
        cell = await self._cells.get()
        try:
            line = await self._fork(cell)
            try:
                yield line
            finally:
                if not line.child.ended.done():
                    await line.child.dismiss()
        finally:
            self._cells.put_nowait(cell)

    async def _shared_line(self, number: int) -> _Line:
        async with self._forking[number]:
            if number not in self._shared or self._shared[number].child.ended.done():
                self._shared[number] = await self._fork(number)
            return self._shared[number]

    async def _fork(self, number: int) -> _Line:
        shell, setup = self._shell, self._setup
        index = shell.identity.index * (self._config.generate_processes + MOST_ALONE) + number
        args = setup.host, shell.context.facts, setup.needs_log_probs, self._config.custom_generate_function
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            target = "workers.rollout.generator:Generator"
            child = await shell.spawn("generator", index, target, *args, descriptors=[theirs.fileno()])
            line = _Line(child, *await asyncio.open_unix_connection(sock=ours))
            undo.pop_all()
        return line
