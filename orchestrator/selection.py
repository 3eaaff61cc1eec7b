"""Which prompts make a batch: the first that pass, in the order of their drawing, whenever their verdicts arrive."""

from collections.abc import Mapping
from typing import NamedTuple

from workers.rollout.messages import Verdict

_REJECTED = ("filtered", "too long")


class Tally(NamedTuple):
    drawn: int
    """The prompts before this position are wanted. It only grows, and where it ends does not depend on timing."""
    settled: int
    """Those before this one have an outcome. When the batch is `full`, the others are put back."""
    dropped: list[int]
    full: bool


def tally(verdicts: Mapping[int, Verdict], start: int, wanted: int, at_a_time: int | None) -> Tally:
    """Without `at_a_time`, one more prompt is drawn for each that is dropped."""

    def enough(drawn: int, lost: int) -> int:
        short, size = max(0, start + wanted + lost - drawn), at_a_time or 1
        return drawn + -(-short // size) * size

    drawn, position, dropped = enough(start, 0), start, list[int]()
    while position - start - len(dropped) < wanted:
        if (verdict := verdicts.get(position)) is None:
            certain = sum(later > position and each.outcome in _REJECTED for later, each in verdicts.items())
            return Tally(enough(drawn, len(dropped) + certain), position, dropped, full=False)
        if verdict.outcome in _REJECTED or (verdict.outcome == "spare" and drawn - start - len(dropped) > wanted):
            dropped.append(position)
            drawn = enough(drawn, len(dropped))
        position += 1
    return Tally(drawn, position, dropped, full=True)


def whole_set(verdicts: Mapping[int, Verdict], count: int) -> Tally:
    """For evaluation, where nothing takes a dropped prompt's place."""
    settled = next((position for position in range(count) if position not in verdicts), count)
    dropped = [position for position in range(settled) if verdicts[position].outcome in _REJECTED]
    return Tally(count, settled, dropped, full=settled == count)
