"""`doctor` and `launch --dry-run`: the preflight checks, without a run."""

import asyncio
import contextlib
import secrets
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from health import processes
from health.config import HealthConfig
from health.faults import Refusal
from health.text import size
from orchestrator import config as configs
from orchestrator import folder, placement, planning, preflight
from orchestrator.cluster import Cluster
from orchestrator.config import Config
from orchestrator.events import Plan
from orchestrator.exits import FINISHED, REFUSED
from orchestrator.journal import Follower
from orchestrator.planning import Command
from orchestrator.progress import say, table
from orchestrator.state import State
from workers.checkup import Finding, check_node
from workers.forking.child import ChildFailed
from workers.layout import Layout
from workers.models.source import HubUnreachable, ModelFacts, guess_facts
from workers.shell import first_error


def dry_run(command: Command, run_dir: Path | None) -> int:
    """Asks nothing of this machine's resources, so that it can be run on any."""
    known = run_dir is not None and Layout(run_dir).marker.exists()
    state = Follower(folder.open_folder(run_dir).journal).state if run_dir and known else State()
    intent = planning.intend(command, state)
    config, verdict = intent.config, "The config is sound."
    with _scratch(None) as layout:
        try:
            if run_dir and known:  # Its data may have no other copy.
                for path in Layout(run_dir.absolute()).data.iterdir():
                    (layout.data / path.name).symlink_to(path)
            plan = planning.make_plan(intent, state, layout.data, sketch=state.plan is None)
            config, facts, _ = asyncio.run(_inspect(plan, layout))
        except HubUnreachable:
            if (guess := guess_facts(config.model)) is None:
                raise
            asyncio.run(preflight.check_plugins(config, layout))
            config = planning.unchecked_config(intent, layout.data)
            facts = guess
            verdict = (
                f"The hub did not give {config.model}, so the model is not checked, and its size is from its name."
            )
            verdict += "\nThe rest of the config is sound."
    say(table([(key, "null" if value is None else value) for key, value in configs.flat(config).items()]))
    samples = config.rollout.batch_size * config.rollout.n_samples_per_prompt
    rows = [
        ("rollouts", f"{state.steps} to {config.rollout.num_rollout - 1}, of {samples} samples each"),
        (
            "workers",
            f"rollout {config.rollout.workers}, engine {config.engine.count}, trainer {config.trainer.world_size}",
        ),
        ("Ray", intent.address or "embedded"),
        ("GPUs", _gpus(config)),
        ("host memory", f"{size(preflight.memory_needed(config, facts))} at least"),
        ("disk", f"{size(preflight.disk_needed(config, facts))} for checkpoints"),
    ]
    if exports := preflight.export_bytes(config, facts, state.steps):
        rows.append(("exports", size(exports)))
    say(f"\n{verdict} The plan:\n{table(rows)}")
    return FINISHED


def _gpus(config: Config) -> str:
    if config.device == "cpu":
        return "none"
    ranks, engines = config.trainer.world_size, config.engine.gpus
    apart, shared = f"{ranks + engines}", f"{engines}, shared by turns"
    choice = f"{apart}, or {shared}" if placement.may_colocate(config) else apart
    text = {True: shared, False: apart, None: choice}[config.colocate]
    return text if config.device == "cuda" else f"{text}; or none, on a machine that has none"


def doctor(command: Command, run_dir: Path | None) -> int:
    with _scratch(run_dir or Path.cwd()) as layout:
        findings = asyncio.run(_examine(command, layout))
    say(table([(finding.verdict, finding.node, finding.check, finding.text) for finding in findings]))
    return REFUSED if any(finding.verdict == "failed" for finding in findings) else FINISHED


@contextlib.contextmanager
def _scratch(near: Path | None) -> Iterator[Layout]:
    """On the disk that holds, or will hold, `near`."""
    processes.adopt_orphans()
    parent = near and next(path for path in (near.absolute(), *near.absolute().parents) if path.is_dir())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".slime-check-", dir=parent)
    except OSError as error:
        raise Refusal(f"A run folder cannot be made in {parent}: {error.strerror}.") from error
    with scratch:
        try:
            yield preflight.scratch_layout(Path(scratch.name))
        finally:
            processes.kill_descendants()


async def _inspect(plan: Plan, layout: Layout) -> tuple[Config, ModelFacts, bool]:
    spare = preflight.EarlySpare(secrets.token_hex(5), plan.model, config := planning.config_of(plan), layout)
    await preflight.check_plugins(config, layout)
    facts, has_cuda, too_long = await spare.inspect(config, plan.reference, plan.corpora)
    return planning.config_of(planning.with_length(plan, too_long)), facts, has_cuda


async def _examine(command: Command, layout: Layout) -> list[Finding]:
    findings: list[Finding] = []
    config: Config | None = None
    facts, has_cuda = None, False
    if command.config_file:
        with _noting("config", findings):
            intent = planning.intend(command, State())
            plan = planning.make_plan(intent, State(), layout.data)
            config, facts, has_cuda = await _inspect(plan, layout)
    survey, address = preflight.make_survey(layout, config, thorough=True), command.address
    if address in (None, "local"):
        findings += check_node(survey)
    with _noting("resources", findings):
        async with _connected(None if address == "local" else address, layout) as cluster:
            if not cluster.is_ours:
                findings += await cluster.ask("survey", "doctor", survey, patience=120)
            if config and facts:
                config, _ = preflight.place(config, cluster, has_cuda=has_cuda)
                findings += preflight.check_room(config, facts, layout, findings)
    return findings


@contextlib.contextmanager
def _noting(check: str, findings: list[Finding]) -> Iterator[None]:
    try:
        yield
    except (Refusal, ChildFailed, ExceptionGroup) as error:
        findings.append(Finding(check, "failed", str(first_error(error))))
    else:
        findings.append(
            Finding(check, "ok", "sound" if check == "config" else "Ray answers, and has what is asked for")
        )


@contextlib.asynccontextmanager
async def _connected(address: str | None, layout: Layout) -> AsyncIterator[Cluster]:
    cluster = Cluster(secrets.token_hex(5), address, layout, HealthConfig())
    try:
        await cluster.require_head()
        await cluster.connect()
        yield cluster
    finally:
        await cluster.close(5)
