"""The geometry of the report's charts. However long the run, each has a bounded number of shapes."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 1000, 200
_POINTS = 400


class Curve(NamedTuple):
    line: str
    band: str
    """From the least to the greatest of the rollouts that share a point."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[tuple[float, float]]
    marks: list[int]


def ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """About five round numbers between the two."""
    rough = max((high - low) / 5, least) or 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def curve(points: Sequence[tuple[int, float]], marks: Sequence[int]) -> Curve | None:
    if not points:
        return None
    values = [value for _, value in points]
    margin = (max(values) - min(values)) * 0.06 or abs(values[0]) * 0.1 or 0.5
    low, high, first = min(values) - margin, max(values) + margin, points[0][0]
    last = max(points[-1][0], first + 1, *marks)

    def x(rollout_id: float) -> float:
        return round(WIDTH * (rollout_id - first) / (last - first), 1)

    def y(value: float) -> float:
        return round(HEIGHT * (high - value) / (high - low), 1)

    size = math.ceil(len(points) / _POINTS)
    bins = [(x(points[at][0]), values[at : at + size]) for at in range(0, len(points), size)]
    middle = [(place, y(statistics.fmean(own))) for place, own in bins]
    band = [(place, y(max(own))) for place, own in bins] + [(place, y(min(own))) for place, own in reversed(bins)]
    return Curve(
        _path(middle),
        _path(band),
        [(x(tick), f"{tick:,.0f}") for tick in ticks(first, last, 1)],
        [(y(tick), f"{tick:.4g}") for tick in ticks(low, high)],
        middle if len(middle) <= 60 else [],
        sorted({round(x(mark)) for mark in marks if mark >= first})[:: max(1, len(marks) // 100)],
    )


def _path(shape: list[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in shape)
