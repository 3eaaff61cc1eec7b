"""`report`: a run as one HTML file, with no script and nothing to fetch."""

import contextlib
import statistics
import time
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from msgspec import Struct, field

from health.diagnosis import log_tail
from health.faults import FaultError, Incident, Refusal
from health.text import duration, printable, redact, secrets
from health.totals import labelled
from health.view import ACTIVE
from orchestrator import events, metrics_file
from orchestrator.journal import Follower, history
from orchestrator.showing import charts
from orchestrator.showing.timeline import timeline
from orchestrator.state import State
from orchestrator.status import read_view
from workers.layout import Layout
from workers.records import write_whole
from workers.store import read_groups

_STACK_BYTES, _SAMPLE_CHARACTERS, _SAMPLES = 2**17, 4000, 3
_MILESTONES = events.Planned, events.Launched, events.Staffed, events.Noticed, events.Ended


class _Row(Struct):
    rollout_id: int
    reward: float | None = field(default=None, name="rollout/raw_reward")
    seconds: float | None = field(default=None, name="perf/step_time")


def write_report(layout: Layout, path: Path) -> Path:
    hidden = secrets()
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(redact(value, hidden)) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": duration, "date": lambda at: time.strftime("%F %T", time.localtime(at))}
    page = templates.get_template("report.html.jinja").render(_contents(layout))
    try:
        write_whole(path, [page.encode()])
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}. --output names another file.") from error
    return path


def _contents(layout: Layout) -> dict[str, Any]:
    follower = Follower(layout.journal)
    view, state = read_view(layout, follower), follower.state
    entries = list(history(layout.journal, *_MILESTONES))
    noticed = (event.incident for entry in entries for event in entry.events if isinstance(event, events.Noticed))
    evidence = {(incident.detected_at, incident.fault.cause): incident.fault.evidence for incident in noticed}
    total, rows = sum(view.fault_counts.values()), _rows(layout, state)
    numbered = list(enumerate(view.incidents, total - len(view.incidents) + 1))
    marks = [incident.rollout_id for incident in view.incidents]
    recoveries = [i.recovered_at - i.detected_at for i in view.incidents if i.charged and i.recovered_at]
    spent = {name: seconds for (name,), seconds in labelled(view.totals, "seconds") if seconds >= 0.05}
    return {
        "name": layout.root.name,
        "subject": " ".join(state.wrapping.job.command[:2]) if state.wrapping else state.settings.get("model", ""),
        "view": view,
        "now": time.time(),
        "zone": time.strftime("%Z"),
        "total": total,
        "recovery": statistics.median(recoveries) if recoveries else None,
        "reward": charts.curve([(row.rollout_id, row.reward) for row in rows if row.reward is not None], marks),
        "pace": charts.curve([(row.rollout_id, row.seconds) for row in rows if row.seconds is not None], marks),
        "timeline": timeline(entries, numbered, time.time() if view.state in ACTIVE else state.last_at),
        "spent": sorted(spent.items(), key=lambda item: -item[1]),
        "incidents": [
            (number, i, evidence.get((i.detected_at, i.fault.cause), ""), _stacks(layout, i)) for number, i in numbered
        ],
        "samples": _samples(layout, state),
    }


def _rows(layout: Layout, state: State) -> list[_Row]:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if len(content := layout.metrics.read_bytes()) >= state.metrics_end:
            return msgspec.json.Decoder(_Row).decode_lines(content[: state.metrics_end])
    return msgspec.convert(metrics_file.rows_of(layout), list[_Row], strict=False)


def _stacks(layout: Layout, incident: Incident) -> str:
    if not incident.stacks:
        return ""
    return log_tail(layout.logs / Path(incident.stacks).name, most=_STACK_BYTES) or "Only the last 20 dumps are kept."


def _samples(layout: Layout, state: State) -> list[tuple[float, str, str]]:
    """The best and the worst of the last batch."""
    found: list[tuple[float, str, str]] = []
    with contextlib.suppress(FaultError, OSError):
        for group in read_groups(layout, state.history[-1].lesson.shards if state.history else ()):
            prompt = str(group.prompt)[-_SAMPLE_CHARACTERS:]
            found += [(each.reward or 0.0, prompt, each.text[:_SAMPLE_CHARACTERS]) for each in group.completions]
    found.sort(reverse=True)
    return found if len(found) <= 2 * _SAMPLES else found[:_SAMPLES] + found[-_SAMPLES:]
