"""The launcher of `launch` and `resume`: the checks, and then Ray and a supervisor."""

import asyncio
import functools
import os
import secrets
from pathlib import Path

from msgspec import structs

from orchestrator import config as configs
from orchestrator import events, folder, launcher, planning, preflight
from orchestrator.cluster import Cluster
from orchestrator.link import Brief, Ending
from orchestrator.overseer import Overseer
from orchestrator.planning import Command
from orchestrator.progress import say
from orchestrator.state import State
from workers.checkup import check_node
from workers.context import Context
from workers.engines.config import KEY_VARIABLE


def launch(command: Command, run_dir: Path) -> int:
    if command.config_file is None:
        folder.open_folder(run_dir)
    elif not run_dir.exists():
        planning.intend(command, State())  # A bad config is refused before a folder is made.
    return launcher.launch(run_dir, functools.partial(Training, command))


class Training(launcher.Launcher):
    def __init__(self, command: Command, claim: folder.Claim, holder: folder.Holder) -> None:
        super().__init__(claim, holder)
        self._command = command
        intent = planning.intend(command, self._before)
        self._plan = planning.make_plan(intent, self._before, self._layout.data)
        self._config = planning.config_of(self._plan)
        planning.check_length(self._config.rollout.num_rollout, self._before, command.rewind_to)
        self._health = self._config.health
        self._cluster = Cluster(self._id, self._plan.address, self._layout, self._config.health)
        self._overseer = Overseer(self._id, self._layout, self._config.health, self._cluster)

    def _is_finished(self) -> bool:
        return self._before.steps >= self._config.rollout.num_rollout and self._command.rewind_to is None

    def _record(self, *news: events.Event) -> None:
        self._overseer.record(*news)

    async def _interrupt(self) -> bool:
        return await self._overseer.stop(0.6 * self._config.health.grace_period)

    async def _close(self) -> None:
        await self._overseer.drop_supervisor()
        await self._cluster.close(self._config.health.grace_period / 5)

    async def _work(self) -> Ending:
        config, layout = self._config, self._layout
        self._findings = check_node(preflight.make_survey(layout, config))
        preflight.refuse_failures(self._findings)
        self._serve_metrics(config.metrics, layout.root, lambda: self._overseer.vitals)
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
        self._begin(events.Planned(plan), *planning.consequences(plan, before, self._command.rewind_to))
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
        folder.remove(layout.exchange.iterdir())
        digests = {corpus.digest for corpus in self._plan.corpora.values()}
        folder.remove(path for path in layout.data.iterdir() if path.stem not in digests)
