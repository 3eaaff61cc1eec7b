"""The root of any run: the lock, /metrics, signals, and leaving nothing behind. Its death is a preemption."""

import abc
import asyncio
import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path

from health import processes
from health.config import HealthConfig, MetricsConfig
from health.endpoint import Endpoint
from health.faults import Action, Fault, Incident, Refusal
from health.limits import raise_descriptor_limit
from health.metrics import Sources
from health.processes import Process, Vitals
from health.view import ACTIVE
from orchestrator import events, folder, metrics_file
from orchestrator.exits import FAILED, FINISHED, STOPPED
from orchestrator.journal import Follower
from orchestrator.link import Ending
from orchestrator.progress import Progress, say
from orchestrator.showing import webhook
from orchestrator.showing.trackers import Trackers
from orchestrator.state import State
from orchestrator.status import read_view
from workers.forking.keeper import POLITE_SIGNALS
from workers.layout import scratch_of

_POLL = 0.1
_FAREWELL_SECONDS = 80.0


def launch(run_dir: Path, make: Callable[[folder.Claim, folder.Holder], "Launcher"]) -> int:
    """Returns the exit code, or raises `Refusal`."""
    raise_descriptor_limit()
    processes.adopt_orphans()
    holder = folder.Holder(secrets.token_hex(5), processes.identify("launcher"))
    claim = folder.Claim(run_dir, holder)
    if (last := claim.predecessor) and not last.process.is_alive():  # It lives if this folder is a copy of its own.
        _remove_scratch(last.launch)
    try:
        return make(claim, holder).main()
    except Refusal:
        processes.kill_descendants()
        claim.undo()
        raise
    finally:
        processes.kill_descendants()
        _remove_scratch(holder.launch)


def _remove_scratch(launch: str) -> None:
    scratch = Path(scratch_of(launch))
    folder.remove(scratch.parent.glob(f"{scratch.name}*"))


