"""`drill`: a user's own config, undisturbed and then under faults, and whether that changed anything."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from health.faults import Incident, Refusal
from orchestrator import events, planning
from orchestrator.exits import FAILED, FINISHED
from orchestrator.injector import Hit, Strike, Target, parse_strike, random_strikes
from orchestrator.journal import Follower, history
from orchestrator.planning import Command
from orchestrator.progress import say, table
from orchestrator.state import State
from workers.layout import Layout

_DEFAULT = ("kill:rollout", "kill:engine", "kill:trainer", "kill:supervisor", "cut:rollout", "freeze:trainer")
_MOST_FAULTS = 10_000


class Result(Struct):
    fault: str
    fired: bool
    rollout_id: int | None = None
    phase: str | None = None
    action: str | None = None
    detect_seconds: float | None = None
    recover_seconds: float | None = None
    replayed_steps: int | None = None
    redone_seconds: float | None = None
    """What the step took beyond the undisturbed one, less the detection and the recovery."""
    weights_match: bool | None = None
    """After the step that it struck."""


def drill(command: Command, faults: list[str], count: int, seed: int, keep: Path | None, *, as_json: bool) -> int:
    with tempfile.TemporaryDirectory(prefix="slime-drill-") as scratch:
        config = planning.unchecked_config(planning.intend(command, State()), Path(scratch))
    if not 0 <= count <= _MOST_FAULTS:
        raise Refusal(f"--random takes a number from 0 to {_MOST_FAULTS}.")
    last, engines, ranks = config.rollout.num_rollout - 1, config.engine.count, config.trainer.world_size
    counts = {"rollout": config.rollout.workers, "engine": engines, "trainer": ranks, "supervisor": 1}
    counts |= {"engine_actor": engines, "trainer_actor": ranks}
    absent = {"engine"} if config.engine.urls else set()  # Someone else's servers are not ours to harm.
    chosen = faults if faults or count else [text for text in _DEFAULT if text.partition(":")[2] not in absent]
    strikes = [parse_strike(text, number * last // len(chosen)) for number, text in enumerate(chosen)]
    for strike in strikes:
        if (
            strike.role in absent
            or strike.rollout_id > last
            or strike.index >= counts.get(strike.role, strike.index + 1)
        ):
            raise Refusal(f"{strike} cannot fire: this config has no such rollout or worker.")
    strikes += random_strikes(count, seed, last + 1, {r: n for r, n in counts.items() if r not in absent})
    with workspace(keep, "drill") as home:
        calm, struck = Layout(home / "undisturbed"), Layout(home / "disturbed")
        for layout, plan in ((calm, []), (struck, strikes)):
            say(f"Running {layout.root.name}", sys.stderr)
            arguments = ["launch", command.config_file, "--run-dir", layout.root, "metrics.port=0", *command.overrides]
            arguments += ["--address", command.address] if command.address else []
            with Target(arguments, layout.root, sys.stderr.buffer) as target:
                hits = list(target.attack(plan))
                if (code := target.launcher.wait()) and not plan:
                    return code
        results, same = (
            measure(strikes, hits, struck, calm),
            code == FINISHED and final_state(calm) == final_state(struck),
        )
    if as_json:
        print(json.dumps({"faults": msgspec.to_builtins(results), "finished": code == FINISHED, "weights_match": same}))
    else:
        verdict = (
            "match, bit for bit" if same else "DO NOT MATCH" if code == FINISHED else "are missing: the run stopped"
        )
        say(f"\n{describe(results)}\n\nThe final weights and optimizer state {verdict}.")
    exact_enough = same or (code == FINISHED and not config.deterministic)
    return FINISHED if exact_enough and all(result.fired for result in results) else FAILED


@contextlib.contextmanager
def workspace(keep: Path | None, purpose: str) -> Iterator[Path]:
    """A new folder. One that is not to be kept lies in the working folder, which is likelier shared than /tmp is."""
    if keep and keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise Refusal(f"{keep} exists already. Give a new or an empty folder.")
    with contextlib.ExitStack() as stack:
        try:
            home = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"slime-{purpose}-", dir=".")))
            home.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Refusal(f"Cannot make a folder in {keep or Path.cwd()}: {error.strerror}. Give --run-dir.") from error
        yield home.absolute()


def measure(strikes: Sequence[Strike], hits: list[Hit], struck: Layout, calm: Layout | None = None) -> list[Result]:
    incidents, steps, calm_steps = (
        Follower(struck.journal).state.incidents,
        _steps(struck),
        _steps(calm) if calm else {},
    )
    replays = [(e.time, x.steps) for e in history(struck.journal) for x in e.events if isinstance(x, events.Replaying)]
    results, unfired = [], list(strikes)
    for hit in hits:
        unfired.remove(hit.strike)
        results.append(result := Result(str(hit.strike), True, hit.rollout_id, hit.phase))
        if (incident := _answer(hit, incidents)) and incident.recovered_at:
            incidents.remove(incident)
            result.action, result.detect_seconds = incident.action, incident.detected_at - hit.at
            result.recover_seconds = incident.recovered_at - incident.detected_at
            result.replayed_steps = sum(count for at, count in replays if hit.at <= at <= incident.recovered_at)
        if (step := steps.get(hit.rollout_id)) and (usual := calm_steps.get(hit.rollout_id)):
            result.weights_match = step.step.weights == usual.step.weights
            lost = step.metrics["perf/step_time"] - usual.metrics["perf/step_time"]
            result.redone_seconds = max(0.0, lost - (result.detect_seconds or 0) - (result.recover_seconds or 0))
    return results + [Result(str(strike), False) for strike in unfired]


def describe(results: list[Result]) -> str:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f} s"

    rows: list[Sequence[object]] = [("fault", "fired", "action", "detect", "recover", "work redone", "weights")]
    for result in results:
        fired = f"rollout {result.rollout_id}, {result.phase}" if result.fired else "NO"
        redone = [f"{result.replayed_steps or 0} steps replayed"]
        redone += [] if result.redone_seconds is None else [seconds(result.redone_seconds)]
        match = {True: "match", False: "DIFFER", None: "-"}[result.weights_match]
        times = seconds(result.detect_seconds), seconds(result.recover_seconds)
        action = result.action or ("none needed" if result.fired else "-")
        rows.append((result.fault, fired, action, *times, ", ".join(redone) if result.fired else "-", match))
    compared = any(result.weights_match is not None for result in results)
    return table([row if compared else row[:-1] for row in rows])


def _answer(hit: Hit, incidents: list[Incident]) -> Incident | None:
    """The incident that a hit gave rise to. Any rank may be the first to notice a cut between two."""
    for incident in incidents:
        fault, cut = incident.fault, hit.strike.how == "cut"
        role = "engine" if hit.process.foreign else hit.process.role
        same = fault.role == role and (
            fault.index == hit.process.index or role != hit.process.role or (cut and role == "trainer")
        )
        if same and incident.detected_at >= hit.at and cut == (fault.kind in ("connection", "engine")):
            return incident
    return None


def _steps(layout: Layout) -> dict[int, events.Committed]:
    commits = (event for entry in history(layout.journal) for event in entry.events)
    return {event.step.weights.steps - 1: event for event in commits if isinstance(event, events.Committed)}


def final_state(layout: Layout) -> tuple[object, str]:
    """The digests of a finished run's weights and optimizer state."""
    last = Follower(layout.journal).state.checkpoints[-1]
    return last.weights, last.optimizer
