"""Counters and histograms as one flat dict, which is easy to journal and to add up. A key is `name/label/...`."""

import bisect
from collections.abc import Iterator

Totals = dict[str, float]

BOUNDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0, float("inf"))
"""In seconds. They are a part of the run folder's format."""


def add(totals: Totals, key: str, amount: float = 1) -> None:
    totals[key] = totals.get(key, 0) + amount


def observe(totals: Totals, name: str, seconds: float) -> None:
    add(totals, f"{name}/{bisect.bisect_left(BOUNDS, seconds)}")
    add(totals, f"{name}/sum", max(0.0, seconds))


def labelled(totals: Totals, name: str) -> Iterator[tuple[list[str], float]]:
    return ((key.split("/")[1:], value) for key, value in totals.items() if key.startswith(f"{name}/"))
