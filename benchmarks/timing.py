"""Timing commands, and saying what the times were."""

import statistics
import subprocess
import sys
import time


def command(*arguments, **options):
    """The seconds that a slime-run command takes."""
    began = time.monotonic()
    line = [sys.executable, "-m", "slime_run", *map(str, arguments)]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL, **options)
    return time.monotonic() - began


def spread(values, unit=" s"):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"
