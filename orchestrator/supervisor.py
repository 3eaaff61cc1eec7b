"""The supervisor actor: runs the RL loop, and when something breaks, replaces that and runs the loop again.

It holds nothing that the journal cannot rebuild, so a first start, a resume and its own replacement are one path.
"""

import asyncio
import contextlib
import itertools
import os
import traceback

import ray

from health.diagnosis import of_exception
from health.faults import Fault, FaultError, Fenced, Incident
from health.limits import share_of_a_core
from health.probes import TICK, StallWatch
from health.processes import Process
from orchestrator import events, link, loop, slime_flags
from orchestrator.fleet import Fleet, Role
from orchestrator.journal import Journal
from orchestrator.link import Brief, Ending
from orchestrator.run import Run
from orchestrator.trends import Trends
from orchestrator.troubles import Interrupted, Trouble, TroubleError, judge, save_stacks
from workers.context import Context
from workers.engines.messages import Terms
from workers.forking import wire
from workers.rollout.messages import RolloutSetup
from workers.shell import Notice, first_error

_MOST_BLIND_ATTEMPTS = 20


class Supervisor:
    def __init__(self, identity: Process, context: Context, _: str, brief: Brief) -> None:
        self._identity, self._context, self._brief, self._config = identity, context, brief, brief.config
        self._trends = Trends(context.health.max_leak_mib * 2**20)
        self._run: Run | None = None
        self._life = asyncio.create_task(self._live())

    async def _live(self) -> None:
        try:
            reader, writer = await asyncio.open_unix_connection(link.address(self._context.launch, self._brief.segment))
            wire.trusted_peer(writer.get_extra_info("socket"))
            try:
                ending = await self._serve(reader, writer)
            except Exception as group:
                if isinstance(error := first_error(group), Fenced):
                    return
                fault = of_exception(error)
                ending = Ending(fault=fault if fault.role else fault.of(self._identity))
            writer.write(wire.frame(ending))
            await writer.drain()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Ending:
        self._journal = Journal(self._context.layout.journal, self._brief.segment)
        self._journal.append(events.Staffed("supervisor", [self._identity]))
        async with asyncio.TaskGroup() as tasks:
            self._fleet = fleet = Fleet(self._context, self._journal, self._roles(), self._brief.demands, tasks)
            fleet.adopt()
            chores = [tasks.create_task(c) for c in (fleet.keep_watch(), self._obey(reader), self._beat(writer))]
            ending = await self._supervise()
            chores[0].cancel()
            if not ending.finished:
                await self._save_what_fits()
            await fleet.disband()
            for chore in chores:
                chore.cancel()
        return ending

    async def _supervise(self) -> Ending:
        fleet, node_id, blind = self._fleet, ray.get_runtime_context().get_node_id(), 0
        while True:
            while fleet.troubles and not fleet.closing:
                if (incident := await self._react(fleet.troubles.popleft())).action == "stop":
                    return Ending(fault=incident.fault, journalled=True)
            if fleet.closing:
                return Ending()
            fleet.troubled.clear()
            fleet.turn = (fleet.turn[0], fleet.turn[1] + 1)
            if not await fleet.hire(node_id):
                await fleet.troubled.wait()
                continue
            steps = self._journal.state.steps
            attempt, alarm = asyncio.create_task(self._attempt()), asyncio.create_task(fleet.troubled.wait())
            try:
                await asyncio.wait([attempt, alarm], return_when=asyncio.FIRST_COMPLETED)
            finally:
                attempt.cancel()
                alarm.cancel()
            await asyncio.wait([attempt])
            if not attempt.cancelled() and attempt.result():
                return Ending(finished=True)
            blind = 0 if fleet.troubled.is_set() or self._journal.state.steps > steps else blind + 1
            if blind > _MOST_BLIND_ATTEMPTS:
                raise FaultError(Fault("unknown", "its calls to the workers keep failing, and none says why"))
            await asyncio.sleep(0.05 * blind)

    async def _attempt(self) -> bool:
        """Says whether the run is finished."""
        finished = False
        try:
            async with asyncio.TaskGroup() as tasks:
                self._run = run = Run(self._config, self._context, self._journal, self._fleet, self._trends, tasks)
                background = run.begin()
                await loop.train(run)
                for task in background:
                    task.cancel()
            finished = True
        except* TroubleError as group:
            error = first_error(group)
            assert isinstance(error, TroubleError)
            self._fleet.complain(error.trouble)
        except* Interrupted:
            pass
        return finished

    async def _react(self, trouble: Trouble) -> Incident:
        fleet, fault, process = self._fleet, trouble.notice.fault, trouble.notice.process
        if fault.kind == "disk":  # The journal lies on that disk too.
            raise FaultError(fault)
        stacks = save_stacks(self._context.layout, process, await fleet.stacks()) if fault.kind == "hang" else None
        state, launch = self._journal.state, self._context.launch
        incident = judge(trouble, state, launch, elsewhere=fleet.can_spare(fault.node), stacks=stacks)
        self._journal.append(events.Noticed(incident), *(trouble.cure if incident.action != "stop" else ()))
        fleet.journalled[trouble.notice.id] = True
        await fleet.retire(self._doomed(incident, trouble.notice), fault)
        return incident

    def _doomed(self, incident: Incident, notice: Notice) -> list[Process]:
        owner = self._fleet.owner(notice.process)
        match incident.action:
            case "restart worker" | "shrink memory":
                return [notice.process]
            case "restart group" if owner and owner.role == "trainer_actor":
                return [notice.process, *(p for rank in self._fleet.of(owner.role) for p in rank.processes[1:])]
            case "restart group":
                return [owner.identity] if owner else []
            case "avoid node":
                return [w.identity for w in self._fleet.workers.values() if w.identity.node == incident.fault.node]
            case "retry" if owner and notice.id.startswith(owner.name):  # An actor that is beyond asking again.
                return [notice.process]
        return []

    async def _save_what_fits(self) -> None:
        """A checkpoint only spares the next launch a replay, so it gets part of the grace period and no more."""
        heard = {rank.index for rank in self._fleet.of("trainer_actor") if rank.pulse}
        if self._run and heard.issuperset(range(self._config.trainer.shards)):
            with contextlib.suppress(TimeoutError, Interrupted, TroubleError):
                saving = self._run.checkpoint(self._journal.state.weights)
                await asyncio.wait_for(saving, self._context.health.grace_period / 2)

    async def _obey(self, reader: asyncio.StreamReader) -> None:
        while (order := await wire.read(reader)) and not order.stop:
            self._journal.append(*order.events)
        self._fleet.closing = True  # The launcher has asked, or has gone.
        self._fleet.troubled.set()

    async def _beat(self, writer: asyncio.StreamWriter) -> None:
        """Also the last line of defence: a run in which nothing at all moves, for longer than any deadline."""
        health, config = self._context.health, self._config
        tools = any(task.rollout.custom_generate_function for task in config.tasks) * config.rollout.tool_timeout
        watch = StallWatch(health.startup_timeout + health.capacity_timeout + 4 * (config.reward.timeout + tools))
        for tick in itertools.count():
            if tick % self._fleet.pause == 0:
                heard = [worker for worker in self._fleet.workers.values() if worker.pulse and worker.silent < 4]
                vitals = {process: own for w in heard if w.pulse for process, own in w.pulse.vitals.items()}
                self._trends.observe({process: own.memory for process, own in vitals.items()})
                if not writer.is_closing():
                    writer.write(wire.frame({process: own for process, own in vitals.items() if not process.is_local}))
            await asyncio.sleep(TICK)
            busy = [w.pulse.progress for w in self._fleet.workers.values() if w.pulse and w.role != "engine_actor"]
            if watch.tick((busy, self._journal.state.last_at), busy=True, share=share_of_a_core()):
                raise FaultError(Fault("hang", f"nothing in the run has moved for {watch.seconds:g} s"))

    def _roles(self) -> dict[str, Role]:
        config, context = self._config, self._context
        host = slime_flags.plugin_host(config, context.model, context.facts.context_length)
        setup = RolloutSetup(config.training, host, config.trainer.needs_engine_log_probs)
        terms = Terms(colocated=self._brief.demands["trainer_actor"].seats > 0, rounds=config.trainer.bf16)
        return {
            "agent": Role("workers.agent:Agent", (config.trainer.rank_class,)),
            "rollout": Role("workers.rollout.worker:RolloutWorker", (setup,)),
            "engine_actor": Role(config.engine.host_class, (terms,)),
            "trainer_actor": Role("workers.trainers.host:TrainerHost", (config.trainer, config.rollout.temperature)),
        }
