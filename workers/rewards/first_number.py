"""The demo's reward, which is also the smallest example of a plug-in."""

import re

from workers.samples import Sample


def score(args: object, sample: Sample) -> float:
    """1 if the first number in the response is the label."""
    number = re.search(r"\d+", sample.response)
    return float(number is not None and number[0] == str(sample.label))
