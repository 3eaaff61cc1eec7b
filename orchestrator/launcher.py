"""The root of a run: checks, the lock, /metrics, signals, and leaving nothing behind. Its death is a preemption."""

import asyncio
import contextlib
import os
import secrets
import signal
import time
from pathlib import Path

from msgspec import structs

from health import metrics, processes
from health.faults import Action, Fault, Incident, Refusal
from health.limits import raise_descriptor_limit
from orchestrator import config as configs
from orchestrator import events, folder, metrics_file, planning, preflight
from orchestrator.cluster import Cluster
from orchestrator.exits import FAILED, FINISHED, STOPPED
from orchestrator.journal import Follower
from orchestrator.link import Brief, Ending
from orchestrator.overseer import Overseer
from orchestrator.planning import Command
from orchestrator.progress import Progress, say
from orchestrator.state import State
from orchestrator.status import ACTIVE, read_view
from workers.checkup import check_node
from workers.context import Context
from workers.engines.config import KEY_VARIABLE
from workers.forking.keeper import POLITE_SIGNALS
from workers.layout import scratch_of

_POLL = 0.1


def launch(command: Command, run_dir: Path) -> int:
    """Returns the exit code, or raises `Refusal`."""
    raise_descriptor_limit()
    processes.adopt_orphans()
    if command.config_file is None:
        folder.open_folder(run_dir)
    elif not run_dir.exists():
        planning.intend(command, State())  # A bad config is refused before a folder is made.
    holder = folder.Holder(secrets.token_hex(5), processes.identify("launcher"))
    claim = folder.Claim(run_dir, holder)
    if (last := claim.predecessor) and not last.process.is_alive():  # It lives if this folder is a copy of its own.
        _remove_scratch(last.launch)
    try:
        return Launcher(command, claim, holder).main()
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


