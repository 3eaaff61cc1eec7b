"""`/metrics`. Every scrape is a fresh view of the journal, so counters are right across restarts and resumes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import get_args

import psutil
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from health.config import MetricsConfig
from health.faults import Refusal
from health.limits import descriptors
from health.view import Phase, RunView, State

_FROM_LAST_ROLLOUT = {
    "rollout/raw_reward": ("reward", "Mean reward of the last rollout."),
    "rollout/response_len/mean": ("response_length_tokens", "Mean response length of the last rollout."),
    "train/loss": ("loss", "Loss of the last step."),
    "train/grad_norm": ("gradient_norm", "Gradient norm of the last step, before clipping."),
    "perf/step_time": ("step_duration_seconds", "Duration of the last rollout and its step."),
}


class RunCollector(Collector):
    def __init__(self, view: Callable[[], RunView]) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        view = self._view()
        yield _gauge("rollouts_trained", "Rollouts trained on, in the surviving history.", view.trained)
        yield _gauge("rollouts_planned", "The run's num_rollout.", view.num_rollout)
        yield _gauge("goodput_ratio", "Share of time since the first rollout that went to kept work.", view.goodput)
        yield _gauge("exact", "1 while the result equals that of an undisturbed run.", view.exact)
        if view.checkpoint_time is not None:
            yield _gauge("checkpoint_timestamp_seconds", "When the newest checkpoint was made.", view.checkpoint_time)
        for key, (name, text) in _FROM_LAST_ROLLOUT.items():
            if key in view.last_metrics:
                yield _gauge(name, text, view.last_metrics[key])
        for label, choices, current in (("state", State, view.state), ("phase", Phase, view.phase)):
            family = GaugeMetricFamily(f"slime_run_{label}", f"1 for the run's current {label}.", labels=[label])
            for choice in get_args(choices):
                family.add_metric([choice], choice == current)
            yield family
        faults = CounterMetricFamily("slime_run_faults", "Faults noticed.", labels=["role", "kind"])
        for key, count in view.fault_counts.items():
            faults.add_metric(key.split("/"), count)
        yield faults
        yield from _descriptors(view)


def _descriptors(view: RunView) -> Iterator[Metric]:
    used = GaugeMetricFamily("slime_run_open_fds", "Open descriptors of a local process.", labels=["role", "index"])
    limit = GaugeMetricFamily("slime_run_max_fds", "Descriptor limit of a local process.", labels=["role", "index"])
    for process in view.processes:
        with contextlib.suppress(psutil.Error):
            if process.is_local:
                for family, value in zip((used, limit), descriptors(process.pid), strict=True):
                    family.add_metric([process.role, str(process.index)], value)
    yield from (used, limit)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"slime_run_{name}", text, value)


def serve(config: MetricsConfig, view: Callable[[], RunView]) -> str:
    """Serves until the process ends, and returns the URL. If the default port is taken, a free one will do."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(RunCollector(view))
    try:
        server, _ = start_http_server(config.port, config.host, registry)
    except OSError as error:
        if config.port == MetricsConfig().port:
            return serve(MetricsConfig(config.host, 0), view)
        raise Refusal(
            f"Cannot serve metrics on {config.host}:{config.port}: {error.strerror}. "
            "Set metrics.port to another port, or to 0 for a free one."
        ) from error
    host = f"[{config.host}]" if ":" in config.host else config.host
    return f"http://{host}:{server.server_port}/metrics"
