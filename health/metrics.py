"""What `/metrics` holds. Every scrape is a fresh view of the journal, so counters are right across restarts."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from health import processes
from health.processes import Process, Vitals
from health.totals import BOUNDS, Totals, labelled
from health.view import Phase, RunView, State

_FROM_LAST_ROLLOUT = {
    "rollout/raw_reward": ("reward", "Mean reward of the last rollout."),
    "rollout/response_len/mean": ("response_length_tokens", "Mean response length of the last rollout."),
    "train/loss": ("loss", "Loss of the last step."),
    "train/grad_norm": ("gradient_norm", "Gradient norm of the last step, before clipping."),
    "perf/step_time": ("step_duration_seconds", "Duration of the last rollout and its step."),
}
_COUNTERS = {
    "tokens": ("generated_tokens", "Tokens generated, kept or not."),
    "groups": ("groups", "Groups in stored batches."),
    "set aside": ("groups_set_aside", "Groups that got no score."),
    "replayed": ("steps_replayed", "Committed steps that were trained again from stored batches."),
    "redone": ("rollouts_redone", "Rollouts that were dropped by going back to a checkpoint."),
    "lost": ("lost_seconds", "Time since the first rollout that did not go to kept work."),
}
_LABELLED = {
    "restarts": ("restarts", "Faults that were answered with a restart.", ["role", "kind"]),
    "errors": ("engine_errors", "Requests to an engine that failed.", ["engine"]),
    "seconds": ("activity_seconds", "Time in each phase, and starting, recovering or stopped.", ["activity"]),
}
_HISTOGRAMS = {
    "detect": ("fault_detection_seconds", "From the last sign of life until a fault was noticed."),
    "recover": ("fault_recovery_seconds", "From then until every part was in order."),
    "latency": ("engine_request_duration_seconds", "Requests to an engine that succeeded."),
}


class Sources(NamedTuple):
    view: Callable[[], RunView]
    remote: Callable[[], dict[Process, Vitals]]
    disk: Path
    """Where the checkpoints go."""


class RunCollector(Collector):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        view = self._sources.view()
        yield from _progress(view)
        faults = ((key.split("/"), count) for key, count in view.fault_counts.items())
        yield _family(CounterMetricFamily, "faults", "Faults noticed.", ["role", "kind"], faults)
        yield from _totals(view.totals)
        yield from _workers(view, self._sources.remote() | processes.vitals(view.processes))
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(next(filter(Path.exists, (self._sources.disk, *self._sources.disk.parents))))
            yield _gauge("disk_free_bytes", "Room on the checkpoints' disk.", disk.free)
            yield _gauge("disk_size_bytes", "Size of the checkpoints' disk.", disk.total)


def _progress(view: RunView) -> Iterator[Metric]:
    saved_at = view.checkpoint_time or view.start_time
    for name, text, value in (
        ("rollouts_trained", "Rollouts trained on, in the surviving history.", view.trained),
        ("rollouts_planned", "The run's num_rollout.", view.num_rollout),
        ("remaining_seconds", "Time left at the recent pace.", view.seconds_left),
        ("progress_timestamp_seconds", "When the launch began, or last trained on a rollout.", view.progress_time),
        ("goodput_ratio", "Share of time since the first rollout that went to kept work.", view.goodput),
        ("exact", "1 while the result equals that of an undisturbed run.", view.exact),
        ("checkpoint_timestamp_seconds", "When the newest checkpoint was made.", view.checkpoint_time),
        ("checkpoint_age_seconds", "Since then, or else since the first rollout.", saved_at and time.time() - saved_at),
        *((name, text, view.last_metrics.get(key)) for key, (name, text) in _FROM_LAST_ROLLOUT.items()),
    ):
        if value is not None:
            yield _gauge(name, text, value)
    for label, choices, current in (("state", State, view.state), ("phase", Phase, view.phase)):
        values = (([choice], choice == current) for choice in get_args(choices))
        yield _family(GaugeMetricFamily, label, f"1 for the run's current {label}.", [label], values)


def _totals(totals: Totals) -> Iterator[Metric]:
    for key, (name, text) in _COUNTERS.items():
        yield CounterMetricFamily(f"slime_run_{name}", text, totals.get(key, 0))
    for key, (name, text, labels) in _LABELLED.items():
        yield _family(CounterMetricFamily, name, text, labels, labelled(totals, key))
    for key, (name, text) in _HISTOGRAMS.items():
        counts = itertools.accumulate(totals.get(f"{key}/{place}", 0) for place in range(len(BOUNDS)))
        buckets = list(zip(map(floatToGoString, BOUNDS), counts, strict=True))
        yield HistogramMetricFamily(f"slime_run_{name}", text, buckets, totals.get(f"{key}/sum", 0))


def _workers(view: RunView, vitals: dict[Process, Vitals]) -> Iterator[Metric]:
    labels = ["role", "index"]
    crew = {(process.role, str(process.index)): process for process in view.processes}
    up = {key: process in vitals for key, process in crew.items()}
    up |= {(i.fault.role, str(i.fault.index)): False for i in view.incidents if i.is_open}
    yield _family(GaugeMetricFamily, "worker_up", "1 if it is alive, and is not being replaced.", labels, up.items())
    for name, text, field in (
        ("open_fds", "Open descriptors of a process.", "descriptors"),
        ("max_fds", "Descriptor limit of a process.", "descriptor_limit"),
        ("memory_bytes", "Memory that a process holds alone.", "memory"),
    ):
        values = ((key, getattr(vitals[process], field)) for key, process in crew.items() if process in vitals)
        yield _family(GaugeMetricFamily, name, text, labels, values)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"slime_run_{name}", text, value)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    labels: list[str],
    values: Iterable[tuple[Iterable[str], float]],
) -> Metric:
    family = kind(f"slime_run_{name}", text, labels=labels)
    for own, value in values:
        family.add_metric(list(own), value)
    return family
