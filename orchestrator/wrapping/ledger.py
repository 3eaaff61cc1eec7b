"""A wrapped job's progress, as events and as rows of metrics.jsonl."""

import statistics
import time

from orchestrator import events, metrics_file
from workers.layout import Layout

_KEPT = "perf/kept_time"


class Ledger:
    def __init__(self, layout: Layout) -> None:
        self._rows = metrics_file.rows_of(layout)
        self._end = sum(len(metrics_file.row(row)) for row in self._rows)
        self._kept = sum(row[_KEPT] for row in self._rows)
        self._last_at: float | None = None

    def attempted(self, steps: int, lost: str) -> events.Attempted:
        self._cut_back(steps)
        self._last_at = None
        return events.Attempted(steps, lost, self._end, self._kept)

    def progressed(self, rollout_id: int, metrics: dict[str, float]) -> events.Progressed:
        """An attempt's first rollout cannot be told from its start, so it counts as much as the last ones did."""
        self._cut_back(rollout_id)
        now, recent = time.time(), [row[_KEPT] for row in self._rows[-9:]]
        seconds = now - self._last_at if self._last_at else statistics.median(recent or [0.0])
        self._rows.append(row := metrics | {"rollout_id": float(rollout_id), "time": now, _KEPT: seconds})
        self._end, self._kept, self._last_at = self._end + len(metrics_file.row(row)), self._kept + seconds, now
        return events.Progressed(row, self._end, self._kept)

    def _cut_back(self, rollout_id: int) -> None:
        for row in metrics_file.cut_back(self._rows, rollout_id):
            self._end, self._kept = self._end - len(metrics_file.row(row)), self._kept - row[_KEPT]
