"""All the actors of a launch: hiring the missing, adopting those that exist, and ending those that must go."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import ray
from msgspec import structs

from health import processes
from health.faults import Fault
from health.limits import share_of_a_core
from health.probes import TICK, ticks
from health.processes import Process
from health.stacks import read_stacks
from orchestrator import actors, placement
from orchestrator.events import Metered, Staffed
from orchestrator.journal import Journal
from orchestrator.placement import Demand
from orchestrator.roster import Roster
from orchestrator.troubles import Interrupted, Trouble, settled
from orchestrator.watch import Watch
from orchestrator.worker import Worker
from workers.context import Context
from workers.shell import Notice

T = TypeVar("T")

_REMEMBERED_NOTICES = 10_000
_ERRAND_SECONDS = 3.0
_FOR_A_STOP_TO_COME = 1.0
_METER_SECONDS = 5.0
_PULSES_A_TICK = 64


class Role(NamedTuple):
    kind: str
    args: tuple[Any, ...]


class Fleet:
    def __init__(
        self,
        context: Context,
        journal: Journal,
        roles: dict[str, Role],
        demands: dict[str, Demand],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.turn = (journal.number, 0)
        self.journalled: dict[str, bool] = {}
        """By a notice's id. False while it waits for a decision."""
        self.troubles: collections.deque[Trouble] = collections.deque()
        self.troubled = asyncio.Event()
        self.closing = False
        self._roster = Roster()
        self.workers = self._roster.workers
        self._context, self._journal, self._demands, self._tasks = context, journal, demands, tasks
        self._roles = roles
        self._attending: dict[str, asyncio.Task[None]] = {}
        self._last_node: dict[tuple[str, int], str] = {}
        self._waiting_since: dict[tuple[str, int], float] = {}

    def adopt(self) -> None:
        """Takes over this launch's actors. Those that the journal knows and Ray does not died unobserved."""
        found, prefix, staff = actors.named(), f"{self._context.launch}/", self._journal.state.staff
        # Ids with a slash are the supervisor's own sightings. If one is seen again, its cure was never carried out.
        self.journalled = {
            incident.notice: True for incident in self._journal.state.incidents if "/" not in incident.notice
        }
        for name, handle in found.items():
            if name.startswith(prefix) and name.split("/")[1] in self._roles:
                self._attend(Worker(self, name, handle, staff.get(name, [])))
        for name in [name for name in staff if name.startswith(prefix) and name not in found]:
            self._roster.enter(worker := Worker(self, name, None, staff[name]))
            worker.died()

    @property
    def colocated(self) -> bool:
        return self._demands["trainer_actor"].seats > 0

    @property
    def pause(self) -> int:
        """The ticks between an actor's pulses while it has no news. Their rate is bounded, however many there are."""
        most = ticks(min(self._context.health.stall_timeout, self._context.health.lease) / 8)
        return min(most, 1 + len(self.workers) // _PULSES_A_TICK)

    async def hire(self, node_id: str) -> bool:
        """Creates every actor that is missing, with an agent on the supervisor's node and on each that has a worker.

        Says whether that is all of them. A colocated rank has to wait until its engine has been placed.
        """
        for rank in self._displaced():
            if rank.processes:
                await self.retire([rank.identity], Fault("preemption", "its engine has moved"))
            else:
                self._withdraw(rank)
        needed = {node_id, *(w.birth.node_id for w in self.workers.values() if w.birth and w.role != "agent")}
        for agent in [agent for agent in self.of("agent") if not agent.processes and agent.pinned_to not in needed]:
            self._withdraw(agent)  # Its node was lost before it had got there.
        for node in needed:
            self._hire_agent(node)
        for role, demand in self._demands.items():
            for index in self._missing(role):
                if not demand.seats:
                    self._hire_anywhere(role, index, demand)
                elif seat := self._seat_of(index):
                    name = Worker.make_name(self._context.launch, role, index, seat)
                    self._attend(
                        Worker(self, name, actors.create(name, demand.resources, on=seat.partition(":")[0]), [])
                    )
        return not self._missing("trainer_actor")

    def of(self, role: str) -> list[Worker]:
        return self._roster.of(role)

    def agent_of(self, worker: Worker) -> Worker | None:
        return self._roster.agent_on(worker.birth.node_id) if worker.birth else None

    def owner(self, process: Process) -> Worker | None:
        return self._roster.owner(process)

    def report(self, notice: Notice) -> None:
        self.complain(Trouble(notice))

    def complain(self, trouble: Trouble) -> None:
        notice = trouble.notice
        if notice.id in self.journalled:
            return
        if "SIGTERM" in notice.fault.cause:  # A scheduler sends it to all at once, and then it is no fault.
            self.journalled[notice.id] = False
            asyncio.get_running_loop().call_later(_FOR_A_STOP_TO_COME, self._file, trouble)
        else:
            self._file(trouble)

    def _file(self, trouble: Trouble) -> None:
        if self.closing:
            return
        notice = trouble.notice
        void = notice.witness_of is not None and self.owner(notice.witness_of) is None
        self.journalled[notice.id] = void or notice.handled is not None
        if len(self.journalled) > _REMEMBERED_NOTICES:
            del self.journalled[next(iter(self.journalled))]
        if notice.handled and not void:
            self._journal.append(settled(notice, self._journal.state, self._context.launch))
        elif not void:
            self.troubles.append(trouble)
            self.troubled.set()

    def restaff(self, worker: Worker) -> None:
        if worker.name in self.workers:
            self._roster.enter(worker)
            self._waiting_since.pop((worker.role, worker.index), None)
            if self._journal.state.staff.get(worker.name) != worker.processes:
                self._journal.append(Staffed(worker.name, worker.processes), durable=False)
            if worker.birth and worker.role != "agent":
                self._hire_agent(worker.birth.node_id)
            if (
                worker.role == "engine_actor"
                and self.colocated
                and (self._missing("trainer_actor") or self._displaced())
            ):
                self.troubled.set()

    def watched_by(self, worker: Worker) -> list[Process]:
        """An agent watches all on its machine, and all there watch the agent."""
        others = [w for w in self._roster.on(worker.identity.machine) if worker.role == "agent" or w.role == "agent"]
        return [process for other in others for process in other.processes]

    async def keep_watch(self) -> None:
        watch = Watch(self._context.health)
        for tick in itertools.count():
            await asyncio.sleep(TICK)
            if tick % ticks(_METER_SECONDS) == 0:
                self._meter(self.workers.values())
            for trouble in watch.tick(list(self.workers.values())):
                self.complain(trouble)
            share = share_of_a_core()
            for worker in [worker for worker in self.workers.values() if not worker.processes]:
                worker.unborn += share
                self._mind_unplaced(worker)

    def can_spare(self, node: str) -> bool:
        if not node or node in self._journal.state.avoided:
            return False
        rest = [other for other in actors.nodes() if other.name not in (node, *self._journal.state.avoided)]
        return placement.shortage(self._demands, rest) is None

    async def retire(self, doomed: Iterable[Process], reason: Fault) -> None:
        """Ends the processes, an actor with all of its children, and sees them gone where that can be seen."""
        pairs = [(process, owner) for process in doomed if (owner := self.owner(process))]
        leaving = {owner for process, owner in pairs if process == owner.identity}
        self._meter(leaving)
        for worker in leaving:
            self._forget(worker)
        await asyncio.gather(
            *(self._end_child(process, owner, reason) for process, owner in pairs if owner not in leaving),
            *(self._end_actor(worker, reason) for worker in leaving),
        )
        if leaving:
            self._journal.append(*(Staffed(worker.name, []) for worker in leaving))

    async def disband(self) -> None:
        reason = Fault("preemption", "the run has ended")
        self._meter(self.workers.values())
        for agents in (False, True):  # The agents are needed to see the others gone.
            leaving = [worker for worker in self.workers.values() if (worker.role == "agent") == agents]
            for worker in leaving:
                self._forget(worker)
            await asyncio.gather(*(self._end_actor(worker, reason) for worker in leaving))

    async def stacks(self) -> str:
        everyone = [process for worker in self.workers.values() for process in worker.processes]
        machines = {process.machine for process in everyone if not process.is_local}
        asked = [self._on_machine(m, lambda w: w.invoke("stacks", everyone)) for m in machines]
        return "".join(filter(None, await asyncio.gather(read_stacks(everyone), *asked)))

    def _meter(self, workers: Iterable[Worker]) -> None:
        known = self._journal.state.accounts.meters
        counted = {worker.name: worker.pulse.totals for worker in workers if worker.pulse}
        if news := [Metered(name, totals) for name, totals in counted.items() if totals != known.get(name, {})]:
            self._journal.append(*news, durable=False)

    def _missing(self, role: str) -> set[int]:
        return set(range(self._demands[role].workers)) - {worker.index for worker in self.of(role)}

    def _hire_anywhere(self, role: str, index: int, demand: Demand) -> None:
        avoided = self._journal.state.avoided
        avoiding = [node.id for node in actors.nodes() if node.name in avoided] if avoided else []
        name = Worker.make_name(self._context.launch, role, index)
        self._waiting_since.setdefault((role, index), time.monotonic())
        # Back where it was, if that node is well: its spare is warm, and its agent has the snapshots.
        home = self._roster.agent_on(self._last_node.pop((role, index), None))
        near = home.pinned_to if home and home.pulse and home.silent < 4 and not home.cut else None
        self._attend(Worker(self, name, actors.create(name, demand.resources, near=near, avoiding=avoiding), []))

    def _seat_of(self, rank: int) -> str | None:
        """An engine's actor holds the GPUs, and a colocated rank sits on one of them."""
        index, place = divmod(rank, self._demands["trainer_actor"].seats)
        birth = next((engine.birth for engine in self.of("engine_actor") if engine.index == index), None)
        return f"{birth.node_id}:{''.join(birth.gpus[place : place + 1])}" if birth else None

    def _displaced(self) -> list[Worker]:
        ranks = self.of("trainer_actor") if self.colocated else []
        return [rank for rank in ranks if self._seat_of(rank.index) not in (None, rank.seat)]

    def _attend(self, worker: Worker) -> None:
        self._roster.enter(worker)
        kind, args = self._roles[worker.role]
        env = self._context.env | ({"CUDA_VISIBLE_DEVICES": worker.gpu} if worker.gpu else {})
        context = structs.replace(self._context, env=env)
        self._attending[worker.name] = self._tasks.create_task(worker.attend(kind, context, args))

    def _forget(self, worker: Worker) -> None:
        self._roster.remove(worker)
        if worker.birth:
            self._last_node[worker.role, worker.index] = worker.birth.node_id
        if attending := self._attending.pop(worker.name, None):
            attending.cancel()

    def _hire_agent(self, node_id: str) -> None:
        if self._roster.agent_on(node_id) is None:
            agents = self.of("agent")
            index = next(i for i in itertools.count() if all(agent.index != i for agent in agents))
            name = Worker.make_name(self._context.launch, "agent", index, node_id)
            self._attend(Worker(self, name, actors.create(name, {}, on=node_id), []))

    def _mind_unplaced(self, worker: Worker) -> None:
        """Ray waits for ever for room, and for a worker process that froze at birth. Ask anew, up to a deadline."""
        health = self._context.health
        waited = time.monotonic() - self._waiting_since.setdefault((worker.role, worker.index), time.monotonic())
        if waited > health.capacity_timeout and worker.role in self._demands and worker.silent > ticks(2):
            lack = placement.shortage(self._demands, actors.nodes()) or "other jobs hold what it needs"
            cause = f"no node has taken it for {health.capacity_timeout:g} s: {lack}"
            advice = "Bring the capacity back, or raise health.capacity_timeout."
            worker.blame(Fault("startup", cause, advice=advice, retryable=False), "unplaced")
        elif worker.unborn >= ticks(health.stall_timeout):
            self._withdraw(worker)
            self.troubled.set()

    def _withdraw(self, worker: Worker) -> None:
        self._forget(worker)
        ray.kill(worker.handle)

    async def _on_machine(self, machine: str, errand: Callable[[Worker], Awaitable[T]]) -> T | None:
        """Has the actor there that answered last do it."""
        able = [
            worker for worker in self._roster.on(machine) if worker.pulse and worker.silent < ticks(_ERRAND_SECONDS)
        ]
        with contextlib.suppress(TimeoutError, Interrupted):
            if able:
                runner = min(able, key=lambda worker: (worker.silent > 2, worker.role != "agent"))
                return await asyncio.wait_for(errand(runner), _ERRAND_SECONDS)
        return None

    async def _end_child(self, process: Process, owner: Worker, reason: Fault) -> None:
        """Through its owner, so that its end is not taken for another fault."""
        try:
            await asyncio.wait_for(owner.invoke("end", [process], reason), _ERRAND_SECONDS)
        except (TimeoutError, Interrupted):
            await self._kill([process], reason)

    async def _end_actor(self, worker: Worker, reason: Fault) -> None:
        await self._kill([p for p in worker.processes if p.role != "spare"], reason)  # Others may share a spare.
        if worker.handle:
            ray.kill(worker.handle)

    async def _kill(self, doomed: list[Process], reason: Fault) -> None:
        """They are all on one machine."""
        if doomed and not doomed[0].is_local:
            await self._on_machine(doomed[0].machine, lambda other: other.invoke("end", doomed, reason))
        else:
            await asyncio.to_thread(processes.kill, doomed)
