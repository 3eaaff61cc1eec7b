"""The live panel on a terminal. All text goes in as `Text`, so none of it is taken for markup."""

import collections
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from health.faults import Incident
from health.text import duration, printable, redact
from health.view import ACTIVE, RunView
from orchestrator.progress import clock, describe_fault

_COLOURS = {"running": "green", "finished": "green", "failed": "red"}
_BARS = "▁▂▃▄▅▆▇█"
_INCIDENTS = 5
_WORKERS = ("supervisor", "driver", "rollout", "engine", "trainer", "reward", "generator", "actor")


class Screen(Live):
    def __init__(self, *, stays: bool) -> None:
        super().__init__(console=Console(), auto_refresh=False, transient=not stays, redirect_stdout=False)
        self._shown_at = 0.0

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._shown_at > 0.5

    def show(self, view: RunView) -> None:
        self._shown_at = time.monotonic()
        self.update(panel(view, self.console.width), refresh=True)
        self.console.show_cursor()  # SIGKILL would leave it hidden.

    def say(self, text: str) -> None:
        self.console.print(Text(text), soft_wrap=True)


def panel(view: RunView, width: int) -> Panel:
    colour, grid = _COLOURS.get(view.state, "yellow"), Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    done = f"{view.trained} of {view.num_rollout or '?'}"
    done += f", {duration(view.seconds_left)} left" if view.seconds_left else ""
    bar = Table.grid(padding=(0, 1))
    bar.add_row(
        ProgressBar(view.num_rollout or 1, view.trained, max(5, min(40, width - 50)), complete_style=colour),
        _text(done),
    )
    grid.add_row("rollouts", bar)
    if rewards := [point.reward for point in view.trend if point.reward is not None][-max(5, width - 50) :]:
        low, high = min(rewards), max(rewards)
        spark = "".join(_BARS[round(7 * (reward - low) / (high - low or 1))] for reward in rewards)
        grid.add_row(
            "reward", _text(spark, "cyan") + _text(f" {rewards[-1]:.3f}") + _text(f"  ({low:.3g} to {high:.3g})", "dim")
        )
    saved = f"after rollout {view.checkpoint}" if view.checkpoint is not None else "none yet"
    saved += f", {duration(time.time() - view.checkpoint_time)} ago" if view.checkpoint_time else ""
    grid.add_row("goodput", _text(f"{view.goodput:.0%}, {'exact' if view.exact else 'not exact'}"))
    grid.add_row("checkpoint", _text(saved))
    if view.state in ACTIVE:
        grid.add_row("workers", _workers(view))
    grid.add_row("incidents", _text(str(sum(view.fault_counts.values()) or "none")))
    parts: list[RenderableType] = [grid, *map(_incident, view.incidents[-_INCIDENTS:])]
    if view.warning:
        parts.append(_text(f"Warning: {view.warning}", "yellow"))
    if view.diagnosis:
        parts.append(_text(f"\n{describe_fault(view.diagnosis)}", "red"))
    title = _text(view.state + (f": {view.phase}" if view.phase else ""), f"bold {colour}")
    return Panel(Group(*parts), title=title, title_align="left", border_style=colour)


def _workers(view: RunView) -> Text:
    down = {(incident.fault.role, incident.fault.index) for incident in view.incidents if incident.is_open}
    crew = {(process.role, process.index) for process in view.processes} | down
    total, missing = (collections.Counter(role for role, _ in some) for some in (crew, down))
    return Text("  ").join(
        _text(f"{role} {total[role] - missing[role]}/{total[role]}", "red" if missing[role] else "")
        for role in dict.fromkeys([*_WORKERS, *missing])
        if total[role]
    )


def _incident(incident: Incident) -> Text:
    fault, back = incident.fault, incident.recovered_at
    outcome = incident.action + (f", {duration(back - incident.detected_at)}" if back else "")
    line = _text(f"{clock(incident.detected_at)}  ", "dim") + _text(f"{fault.who}: {fault.kind} ")
    line += _text(f"-> {outcome}", "green" if back else "red") + _text(f"  {fault.cause}", "dim")
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(redact(text)), style))
