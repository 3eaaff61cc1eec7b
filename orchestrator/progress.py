"""What a person reads: a line for each rollout and each incident, and a run's status."""

import contextlib
import os
import shlex
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from health.faults import Fault, Incident, Refusal
from health.text import duration, printable, redact
from health.view import RunView
from orchestrator import events
from orchestrator.journal import Follower
from orchestrator.status import read_view
from workers.layout import Layout

_SHOWN_INCIDENTS = 10
_FIGURES = {
    "rollout_id": "rollout {:.0f}",
    "rollout/raw_reward": "reward {:.3f}",
    "rollout/response_len/mean": "length {:.1f}",
    "train/grad_norm": "grad norm {:.3g}",
    "perf/step_time": "{:.1f} s",
}
_LEFT_OUT = {"rollout/filtered": "filtered", "rollout/too_long": "too long"}


_above_the_screen: list[Callable[[str], None]] = []


def say(text: str, stream: TextIO | None = None) -> None:
    """A closed pipe or a full disk under the output does not end a run."""
    stream, text = stream or sys.stdout, printable(redact(text))
    with contextlib.suppress(OSError, AttributeError):
        for show in _above_the_screen:
            return show(text)
        stream.flush()
        os.write(stream.fileno(), f"{text}\n".encode())


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def describe_fault(fault: Fault) -> str:
    lines = [f"{fault.where}: {fault.kind}: {fault.cause}"]
    if fault.evidence:
        lines.append(textwrap.indent("\n".join(fault.evidence.splitlines()[-12:]), "  | "))
    return "\n".join([*lines, fault.advice]).rstrip()


def describe_incidents(incidents: Sequence[Incident]) -> str:
    rows: list[Sequence[object]] = [("rollout", "where", "kind", "action", "recovered in", "cause")]
    for incident in incidents:
        fault, back = incident.fault, incident.recovered_at
        took = f"{back - incident.detected_at:.1f} s" if back else "-"
        rows.append((incident.rollout_id, fault.who, fault.kind, incident.action, took, fault.cause))
        if incident.lost:
            rows.append(("", "", "", "", "", f"lost: {incident.lost}"))
    return table(rows)


def describe_view(view: RunView) -> str:
    rows: list[Sequence[object]] = [
        ("state", view.state + (f" ({view.phase})" if view.phase else "")),
        ("rollouts", f"{view.trained} of {view.num_rollout or '?'}"),
        ("goodput", f"{view.goodput:.0%}"),
        ("exact", "yes" if view.exact else "no"),
        ("checkpoint", "none yet" if view.checkpoint is None else f"after rollout {view.checkpoint}"),
    ]
    if "rollout/raw_reward" in view.last_metrics:
        rows.append(("reward", f"{view.last_metrics['rollout/raw_reward']:.3f}"))
    if view.seconds_left is not None:
        rows.append(("time left", duration(view.seconds_left)))
    if view.metrics_url:
        rows.append(("metrics", view.metrics_url))
    parts = [table(rows)]
    if view.processes:
        parts.append(
            table([("role", "index", "pid", "node"), *((p.role, p.index, p.pid, p.node) for p in view.processes)])
        )
    if view.incidents:
        total, shown = sum(view.fault_counts.values()), view.incidents[-_SHOWN_INCIDENTS:]
        parts.append(f"  Incidents: the last {len(shown)} of {total}\n{describe_incidents(shown)}")
    if view.warning:
        parts.append(f"Warning: {view.warning}")
    if view.diagnosis:
        parts.append(describe_fault(view.diagnosis))
    return "\n\n".join(parts)


def one_line(view: RunView) -> str:
    parts = [view.state + (f" ({view.phase})" if view.phase else ""), f"{view.trained} of {view.num_rollout or '?'}"]
    if "rollout/raw_reward" in view.last_metrics:
        parts.append(f"reward {view.last_metrics['rollout/raw_reward']:.3f}")
    parts += [f"goodput {view.goodput:.0%}", f"incidents {sum(view.fault_counts.values())}"]
    return "  ".join(parts + [f"{duration(view.seconds_left or 0)} left"] * bool(view.seconds_left))


def incident_line(incident: Incident) -> str:
    fault, why = incident.fault, f" ({incident.reason})" if incident.reason else ""
    return f"! {fault.where}: {fault.kind}: {fault.cause} -> {incident.action}{why}"


def clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(at))


def is_a_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"


def _scores(metrics: dict[str, float]) -> Iterator[str]:
    for key in (key.removesuffix("-truncated_ratio") for key in metrics if key.endswith("-truncated_ratio")):
        passes = [name for name in metrics if name.startswith(f"{key}-pass@")]
        yield f"{key.removeprefix('eval/')} {metrics[key]:.3f} ({passes[-1][len(key) + 1 :]} {metrics[passes[-1]]:.3f})"


class Progress:
    """Follows the journal in a thread of its own, so that an output which nobody reads holds up nothing else."""

    def __init__(self, layout: Layout, *, screen: bool) -> None:
        """With `screen`, a terminal also gets a panel below the lines."""
        self._layout, self._follower = layout, Follower(layout.journal)
        self._screen = screen and is_a_terminal()
        self._broken_at: float | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="progress", daemon=True)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _follow(self) -> None:
        if not self._screen:
            return self._print_lines(lambda: None)
        from orchestrator.showing.screen import Screen

        with contextlib.suppress(OSError), Screen(stays=False) as screen:
            own = Follower(self._layout.journal)
            _above_the_screen.append(screen.say)
            try:
                self._print_lines(lambda: screen.show(read_view(self._layout, own)) if screen.is_stale else None)
            finally:
                _above_the_screen.clear()

    def _print_lines(self, between: Callable[[], None]) -> None:
        done = False
        while not done:
            done = self._done.wait(0.05)
            with contextlib.suppress(OSError, Refusal):
                between()
                for entry in self._follower.poll():
                    for line in (line for event in entry.events for line in self._lines(event, entry.time)):
                        mark = "[slime-run] " if self._follower.state.wrapping else ""
                        say(f"{mark}{clock(entry.time)}  {line}")

    def show_ending(self, *, finished: bool, fault: Fault | None) -> None:
        view, resume = read_view(self._layout), f"slime-run resume {shlex.quote(str(self._layout.root))}"
        resume = "the same command" if self._follower.state.wrapping else resume
        if fault:
            say(f"The run has stopped. {describe_fault(fault)}\nThen go on with: {resume}", sys.stderr)
        elif finished:
            faults, exact = sum(view.fault_counts.values()), "exact" if view.exact else "not exact"
            say(f"Finished {view.trained} rollouts. Incidents: {faults}. Goodput {view.goodput:.0%}, {exact}.")
        else:
            say(f"Stopped. Go on with: {resume}")

    def _lines(self, event: events.Event, at: float) -> Iterator[str]:
        match event:
            case events.Launched():
                state = self._follower.state
                yield (
                    "" if state.wrapping else f"beginning at rollout {state.steps}; "
                ) + f"metrics at {event.metrics_url}"
            case events.Attempted():
                yield f"starting the job at rollout {event.steps}" + (f". Lost: {event.lost}" if event.lost else "")
            case events.Checkpointed() if event.steps:
                yield f"checkpoint after rollout {event.steps - 1}"
            case events.Committed(metrics=row):
                figures = [form.format(row[name]) for name, form in _FIGURES.items() if name in row]
                figures += [f"{name} {row[key]:.0f}" for key, name in _LEFT_OUT.items() if row.get(key)]
                yield "  ".join(figures)
            case events.Evaluated():
                yield "  ".join(["evaluated:", *_scores(event.metrics)])
            case events.Exported():
                yield f"exported the weights after rollout {event.steps - 1} to {event.path}"
            case events.Warned() if event.text:
                yield f"Warning: {event.text}"
            case events.Saved():
                yield f"checkpoint after rollout {event.checkpoint.weights.steps - 1}"
            case events.Rewound():
                yield f"going back to rollout {event.steps}"
            case events.Diverged():
                yield f"no longer exact: {event.reason}"
            case events.Replaying():
                yield f"replaying {event.steps} stored {'batch' if event.steps == 1 else 'batches'}"
            case events.Replayed():
                yield "no longer exact: the replay ended in other bits than the first time"
            case events.Noticed(incident=incident):
                if incident.charged and not incident.recovered_at:
                    self._broken_at = self._broken_at or incident.detected_at
                yield incident_line(incident)
            case events.Recovered() if self._broken_at:
                yield f"recovered in {at - self._broken_at:.1f} s"
                self._broken_at = None
