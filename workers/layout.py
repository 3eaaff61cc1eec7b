"""Where things lie in a run folder."""

import tempfile
from pathlib import Path

_LONGEST_TEMP = 16  # Ray puts sockets 70 characters below its folder, and a socket's path may have 107.


class Layout:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.marker = self.root / "run.json"
        self.lock = self.root / "lock"
        self.stop_request = self.root / "stop"
        self.reserve = self.root / "reserve"
        self.metrics = self.root / "metrics.jsonl"
        self.journal = self.root / "journal"
        self.data = self.root / "data"
        self.samples = self.root / "samples"
        self.batches = self.root / "batches"
        self.checkpoints = self.root / "checkpoints"
        self.exchange = self.root / "exchange"
        self.exports = self.root / "exports"
        self.logs = self.root / "logs"

    @property
    def folders(self) -> list[Path]:
        return [self.journal, self.data, self.samples, self.batches, self.checkpoints, self.exchange, self.logs]

    def log(self, role: str, index: int = 0) -> Path:
        return self.logs / f"{role}-{index}.log"


def scratch_of(launch: str) -> str:
    """The embedded Ray's folder, outside the run folder. The names of the engines' begin with it."""
    temp = tempfile.gettempdir()
    return f"{temp if len(temp) <= _LONGEST_TEMP else '/tmp'}/slime-{launch}"


def rollout_prefix(lineage: int, rollout_id: int) -> str:
    """How the names of a rollout's sample logs and batch files begin. They sort in the order of their making."""
    return f"{lineage:04d}-{rollout_id:08d}-"
