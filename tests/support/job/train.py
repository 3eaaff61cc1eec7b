"""A small Ray job with slime's flags, checkpoint layout and log lines, and with its pitfalls in resuming.

Its model is the list of the prompts that it has trained on. A test steers it with the files that `trap` looks for.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import resource
import sys
import threading
import time
import zipfile
from pathlib import Path

import ray
from ray.util.placement_group import placement_group

PROMPTS = 7
TRACKER = "latest_checkpointed_iteration.txt"


def trap(args, name):
    """Runs the code that a test has left under this name: once, or always."""
    with open(args.control / "trail", "a") as trail:
        trail.write(f"{name}\n")
    for path in (args.control / f"{name}.py", args.control / f"{name}.always.py"):
        if path.exists():
            code = path.read_text()
            if "always" not in path.name:
                path.unlink()
            exec(code, {"os": os, "sys": sys, "time": time, "ray": ray, "args": args})


def log(text):
    print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] job.py:1 - {text}", file=sys.stderr, flush=True)


def route():
    """As a fork, it holds its parent's sockets, and so hides that one's death from Ray."""
    os.setsid()
    time.sleep(3600)


@ray.remote(num_cpus=0)
class SGLangEngine:
    def ping(self):
        threading.Thread(target=self._pings, daemon=True).start()
        return os.getpid()

    def _pings(self):
        while True:
            print(f'INFO:     127.0.0.1:{time.time_ns() % 60000} - "GET /health_generate HTTP/1.1" 200 OK', flush=True)
            time.sleep(0.3)


@ray.remote(num_cpus=0)
class ServingCluster:
    def __init__(self):
        self.engine = SGLangEngine.remote()

    def ping(self):
        return ray.get(self.engine.ping.remote())


@ray.remote(num_cpus=0)
class RolloutManager:
    def __init__(self, args):
        self.args, self.drawn = args, 0
        multiprocessing.get_context("fork").Process(target=route).start()
        (args.control / "limit").write_text(str(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
        trap(args, "start")

    def generate(self, rollout_id):
        trap(self.args, f"generate-{rollout_id}")
        first, self.drawn = self.drawn, self.drawn + self.args.rollout_batch_size
        log(f"perf {rollout_id}: { ({'rollout/response_len/mean': 8.0, 'perf/rollout_time': 0.1}) }")
        return list(range(first, self.drawn))

    def save(self, rollout_id):
        trap(self.args, f"position-{rollout_id}")
        epoch = (self.drawn - 1) // PROMPTS
        held = {"sample_offset": self.drawn - epoch * PROMPTS, "epoch_id": epoch, "metadata": {}}
        held |= {"sample_group_index": self.drawn, "sample_index": 4 * self.drawn}
        (self.args.save / "rollout").mkdir(exist_ok=True)
        with zipfile.ZipFile(self.args.save / f"rollout/global_dataset_state_dict_{rollout_id}.pt", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(held, 2))

    def load(self, rollout_id):
        if not (path := self.args.load / f"rollout/global_dataset_state_dict_{rollout_id}.pt").exists():
            return log(f"Checkpoint {path} does not exist.")
        held = pickle.loads(zipfile.ZipFile(path).read("archive/data.pkl"))
        self.drawn = held["epoch_id"] * PROMPTS + held["sample_offset"]


@ray.remote(num_cpus=0)
class MegatronTrainRayActor:
    def init(self, args):
        self.args, self.model = args, []
        if not args.load or not (args.load / TRACKER).exists():
            return 0
        last = int((args.load / TRACKER).read_text())
        trap(args, f"load-{last}")
        self.model = json.loads((args.load / f"iter_{last:07d}/__0_0.distcp").read_text())
        return last + 1

    def train(self, rollout_id, prompts):
        log("Timer train start")
        trap(self.args, f"train-{rollout_id}")
        time.sleep(0.15)
        self.model += prompts
        log(f"rollout {rollout_id}: { ({'rollout/raw_reward': rollout_id / 100}) }")
        log(f"step {rollout_id}: { ({'train/loss': 0.5, 'train/grad_norm': 1.5}) }")
        log(f"perf {rollout_id}: { ({'perf/step_time': 0.2}) }")

    def save(self, rollout_id):
        (folder := self.args.save / f"iter_{rollout_id:07d}").mkdir(parents=True, exist_ok=True)
        (folder / "__0_0.distcp").write_text(json.dumps(self.model))
        trap(self.args, f"model-{rollout_id}")
        (folder / ".metadata").touch()
        (folder / "metadata.json").write_text("{}")
        with open(self.args.save / TRACKER, "w") as tracker:
            trap(self.args, f"tracker-{rollout_id}")
            tracker.write(str(rollout_id))


def main():
    parser = argparse.ArgumentParser()
    for name in ("control", "save", "load"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("num-rollout", "save-interval", "rollout-batch-size", "start-rollout-id"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--wandb-key")
    parser.add_argument("--rollout-session-id")
    args = parser.parse_args()
    ahead = "async" in Path(sys.argv[0]).name
    print(args, "W&B run", os.environ.get("WANDB_RUN_ID"))
    trap(args, "driver")

    ray.init(namespace=args.save.parent.name, logging_level="ERROR")
    placement_group([{"CPU": 0.25}], lifetime="detached")
    serving = {"name": "serving", "lifetime": "detached", "get_if_exists": bool(args.rollout_session_id)}
    engine = (ServingCluster if args.rollout_session_id else SGLangEngine).options(**serving).remote()
    rollouts, trainer = RolloutManager.remote(args), MegatronTrainRayActor.remote()
    print("engine", ray.get(engine.ping.remote()))
    start = ray.get(trainer.init.remote(args))
    start = start if args.start_rollout_id is None else args.start_rollout_id
    if start:
        ray.get(rollouts.load.remote(start - 1))

    coming = rollouts.generate.remote(start) if ahead else None
    for rollout_id in range(start, args.num_rollout):
        trap(args, f"loop-{rollout_id}")
        prompts = ray.get(coming or rollouts.generate.remote(rollout_id))
        if ahead and rollout_id + 1 < args.num_rollout:
            coming = rollouts.generate.remote(rollout_id + 1)
        ray.get(trainer.train.remote(rollout_id, prompts))
        if (rollout_id + 1) % args.save_interval == 0 or rollout_id + 1 == args.num_rollout:
            ray.get(trainer.save.remote(rollout_id))
            ray.get(rollouts.save.remote(rollout_id))


if __name__ == "__main__":
    main()
