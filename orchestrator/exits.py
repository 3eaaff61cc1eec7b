"""Exit codes."""

FINISHED = 0
REFUSED = 2
FAILED = 3
STOPPED = 75
