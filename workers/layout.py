"""Where things lie in a run folder."""

from pathlib import Path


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
        self.logs = self.root / "logs"

    @property
    def folders(self) -> list[Path]:
        return [self.journal, self.data, self.samples, self.batches, self.checkpoints, self.exchange, self.logs]

    def log(self, role: str, index: int = 0) -> Path:
        return self.logs / f"{role}-{index}.log"


def rollout_prefix(lineage: int, rollout_id: int) -> str:
    """How the names of a rollout's sample logs and batch files begin. They sort in the order of their making."""
    return f"{lineage:04d}-{rollout_id:08d}-"
