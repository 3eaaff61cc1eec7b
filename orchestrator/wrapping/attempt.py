"""One run of the job's command: following it until it ends, stalls or goes wrong."""

import asyncio
import collections
import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from health import processes
from health.config import HealthConfig
from health.diagnosis import of_hang
from health.faults import Fault
from health.probes import TICK, FreezeWatch, StallWatch
from health.processes import Process
from health.view import Phase
from orchestrator.wrapping.dialect import Dialect, News, Resume
from orchestrator.wrapping.inside import tagged
from orchestrator.wrapping.output import Output
from orchestrator.wrapping.vetting import SHELLS
from workers.forking.child import Child
from workers.forking.wire import Spec

STALL_MARGIN = 5
_ROLES = {"Engine": "engine", "sglang::": "engine", "VLLM::": "engine", "Train": "trainer"}
_ROLES |= {"Rollout": "rollout", "Explorer": "rollout", "ray::": "actor"}
_TICKS_A_CENSUS = 4
_RECENT_SIGNS = 8


def role_of(title: str) -> str | None:
    name = title.partition(".")[0]
    return None if name == "ray::IDLE" else next((role for word, role in _ROLES.items() if word in name), None)


class Attempt:
    child: Child

    def __init__(self, dialect: Dialect, resume: Resume, tag: str, log: Path, on_news: Callable[[News], None]) -> None:
        self.began, self.failed, self.own_ray = -1, False, False
        self.rollouts = 0
        self.moved_at = time.time()
        """When it started, or last finished a rollout."""
        self.phase: Phase | None = None
        self.crew: dict[Process, str] = {}
        """Its processes on this machine, with their titles."""
        self._dialect, self._resume, self._tag, self._log, self._on_news = dialect, resume, tag, log, on_news
        self._loop = asyncio.get_running_loop()
        self._signs, self._recent = 0, collections.deque[str](maxlen=_RECENT_SIGNS)
        self._verdict: asyncio.Future[Fault] = self._loop.create_future()
        self.output = Output(log, self._hear)

    async def start(self, env: dict[str, str]) -> None:
        spec = Spec("driver", 0, "", str(self._log), self._resume.env | env, command=tuple(self._resume.command))
        try:
            self.child = await Child.start(spec, None, self.output.sinks)
        finally:
            self.output.handed_over()

    async def follow(
        self, health: HealthConfig, pace: StallWatch, patience: Callable[[], float], on_census: Callable[[], object]
    ) -> Fault | None:
        """Returns a fault if it has to be ended, and None when it has ended. A stall lasts `patience` at least."""
        eyes, ticks = FreezeWatch(health.frozen_timeout), 0
        pace.reset()
        while not (await asyncio.wait([self.child.ended, self._verdict], timeout=TICK, return_when="FIRST_COMPLETED"))[
            0
        ]:
            if (ticks := ticks + 1) % _TICKS_A_CENSUS == 1:
                await asyncio.to_thread(self._take_census)
                on_census()
            watched = [
                p for p in self.crew if p.role in ("driver", "rollout", "trainer") or not self._dialect.heals_engines
            ]
            for process in eyes.tick(watched).frozen:
                what = f"frozen: {self.crew[process]}, pid {process.pid}, has not run"
                return of_hang(what, health.frozen_timeout).of(process)
            # How long its start, a save or an evaluation takes says nothing about its rollouts.
            slow = not self.rollouts or self.phase in ("checkpoint", "eval")
            stalled = pace.tick((self, self._signs), busy=True, loose=health.startup_timeout if slow else None)
            if stalled and pace.seconds >= patience():
                return of_hang("stalled: it has shown no progress", pace.seconds).of(self.child.process)
        return self._verdict.result() if self._verdict.done() else None

    def condemn(self, fault: Fault) -> None:
        if not self._verdict.done():
            self._verdict.set_result(fault if fault.role else fault.of(self.child.process))

    def forward(self, number: signal.Signals) -> None:
        """A shell would not pass it on."""
        if os.path.basename(self._resume.command[0]) in SHELLS or self._resume.command[0].endswith(".sh"):
            with contextlib.suppress(OSError):
                if self.child.process.is_alive():
                    os.killpg(os.getpgid(self.child.process.pid), number)
        else:
            processes.send(self.child.process, number)

    async def end(self) -> Fault | None:
        """Returns what its last lines showed to be wrong."""
        if not self.child.ended.done():
            await self.child.dismiss()
        await asyncio.to_thread(self.output.finish)
        return self._verdict.result() if self._verdict.done() else None

    def _hear(self, lines: list[str]) -> None:
        if news := [each for line in lines if line.strip() and (each := self._dialect.read(line))]:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: list(map(self._take, news)))

    def _take(self, news: News) -> None:
        if self._verdict.done():
            return
        if news.began is not None and self.began < 0 and self._resume.steps not in (None, news.began):
            cause = f"it began at rollout {news.began}, and its checkpoint calls for {self._resume.steps}"
            advice = "Something overrides --load, such as --custom-config-path, or a node does not see the checkpoint."
            news = News(fault=Fault("checkpoint", cause, advice=advice, retryable=False))
        if news.fault:
            self._verdict.set_result(news.fault)
            return
        if news.sign and news.sign not in self._recent:
            self._signs += 1
            self._recent.append(news.sign)
        self.began = self.began if news.began is None else max(self.began, news.began)
        self.failed, self.phase = self.failed or news.failed, news.phase or self.phase
        self._on_news(news)

    def _take_census(self) -> None:
        crew, counts = {self.child.process: "the job"}, collections.Counter[str]()
        for process in sorted(tagged.find(self._tag), key=lambda process: process.pid):
            self.own_ray |= (title := tagged.title(process)) == "gcs_server"
            if process.pid != self.child.process.pid and (role := role_of(title) or _helper(process, title)):
                crew[processes.identify(role, counts[role], process.pid, foreign=True)] = title.partition(".")[0]
                counts[role] += 1
        self.crew = crew


def _helper(process: psutil.Process, title: str) -> str | None:
    """Others come and go, and matter only if they are frozen."""
    return "helper" if title != "ray::IDLE" and tagged.is_stopped(process) else None