class Launcher(abc.ABC):
    _health: HealthConfig
    _owns_the_terminal = True

    def __init__(self, claim: folder.Claim, holder: folder.Holder) -> None:
        self._layout, self._id, self._identity = claim.layout, holder.launch, holder.process
        self._before = Follower(self._layout.journal).state
        self._claim, self._admitted = claim, False
        self._stop_signal: signal.Signals | None = None
        self._stop, self._impatient = asyncio.Event(), asyncio.Event()

    @abc.abstractmethod
    def _is_finished(self) -> bool:
        """Whether the run that the folder holds has done all that is now asked of it."""

    @abc.abstractmethod
    async def _work(self) -> Ending: ...

    @abc.abstractmethod
    async def _interrupt(self) -> bool:
        """After `_work` has been cancelled, lets the run stop in peace. Says whether it had finished anyway."""

    @abc.abstractmethod
    async def _close(self) -> None:
        """Ends what the launcher's own death would not."""

    @abc.abstractmethod
    def _record(self, *news: events.Event) -> None: ...

    def main(self) -> int:
        before = self._before
        if before.status == "finished" and self._is_finished():
            metrics_file.write_last(self._layout, before)
            more = "--num-rollout" if before.wrapping else "rollout.num_rollout"
            say(f"{self._layout.root} is finished: {before.steps} rollouts. A larger {more} extends it.")
            return FINISHED
        with Progress(self._layout, screen=self._owns_the_terminal) as progress:
            ending = asyncio.run(self._main())
            self._conclude(ending)
        progress.show_ending(finished=ending.finished, fault=ending.fault)
        if self._admitted:
            with contextlib.suppress(KeyboardInterrupt, OSError, Refusal):
                self._announce()
        return FINISHED if ending.finished else FAILED if ending.fault else STOPPED

    async def _main(self) -> Ending:
        for number in POLITE_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, go on.
                asyncio.get_running_loop().add_signal_handler(number, self._ask_to_stop, number)
        chores = asyncio.create_task(self._chores())
        working, stopping = asyncio.create_task(self._work()), asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            ending = working.result() if working.done() else await self._wind_down(working)
        finally:
            await self._close()
            chores.cancel()
        if self._admitted:
            await self._trackers.finish(self._time_to_spare)
        await asyncio.to_thread(processes.kill_descendants)
        return ending

    @property
    def _time_to_spare(self) -> float:
        """For each of the things that can be left undone at the end."""
        return self._health.grace_period / 8 if self._stop.is_set() else _FAREWELL_SECONDS

    def _serve_metrics(
        self, config: MetricsConfig, disk: Path, remote: Callable[[], dict[Process, Vitals]] = dict
    ) -> None:
        self._trackers = Trackers(self._layout, config)
        self._endpoint = Endpoint(config, Sources(lambda: read_view(self._layout), remote, disk))

    def _announce(self) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        webhook.tell(self._layout, read_view(self._layout), min(10.0, self._time_to_spare))
        if self._endpoint.is_scraped and not self._stop_signal:
            say("Waiting for Prometheus to see that.")
            self._endpoint.wait_for_a_scrape(20.0 if self._stop.is_set() else _FAREWELL_SECONDS)

    def _begin(self, plan: events.Event, *consequences: events.Event) -> None:
        """From here on the launch has begun, and is no longer refused."""
        folder.remove(self._layout.root.glob("*.part"))
        folder.reserve_room(self._layout)
        self._claim.mark()
        vanished = self._before.status in ACTIVE
        cause = "it vanished without ending the run, as on SIGKILL"
        news = [self._preemption(cause, self._before, "restart everything")] if vanished else []
        self._record(*news, plan, events.Launched(self._id, self._endpoint.url), *consequences)
        self._admitted = True
        self._claim.keep()
        self._trackers.start()

    def _preemption(self, cause: str, state: State, action: Action) -> events.Noticed:
        fault = Fault("preemption", cause).of(self._identity)
        return events.Noticed(Incident(fault, action, self._id, state.steps, time.time()))

    def _ask_to_stop(self, number: signal.Signals | None) -> None:
        if not self._stop.is_set():
            self._stop_signal = number
            self._stop.set()
        elif number == signal.SIGINT:
            self._impatient.set()

    async def _wind_down(self, working: asyncio.Task[Ending]) -> Ending:
        say(f"Stopping on {self._stop_signal.name if self._stop_signal else 'request'}")
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
        stopping = asyncio.create_task(self._interrupt())
        await asyncio.wait([stopping, asyncio.create_task(self._impatient.wait())], return_when=asyncio.FIRST_COMPLETED)
        return Ending(finished=stopping.done() and stopping.result())

    async def _chores(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                if os.readlink(self._layout.stop_request) == self._id:
                    self._ask_to_stop(None)
            if self._admitted:  # Before that, the early spare's exit status is wanted.
                processes.reap()
            await asyncio.sleep(_POLL)

    def _conclude(self, ending: Ending) -> None:
        layout = self._layout
        if ending.fault and not self._admitted:
            raise Refusal(f"{ending.fault.where} cannot start: {ending.fault.cause} {ending.fault.advice}")
        with contextlib.suppress(OSError):
            folder.remove([*layout.exchange.iterdir(), layout.reserve, layout.stop_request])
            if self._admitted:
                self._record_ending(ending)

    def _record_ending(self, ending: Ending) -> None:
        layout, state = self._layout, Follower(self._layout.journal).state
        received = None if ending.finished else self._stop_signal
        news = [self._preemption(f"it received {received.name}", state, "stop")] if received else []
        folder.remove(folder.garbage(layout, folder.listing(layout), state))
        ended = events.Ended("finished" if ending.finished else "failed" if ending.fault else "stopped", ending.fault)
        self._record(*news, ended)
        metrics_file.write_last(layout, state)
