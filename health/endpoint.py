"""Serving `/metrics`, for long enough that Prometheus sees how the run ended."""

import collections
import threading
import time
from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server

from health.config import MetricsConfig
from health.faults import Refusal
from health.metrics import RunCollector, Sources

_LONGEST_INTERVAL = 60.0


class Endpoint:
    def __init__(self, config: MetricsConfig, sources: Sources) -> None:
        """Serves until the process ends. If the default port is taken, a free one will do."""
        registry = CollectorRegistry(auto_describe=False)
        registry.register(RunCollector(sources))
        for port in (config.port, 0):
            try:
                server, _ = start_http_server(port, config.host, registry)
                break
            except OSError as error:
                if port != MetricsConfig().port:
                    raise Refusal(
                        f"Cannot serve metrics on {config.host}:{config.port}: {error.strerror}. "
                        "Set metrics.port to another port, or to 0 for a free one."
                    ) from error
        self._scrapes, self._scraped = collections.deque[float](maxlen=2), threading.Event()
        self._serve: Any = server.get_app()
        server.set_app(self._answer)
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{server.server_port}/metrics"

    @property
    def is_scraped(self) -> bool:
        return bool(self._scrapes) and time.monotonic() - self._scrapes[-1] < 2 * _LONGEST_INTERVAL

    def wait_for_a_scrape(self, most: float) -> None:
        interval = self._scrapes[-1] - self._scrapes[0] or _LONGEST_INTERVAL
        self._scraped = threading.Event()  # One that is under way has seen an older view.
        if self._scraped.wait(min(most, 1.25 * min(interval, _LONGEST_INTERVAL) + 1)):
            time.sleep(0.2)  # For its answer to leave.

    def _answer(self, request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        scraped, answer = self._scraped, self._serve(request, respond)
        if "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS" in request:
            self._scrapes.append(time.monotonic())
            scraped.set()
        return answer
