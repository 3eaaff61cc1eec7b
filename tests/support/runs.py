"""Real runs of the real command, and ways to steer them from outside."""

import collections
import contextlib
import glob
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import torch
import uv
from safetensors.torch import load_file

from health import processes
from orchestrator import events
from orchestrator.injector import Strike, Target
from orchestrator.journal import Follower, history
from orchestrator.status import read_view
from workers.layout import Layout, scratch_of
from workers.records import from_lines

SUPPORT = Path(__file__).parent
ROLLOUTS, SAMPLES = 8, 16
PATIENCE = 180
QUICK = ("health.frozen_timeout=3", "health.stall_timeout=10")
PATIENT = "health.frozen_timeout=60"  # For tests that pause a process to aim another fault.
UV_RUN = uv.find_uv_bin(), "run", "--offline", "--no-project", "--no-cache", "--python", sys.executable


def settings(assets):
    schedule = {"lr": 1e-3, "lr_warmup_iters": 2, "lr_decay_style": "cosine", "lr_decay_iters": 40}
    return {
        "model": f"{assets}/model",
        "data": {"path": f"{assets}/data.jsonl"},
        "reward": {"path": f"{SUPPORT}/reward.py:score", "timeout": 600, "max_processes": 9},
        "rollout": {"num_rollout": ROLLOUTS, "batch_size": 4, "n_samples_per_prompt": 4, "max_response_len": 16},
        "engine": {"threads": 1},
        "trainer": {**schedule, "weight_decay": 0.1, "threads": 1, "max_tokens_per_gpu": 100},
        "checkpoint": {"interval": 3},
        "metrics": {"port": 0},
    }


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Job:
    """One run folder, over any number of launches."""

    own_traceback = "Traceback"

    def __init__(self, home, assets):
        self.home, self.control, self.layout = home, home / "control", Layout(home / "run")
        self.control.mkdir(parents=True, exist_ok=True)
        self.config = home / "config.yaml"
        self.config.write_text(json.dumps(settings(assets)))
        self.env = os.environ | {"TEST_CONTROL": str(self.control), "PYTHONPATH": str(SUPPORT / "site")}
        self.target = None
        self.spared = list
        """Gives the processes that are not the run's, though they share its environment."""

    def launch(self, *arguments, **options):
        return self._start(["launch", self.config, "--run-dir", self.layout.root, *arguments], **options)

    def resume(self, *arguments, **options):
        return self._start(["resume", self.layout.root, *arguments], **options)

    def command(self, *arguments, **options):
        """Any other command, run to its end."""
        command = [sys.executable, "-P", "-m", "slime_run", *map(str, arguments)]
        options = {"env": self.env, "cwd": self.home, "timeout": 2 * PATIENCE} | options
        return subprocess.run(command, capture_output=True, text=True, **options)

    def _start(self, arguments, **options):
        with (self.home / "output").open("wb") as output:
            self.target = Target(arguments, self.layout.root, output, **{"env": self.env, "cwd": self.home} | options)
        return self

    @property
    def output(self):
        return (self.home / "output").read_text()

    @property
    def state(self):
        return Follower(self.layout.journal).state

    @property
    def view(self):
        return read_view(self.layout)

    def events(self, kind):
        return [event for entry in history(self.layout.journal) for event in entry.events if isinstance(event, kind)]

    @property
    def incidents(self):
        return [(i.fault.role, i.fault.kind, i.action) for i in self.state.incidents]

    @property
    def rows(self):
        return [json.loads(line) for line in self.layout.metrics.read_text().splitlines()]

    @property
    def calls(self):
        """How often each sample was scored."""
        return collections.Counter(map(int, (self.control / "calls").read_text().split()))

    def wait_for(self, condition, rest=0.0):
        deadline = time.monotonic() + PATIENCE
        for view in self.target.views():
            if condition(view):
                return view
            assert time.monotonic() < deadline, f"waited in vain:\n{self.output}"
            time.sleep(rest)
        raise AssertionError(f"the launcher exited with {self.target.launcher.returncode}:\n{self.output}")

    def hold(self, rollout_id):
        """That rollout will stop with half of its groups scored."""
        (self.control / f"held-{rollout_id}").unlink(missing_ok=True)
        (self.control / "next").symlink_to(str(rollout_id))
        (self.control / "next").replace(self.control / "hold")
        return self

    def reach(self, rollout_id):
        """Lets the run go on until it is held at that rollout, and in good order."""
        self.hold(rollout_id)
        held = self.control / f"held-{rollout_id}"

        def is_there(view):
            there = view.state == "running" and view.trained == rollout_id and held.exists()
            return there and _whole(view, external=self.state.settings["engine.urls"])

        return self.wait_for(is_there, rest=0.08)  # It will stay there, and looking takes the run's CPU.

    def release(self):
        (self.control / "hold").unlink(missing_ok=True)
        return self

    def process(self, role, index=0):
        def find(view):
            return next((p for p in view.processes if (p.role, p.index) == (role, index)), None)

        return find(self.wait_for(find))

    def pids(self):
        return {(p.role, p.index): p.pid for p in self.view.processes if p.role != "reward"}

    def strike(self, how, role, index=0):
        self.wait_for(lambda view: self.target.hit(Strike(how, role, index), view))
        return self.target.hits[-1]

    def lose_snapshots(self, rank=0):
        """Kills both processes that hold them, before a new agent can take them over."""
        with paused(self.process("trainer_actor", rank)):
            self.strike("kill", "agent")
            return self.strike("kill", "trainer_actor", rank)

    def recovery(self, hit):
        """The incident that answers a hit, once it is over."""

        def find(view):
            own = [i for i in view.incidents if i.fault.role == hit.process.role and i.detected_at >= hit.at]
            return own[0] if own and own[0].recovered_at else None

        return find(self.wait_for(find))

    @contextlib.contextmanager
    def stalled_in(self, phase, role, index=0):
        """Runs from a held rollout into the next such phase, and keeps it there, by pausing a process that it needs.

        The process that is named is paused too, and a call is on its way to it. The next rollout is held.
        """
        now, victim = self.view.trained, self.process(role, index)
        needed = self.process({"train": "trainer", "sync": "engine", "generate": "tokenizer"}[phase])
        self.wait_until_generated()
        with contextlib.ExitStack() as stack:
            with paused(needed) if needed != victim and phase == "generate" else contextlib.nullcontext():
                if needed == victim or phase != "generate":
                    stack.enter_context(paused(needed))
                self.hold(now + 1)
                self.wait_for(lambda view: (view.phase, view.trained) == (phase, now + (phase != "train")))
                stack.enter_context(paused(victim))
            time.sleep(0.3)
            yield victim

    def wait_until_generated(self):
        """Until the held rollout has no request under way."""
        until(lambda: len(self._logged(self.view.trained)) == SAMPLES)

    def _logged(self, rollout_id):
        paths = self.layout.samples.glob(f"*-{rollout_id:08d}-*")
        return {json.loads(body)["index"] for path in paths for body, _ in from_lines(path.read_bytes())}

    def inject(self, process, code):
        """Runs code in the process's main thread, and waits until it has begun."""
        began = self.control / f"began-{time.monotonic_ns()}"
        (self.control / f"{process.pid}.py").write_text(f"open({str(began)!r}, 'w').close()\n{textwrap.dedent(code)}")
        assert processes.send(process, signal.SIGRTMIN + 1)
        until(began.exists)

    def script(self, name, code):
        """`on_start`, `on_fork` or the reward's `twist`."""
        (self.control / "draft").write_text(textwrap.dedent(code))
        (self.control / "draft").replace(self.control / f"{name}.py")
        return self

    def tree(self):
        return [root := psutil.Process(self.target.launcher.pid), *root.children(recursive=True)]

    def kill_everything(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            signal_all(self.tree(), number)
        self.target.launcher.wait()
        until(lambda: set(self.leftovers()) <= set(self.spared()))

    def finish(self, code=0):
        """Waits for the launcher, and checks that it left nothing."""
        assert self.target.launcher.wait(2 * PATIENCE) == code, self.output
        assert set(self.leftovers()) - set(self.spared()) == set(), self.output
        assert self.own_traceback not in self.output or code == 3, self.output
        if self.layout.journal.exists():
            assert not any(glob.glob(f"{scratch_of(launch.id)}*") for launch in self.events(events.Launched))
        return self

    def leftovers(self):
        """Whatever the journal ever named, and whatever else inherited this job's environment."""
        named = self.events(events.Staffed) if self.layout.journal.exists() else []
        alive = {p.pid for staffed in named for p in staffed.processes if p.is_alive()}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_CONTROL") == str(self.control):
                    alive.add(process.pid)
        return [psutil.Process(pid) for pid in alive if psutil.pid_exists(pid)]

    def tensors(self):
        """The final weights and optimizer state, read from the files themselves."""
        folder = self.layout.checkpoints / self.state.checkpoints[-1].name
        shards = {path: path.stem.partition("-")[2] for path in folder.iterdir()}
        return {key + shard: value for path, shard in shards.items() for key, value in load_file(path).items()}

    def differs_from(self, other):
        ours, theirs = self.tensors(), other.tensors()
        assert ours.keys() == theirs.keys()
        return [name for name in ours if not torch.equal(ours[name].view(torch.int32), theirs[name].view(torch.int32))]

    def finish_as(self, reference):
        self.release().finish()
        assert self.differs_from(reference) == [], self.output
        assert list(map(_timeless, self.rows)) == list(map(_timeless, reference.rows))
        assert [row["rollout_id"] for row in self.rows] == list(range(len(self.rows)))
        view = self.view
        assert (view.state, view.exact, view.processes) == ("finished", True, [])
        assert all(incident.recovered_at for incident in view.incidents)
        return self

    def close(self):
        if self.target and self.target.launcher.poll() is None:
            self.kill_everything()


def signal_all(tree, number):
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def paused(process):
    assert processes.send(process, signal.SIGSTOP)
    try:
        yield process
    finally:
        processes.send(process, signal.SIGCONT)


def _whole(view, external):
    needed = {"agent", "spare", "trainer", "reward", "tokenizer"} | (set() if external else {"engine"})
    return needed <= {p.role for p in view.processes}


def _timeless(row):
    return {key: value for key, value in row.items() if key != "time" and not key.startswith("perf/")}
