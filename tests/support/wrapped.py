"""Real runs of `wrap`, around the job in job/train.py."""

import json
import sys

from tests.support.runs import SUPPORT, Job

DIE = "os.kill(os.getpid(), 9)"
ROLLOUTS, BATCH = 10, 2


class Wrapped(Job):
    own_traceback = "/orchestrator/"

    def __init__(self, home, assets):
        super().__init__(home, assets)
        self.save, self.program = home / "save", SUPPORT / "job/train.py"

    def on(self, cluster):
        self.env |= cluster.env | {"RAY_ADDRESS": cluster.address, "TEST_CONTROL": str(self.control)}
        return self

    def line(self, *flags):
        usual = f"--num-rollout {ROLLOUTS} --rollout-batch-size {BATCH} --save-interval 2".split()
        return [sys.executable, self.program, "--control", self.control, "--save", self.save, *usual, *flags]

    def wrap(self, *options, flags=(), command=None, prefix=()):
        line = command or self.line(*flags)
        return self._start(
            ["wrap", "--run-dir", self.layout.root, "metrics.port=0", *options, "--", *line], prefix=prefix
        )

    def traps(self, **code):
        for name, text in code.items():
            self.script(name.replace("_always", ".always").replace("_", "-"), text)
        return self

    @property
    def trail(self):
        return path.read_text().split() if (path := self.control / "trail").exists() else []

    @property
    def causes(self):
        return [incident.fault.cause for incident in self.state.incidents]

    def finish_whole(self):
        """Each prompt was trained on once, in order."""
        self.finish()
        model = json.loads((self.save / f"iter_{ROLLOUTS - 1:07d}/__0_0.distcp").read_text())
        assert model == list(range(ROLLOUTS * BATCH)), self.output
        assert [row["rollout_id"] for row in self.rows] == list(range(ROLLOUTS)), self.output
        assert (self.view.state, self.view.processes) == ("finished", [])
        assert all(incident.recovered_at for incident in self.view.incidents)
        return self
