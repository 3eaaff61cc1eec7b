"""The node agent: keeps its node's spare and snapshots, sees its processes freeze, and owns exporters."""

import asyncio
import contextlib
import subprocess
from typing import BinaryIO

from health import processes
from health.diagnosis import log_tail, of_exit
from health.faults import Fault
from health.probes import TICK
from health.processes import Process
from workers.context import Context
from workers.forking import spare
from workers.forking.wire import Activity
from workers.samples import WeightVersion
from workers.shell import Notice, Shell


class Agent(Shell):
    def __init__(self, identity: Process, context: Context, address: str, trainer: str) -> None:
        """`trainer` is the class that the spare is to have imported."""
        super().__init__(identity, context, address)
        self._trainer = trainer
        self._spare: Process | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._snapshots: dict[int, list[BinaryIO]] = {}
        self._first_start = asyncio.create_task(self._run("start", ()))

    def roster(self) -> list[Process]:
        return [self.identity, *([self._spare] if self._spare else []), *self.children]

    def activity(self) -> tuple[Activity, Process]:
        """Writing a large model shows no progress for a long time."""
        return ("starting", next(iter(self.children))) if self.children else super().activity()

    async def start(self) -> None:
        async with self._starting:
            if self._keeping is None or self._keeping.done():
                log = self.context.layout.log("spare", self.identity.index)
                offset = log.stat().st_size if log.exists() else 0
                own = await self._find_or_start()
                self._keeping = asyncio.create_task(self._mourn(own, offset))

    async def keep(self, snapshots: dict[int, list[str]]) -> None:
        """Holds these ranks' snapshots open, so that they outlive their actors, and lets go of all others."""
        for rank in self._snapshots.keys() | snapshots.keys():
            # If the rank's actor has died since it was asked, what is held already is what its successor needs.
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as files:
                fresh = [files.enter_context(open(path, "rb")) for path in snapshots.get(rank, [])]
                files.pop_all()
                stale, self._snapshots[rank] = self._snapshots.get(rank, []), list(fresh)
                for file in stale:
                    file.close()

    async def kept(self, rank: int) -> list[str]:
        return [processes.path_of(file.fileno()) for file in self._snapshots.get(rank, [])]

    async def export(self, files: dict[str, str], version: WeightVersion, folder: str, dtype: str) -> str:
        target = "workers.models.exporter:Exporter"
        child = await self.spawn("exporter", self.identity.index, target, self.context.model)
        try:
            return await child.call("publish", files, version, folder, dtype)
        finally:
            if not child.ended.done():
                await child.dismiss()

    async def end(self, doomed: list[Process], reason: Fault) -> None:
        if self._keeping and self._spare in doomed:
            self._keeping.cancel()
            self._keeping = self._spare = None
        await super().end(doomed, reason)

    async def _find_or_start(self) -> "subprocess.Popen[bytes] | None":
        """The launcher starts one early on its own machine, and several nodes may share a machine."""
        context, index = self.context, self.identity.index
        while not (found := spare.find(context.launch)):
            try:
                own = spare.start(
                    context.launch, context.model.family, self._trainer, context.layout.log("spare", index)
                )
            except OSError as error:
                if not spare.is_taken(error):
                    raise
                await asyncio.sleep(0.05)
            else:
                self._spare = processes.identify("spare", index, own.pid)
                return own
        self._spare = processes.identify("spare", index, found.pid)
        return None

    async def _mourn(self, own: "subprocess.Popen[bytes] | None", offset: int) -> None:
        process = self._spare
        assert process
        while process.is_alive():
            await asyncio.sleep(TICK / 5)
        self._spare = None
        stderr = log_tail(self.context.layout.log("spare", process.index), offset)
        self.post(Notice(of_exit(own.wait() if own else None, stderr, starting=True).of(process), process))
