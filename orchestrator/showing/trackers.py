"""The launcher's hold on TensorBoard and W&B. Each has a process of its own, so neither can hold up or end a run."""

import asyncio
import importlib.util
import json
import os
import signal

from health import processes
from health.config import MetricsConfig
from health.faults import Refusal
from health.probes import expires
from orchestrator.progress import say
from workers.forking.child import Child
from workers.forking.wire import Spec
from workers.layout import Layout

_RETRY_SECONDS, _LONGEST_PAUSE = 2.0, 600.0


class Trackers:
    def __init__(self, layout: Layout, config: MetricsConfig) -> None:
        wanted = {"tensorboard": config.tensorboard, "wandb": config.wandb_project}
        self._layout, self._wanted = layout, {name: option for name, option in wanted.items() if option}
        self._children: dict[str, Child] = {}
        self._tasks: list[asyncio.Task[None]] = []
        for name in (name for name in self._wanted if importlib.util.find_spec(name) is None):
            raise Refusal(f"The config asks for {name}, which is not installed: pip install {name}")

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._keep(name)) for name in self._wanted]

    async def finish(self, seconds: float) -> None:
        """Once the last rollout is journalled."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(self._finish(name, child, seconds) for name, child in self._children.items()))

    async def _keep(self, name: str) -> None:
        option = json.dumps(self._wanted[name])
        command = tuple(processes.helper_command("orchestrator.showing.feed", name, self._layout.root, option))
        spec, pause = Spec(name, 0, "", str(self._layout.log(name)), dict(os.environ), command=command), _RETRY_SECONDS
        while True:
            self._children[name] = child = await Child.start(spec, None)
            fault = await asyncio.shield(child.ended)
            if child.status[0]:
                say(f"Warning: {name} failed, and will catch up later: {fault.cause}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _finish(self, name: str, child: Child, seconds: float) -> None:
        async def ask() -> None:
            while True:  # At first it is deaf.
                processes.send(child.process, signal.SIGURG)
                await asyncio.sleep(0.1)

        asking = asyncio.create_task(ask())
        if await expires(child.ended, seconds) or child.status[0]:
            say(f"Warning: {name} may lack the last rollouts. metrics.jsonl has them all.")
        asking.cancel()
