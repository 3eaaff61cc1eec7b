"""Who watches the supervisor: the launcher's loop over Ray, the driver and the supervisor itself."""

import asyncio
import contextlib
import itertools
import secrets
import shutil
import socket
import time
from collections.abc import Awaitable, Callable

from msgspec import structs

from health import processes
from health.config import HealthConfig
from health.diagnosis import log_tail, of_exception, of_exit
from health.faults import Fault, Incident
from health.limits import share_of_a_core
from health.probes import TICK, FreezeWatch, ticks, within
from health.processes import Process, Vitals
from health.stacks import read_stacks
from orchestrator import events, folder, link
from orchestrator.cluster import Cluster
from orchestrator.events import Event
from orchestrator.journal import Follower, Journal
from orchestrator.link import Brief, Ending, Order
from orchestrator.troubles import Trouble, TroubleError, frozen, hang, judge, save_stacks
from workers.context import Context
from workers.forking import wire
from workers.forking.child import ChildFailed
from workers.layout import Layout
from workers.shell import Notice, first_error

Admission = Callable[[], Awaitable[tuple[Context, Brief]]]


class Overseer:
    def __init__(self, launch: str, layout: Layout, health: HealthConfig, cluster: Cluster) -> None:
        self._launch, self._layout, self._health, self._cluster = launch, layout, health, cluster
        self._identity = processes.identify("launcher")
        self._journal: Journal | None = None
        self._admitted: tuple[Context, Brief] | None = None
        self._supervisor: Process | None = None
        self._link: tuple[asyncio.StreamWriter, asyncio.Task[Ending]] | None = None
        self._log_offset, self._silent = 0, 0.0
        self._spared: str | None = None
        self.vitals: dict[Process, Vitals] = {}
        """Of the processes on other machines."""

    def record(self, *news: Event) -> None:
        """Through the supervisor while there is one, since writing here would fence it."""
        if self._link:
            self._link[0].write(wire.frame(Order(news)))
            return
        try:
            self._journal = self._journal or Journal.take_over(self._layout.journal)
            self._journal.append(*news)
        except OSError:
            self._journal = None
            raise

    async def run(self, admit: Admission) -> Ending:
        """`admit` is awaited once Ray is up, until it has succeeded."""
        while True:
            try:
                ending = await self._until_trouble(admit)
                if ending.fault is None or ending.journalled:
                    return ending
                trouble = Trouble(Notice(ending.fault, self._supervisor or self._identity))
            except TroubleError as error:
                trouble = error.trouble
            if fault := await self._react(trouble):
                return Ending(fault=fault, journalled=True)

    async def stop(self, seconds: float) -> bool:
        """Asks the supervisor to wind down. Says whether it had finished the run anyway."""
        if self._link:
            writer, listening = self._link
            writer.write(wire.frame(Order(stop=True)))
            await asyncio.wait([listening], timeout=seconds)
            return listening.done() and not listening.exception() and listening.result().finished
        return False

    async def drop_supervisor(self) -> None:
        if self._link:
            self._link[1].cancel()
            self._link[0].close()
        doomed, self._link, self._supervisor = self._supervisor, None, None
        await asyncio.to_thread(processes.kill, [doomed] if doomed else [])

    async def _until_trouble(self, admit: Admission) -> Ending:
        serving, watching = asyncio.create_task(self._serve(admit)), asyncio.create_task(self._watch())
        try:
            await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
            if serving.done() and not serving.exception():
                return serving.result()
            await self._look_for_the_dead(self._cluster.processes)  # They would explain whatever else has failed.
            if not await self._cluster.head_answers():
                raise self._head_lost()
            return (serving if serving.done() else watching).result()
        except Exception as group:
            if isinstance(error := first_error(group), ChildFailed):
                raise TroubleError(Trouble(Notice(error.fault, error.process))) from error
            if isinstance(error, OSError):
                raise TroubleError(Trouble(Notice(of_exception(error).of(self._identity), self._identity))) from error
            raise error from None
        finally:
            serving.cancel()
            watching.cancel()
            await asyncio.gather(serving, watching, return_exceptions=True)

    async def _serve(self, admit: Admission) -> Ending:
        await self._cluster.connect()
        self._admitted = self._admitted or await admit()
        staffed = events.Staffed("launcher", [self._identity, *self._cluster.processes])
        if self._link is None:
            await self.drop_supervisor()
            self.record(staffed)
            await self._start_supervisor(*self._admitted)
        else:
            self.record(staffed)
        assert self._link is not None
        return await asyncio.shield(self._link[1])

    async def _start_supervisor(self, context: Context, brief: Brief) -> None:
        assert self._journal is not None
        segment, log = self._journal.number + 1, self._layout.log("supervisor")
        self._journal.close()
        self._journal = None
        await self._cluster.ask("sweep", self._spared)
        self._spared = self._launch
        born = await self._cluster.ask(
            "create_supervisor", f"{self._launch}/supervisor/{secrets.token_hex(4)}", str(log)
        )
        if isinstance(born, Fault):
            raise self._trouble_with_supervisor(born)
        self._supervisor, self._log_offset = born
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(link.address(self._launch, segment))
            listener.listen()
            listener.setblocking(False)
            if fault := await self._cluster.ask(
                "brief_supervisor", context, Brief(brief.config, brief.demands, segment)
            ):
                raise self._trouble_with_supervisor(fault)
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                with contextlib.suppress(PermissionError):
                    wire.trusted_peer(connection)
                    break
                connection.close()
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        self._link = writer, asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> Ending:
        while (message := await wire.read(reader)) is not None:
            self._silent = 0
            if isinstance(message, Ending):
                return message
            self.vitals = message
        raise self._trouble_with_supervisor()

    async def _watch(self) -> Ending:
        eyes, self._silent, unanswered = FreezeWatch(self._health.frozen_timeout), 0, 0
        while True:
            await asyncio.sleep(TICK)
            supervisor = [self._supervisor] if self._supervisor else []
            await self._look_for_the_dead(self._cluster.processes)
            if self._link is None and supervisor and supervisor[0].is_local and not supervisor[0].is_alive():
                raise self._trouble_with_supervisor()
            for process in eyes.tick(self._cluster.processes + supervisor).frozen:
                raise TroubleError(Trouble(frozen(process, self._health)))
            self._silent = self._silent + share_of_a_core() if supervisor else 0
            if self._silent >= ticks(seconds := self._health.stall_timeout):
                raise TroubleError(Trouble(hang(supervisor[0], "stuck: it has not answered", seconds)))
            unanswered = 0 if await self._cluster.head_answers() else unanswered + 1
            if unanswered >= 3:
                raise self._head_lost()

    async def _look_for_the_dead(self, among: list[Process]) -> None:
        for process in among:
            if not process.is_alive():
                raise TroubleError(Trouble(Notice(await self._cluster.explain(process), process)))

    def _trouble_with_supervisor(self, fault: Fault | None = None) -> TroubleError:
        process = self._supervisor or Process("supervisor", 0, 0, self._identity.node, "", 0)
        fault = fault or of_exit(None, log_tail(self._layout.log("supervisor"), self._log_offset))
        return TroubleError(Trouble(Notice(fault.of(process), process)))

    def _head_lost(self) -> TroubleError:
        head = Process("ray_head", 0, 0, "", "", 0)
        fault = Fault("crash", "it no longer answers", advice="Start the cluster again at the same address.")
        return TroubleError(Trouble(Notice(fault.of(head), head)))

    async def _react(self, trouble: Trouble) -> Fault | None:
        """Returns the fault that stops the run, if this one does."""
        fault, process = trouble.notice.fault, trouble.notice.process
        if (fault.role, fault.kind) == ("supervisor", "crash") and (better := await self._cluster.autopsy()):
            fault = better.of(process)
            trouble = Trouble(structs.replace(trouble.notice, fault=fault))
        state, stacks = Follower(self._layout.journal).state, None
        if fault.kind == "hang":
            everyone = dict.fromkeys([process, *itertools.chain(*state.staff.values())])
            stacks = save_stacks(self._layout, process, await read_stacks(everyone))
        incident = judge(trouble, state, self._launch, stacks=stacks)
        if process.role == "driver" and incident.action == "restart worker":
            await self._cluster.drop_driver()
            if self._link is None or self._link[1].done():
                await self.drop_supervisor()
            self.record(events.Noticed(structs.replace(incident, recovered_at=time.time())))  # The run never needed it.
            return None
        await self.drop_supervisor()
        if fault.kind == "disk":
            self._layout.reserve.unlink(missing_ok=True)
        gone = ["supervisor"]
        if incident.action == "restart everything":
            await self._cluster.drop_all()
            gone = list(state.staff)
            workers = [p for owner in gone if owner != "launcher" for p in state.staff[owner] if p.role != "spare"]
            await asyncio.to_thread(processes.kill, workers)
            self._spared = None
        try:
            self.record(events.Noticed(incident), *(events.Staffed(owner, []) for owner in gone))
        except OSError as error:
            return fault if fault.kind == "disk" else of_exception(error).of(self._identity)
        return await self._wait_for(incident)

    async def _wait_for(self, incident: Incident) -> Fault | None:
        if incident.action == "wait for room":
            return None if await within(self._health.disk_timeout, self._has_room) else incident.fault
        if incident.action == "restart everything":
            return None if await within(self._health.capacity_timeout, self._cluster.head_answers) else incident.fault
        return incident.fault if incident.action == "stop" else None

    async def _has_room(self) -> bool:
        need = self._admitted[0].facts.snapshot_bytes if self._admitted else 0
        with contextlib.suppress(OSError):
            if shutil.disk_usage(self._layout.root).free > need + 2 * folder.RESERVE_BYTES:
                folder.reserve_room(self._layout)
                return True
        return False