class Launcher:
    def __init__(self, command: Command, claim: folder.Claim, holder: folder.Holder) -> None:
        self._command, self._layout, self._id, self._identity = command, claim.layout, holder.launch, holder.process
        self._before = Follower(self._layout.journal).state
        intent = planning.intend(command, self._before)
        self._plan = planning.make_plan(intent, self._before, self._layout.data)
        self._config = planning.config_of(self._plan)
        planning.check_length(self._config.rollout.num_rollout, self._before, command.rewind_to)
        self._claim, self._admitted = claim, False
        self._stop_reason: str | None = None
        self._stop, self._impatient = asyncio.Event(), asyncio.Event()

    def main(self) -> int:
        before, planned = self._before, self._config.rollout.num_rollout
        if before.status == "finished" and before.steps >= planned and self._command.rewind_to is None:
            metrics_file.write_last(self._layout, before)
            say(f"{self._layout.root} is finished: {before.steps} rollouts. A larger rollout.num_rollout extends it.")
            return FINISHED
        with Progress(self._layout) as progress:
            ending = asyncio.run(self._main())
            self._conclude(ending)
        progress.show_ending(finished=ending.finished, fault=ending.fault)
        return FINISHED if ending.finished else FAILED if ending.fault else STOPPED

    async def _main(self) -> Ending:
        layout, health = self._layout, self._config.health
        self._cluster = Cluster(self._id, self._plan.address, layout, health)
        self._overseer = overseer = Overseer(self._id, layout, health, self._cluster)
        for number in POLITE_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, go on.
                asyncio.get_running_loop().add_signal_handler(number, self._ask_to_stop, number.name)
        chores = asyncio.create_task(self._chores())
        working, stopping = asyncio.create_task(self._work()), asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            ending = working.result() if working.done() else await self._wind_down(working)
        finally:
            await overseer.drop_supervisor()
            await self._cluster.close(health.grace_period / 5)
            chores.cancel()
        await asyncio.to_thread(processes.kill_descendants)
        return ending

    async def _work(self) -> Ending:
        config, layout = self._config, self._layout
        self._findings = check_node(preflight.make_survey(layout, config))
        preflight.refuse_failures(self._findings)
        self._metrics_url = metrics.serve(config.metrics, lambda: read_view(layout))
        await self._cluster.require_head()
        if self._before.plan is None:  # From here on, `resume` knows what to do.
            self._claim.mark()
            self._overseer.record(events.Planned(self._plan))
        spare = preflight.EarlySpare(self._id, self._plan.model, config, layout)
        await preflight.check_plugins(config, layout)
        say(f"Starting {config.model} in {layout.root}")
        self._inspecting = asyncio.create_task(spare.inspect(config, self._plan.reference, self._plan.corpora))
        try:
            return await self._overseer.run(self._admit)
        finally:
            self._inspecting.cancel()

    async def _admit(self) -> tuple[Context, Brief]:
        """The last checks, which need the model's facts or the cluster. Passing them is what begins the launch."""
        layout, cluster, before = self._layout, self._cluster, self._before
        facts, has_cuda, too_long = await asyncio.shield(self._inspecting)
        plan = planning.with_length(self._plan, too_long)
        config, demands = preflight.place(planning.config_of(plan), cluster, has_cuda=has_cuda)
        findings = self._findings
        if not cluster.is_ours:
            await cluster.ask("sweep", None)
            findings = await cluster.ask("survey", self._id, preflight.make_survey(layout, config), patience=120)
        findings = findings + preflight.check_room(config, facts, layout, findings)
        preflight.refuse_failures(findings := findings + preflight.check_exports(config, facts, layout, before.steps))
        for finding in findings:
            if finding.verdict == "warning":
                say(f"Warning: on {finding.node}, {finding.text}")
        plan = structs.replace(plan, settings=configs.flat(config))
        self._clear_leftovers()
        self._claim.mark()
        self._overseer.record(
            *self._vanishing(),
            events.Planned(plan),
            events.Launched(self._id, self._metrics_url),
            *planning.consequences(plan, before, self._command.rewind_to),
        )
        self._admitted = True
        self._claim.keep()
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        context = Context(
            root=str(layout.root),
            launch=self._id,
            secret=(os.environ.get(KEY_VARIABLE) if config.engine.urls else None) or secrets.token_hex(32),
            model=plan.model,
            facts=facts,
            seed=config.seed,
            deterministic=config.deterministic,
            device=config.device,
            health=config.health,
            env=env,
            reference=plan.reference,
        )
        return context, Brief(config, demands)

    def _clear_leftovers(self) -> None:
        """What a launch that was killed outright had no time to."""
        layout = self._layout
        folder.remove([*layout.exchange.iterdir(), *layout.root.glob("*.part")])
        digests = {corpus.digest for corpus in self._plan.corpora.values()}
        folder.remove(path for path in layout.data.iterdir() if path.stem not in digests)
        folder.reserve_room(layout)

    def _vanishing(self) -> list[events.Event]:
        if self._before.status not in ACTIVE:
            return []
        return [
            self._preemption("it vanished without ending the run, as on SIGKILL", self._before, "restart everything")
        ]

    def _preemption(self, cause: str, state: State, action: Action) -> events.Noticed:
        fault = Fault("preemption", cause).of(self._identity)
        return events.Noticed(Incident(fault, action, self._id, state.steps, time.time()))

    def _ask_to_stop(self, signal_name: str | None) -> None:
        if not self._stop.is_set():
            self._stop_reason = signal_name
            self._stop.set()
        elif signal_name == "SIGINT":
            self._impatient.set()

    async def _wind_down(self, working: asyncio.Task[Ending]) -> Ending:
        say(f"Stopping on {self._stop_reason or 'request'}")
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
        stopping = asyncio.create_task(self._overseer.stop(0.6 * self._config.health.grace_period))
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
        preempted = self._stop_reason and not ending.finished
        news = [self._preemption(f"it received {self._stop_reason}", state, "stop")] if preempted else []
        folder.remove(folder.garbage(layout, folder.listing(layout), state))
        ended = events.Ended("finished" if ending.finished else "failed" if ending.fault else "stopped", ending.fault)
        self._overseer.record(*news, ended)
        metrics_file.write_last(layout, state)
