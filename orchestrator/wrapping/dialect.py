"""What `wrap` must know of a kind of job. This one knows nothing, and serves any command."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from health.faults import Fault
from health.view import Phase
from orchestrator.events import Job

_STEP = r"(?i)\b(?:rollout|step|iter|iteration)(?:[ _]id)?[ :=]+(\d+)"


class Resume(NamedTuple):
    command: Sequence[str]
    steps: int | None = None
    """How many rollouts its checkpoint has behind it, if that can be known."""
    lost: str = ""
    env: dict[str, str] = {}


class News(NamedTuple):
    """What a line of output says."""

    sign: str | None = None
    """Counts as life, unless it repeats."""
    phase: Phase | None = None
    began: int | None = None
    """A rollout that is under way."""
    trained: int | None = None
    metrics: dict[str, float] = {}
    failed: bool = False
    """The job has given up, though it may yet exit with 0."""
    fault: Fault | None = None
    name: str = ""


class Dialect:
    kind: Literal["slime", "trinity", "generic"] = "generic"
    num_rollout = 0
    saves_to = ""
    heals_engines = False
    """Whether it replaces its engines by itself."""

    def __init__(self, command: Sequence[str], progress: re.Pattern[str] | None) -> None:
        self.command, self._progress = command, progress
        self._numbered = progress is not None

    def resume(self, job: Job, *, first: bool, known: int, below: int | None) -> Resume:
        """Makes its files ready. `known` is the checkpoint last seen, and `below` one that is not to be used."""
        return Resume(self.command, env=one_wandb_run(job))

    def read(self, line: str) -> News | None:
        """Until a step has been seen, any output is a sign of life."""
        if found := re.search(self._progress or _STEP, line):
            self._numbered = True
            step = found[1] if found.re.groups else None
            if step and step.isascii() and step.isdecimal() and len(step) < 16:
                return News(step, trained=int(step))
            return News(line)
        return None if self._numbered else News(line)

    def saved_steps(self) -> int | None:
        """How many rollouts its newest whole checkpoint has behind it."""
        return None

    def prune(self, keep: int) -> None:
        pass

    def is_short(self, began: int, steps: int) -> bool:
        """Whether an exit with 0 came too early."""
        return False


def one_wandb_run(job: Job) -> dict[str, str]:
    return {"WANDB_RUN_ID": job.tag[:16], "WANDB_RESUME": "allow"}
