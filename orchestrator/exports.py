"""Hugging Face folders, on a schedule and at the end. Each is made from a checkpoint, by an agent's child."""

import asyncio
from collections.abc import Awaitable, Callable

from orchestrator import events
from orchestrator.config import Config
from orchestrator.journal import Journal
from orchestrator.troubles import Interrupted
from orchestrator.worker import Worker
from workers.layout import Layout
from workers.trainers.messages import Checkpoint


class Exports:
    def __init__(self, config: Config, layout: Layout, journal: Journal, agent: Callable[[], Worker | None]) -> None:
        self._config, self._layout, self._journal, self._agent = config, layout, journal, agent
        self._under_way: asyncio.Task[None] | None = None

    def begin_if_due(self, tasks: asyncio.TaskGroup, saved: Callable[[], Awaitable[Checkpoint]]) -> None:
        state = self._journal.state
        if state.exported != state.steps and self._config.export.is_due(state.steps, self._config.rollout.num_rollout):
            self._under_way = tasks.create_task(self._export(saved))

    async def finish(self) -> None:
        if self._under_way:
            await self._under_way

    async def _export(self, saved: Callable[[], Awaitable[Checkpoint]]) -> None:
        checkpoint, config = await saved(), self._config.export
        if (agent := self._agent()) is None:
            raise Interrupted
        folder, weights = self._layout.checkpoints / checkpoint.name, checkpoint.weights
        files = {str(folder / name): checksum for name, checksum in checkpoint.files("model").items()}
        path = await agent.call("export", files, weights, config.folder(self._layout, weights.steps - 1), config.dtype)
        self._journal.append(events.Exported(weights.steps, path))
