"""Hundreds of overlapping kills, freezes and cut connections, on default deadlines, with nobody helping.

    python -m benchmarks.soak FOLDER [--faults 500] [--seed 0]

It passes if the final weights and optimizer state equal an undisturbed run's, and nothing grew on the way.
"""

import argparse
import collections
import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

import psutil

from orchestrator.drill import final_state, measure, workspace
from orchestrator.folder import read_holder
from orchestrator.injector import Target, random_strikes
from orchestrator.journal import Follower
from orchestrator.progress import table
from tests.support import tiny
from workers.layout import scratch_of

COUNTS = dict.fromkeys(["rollout", "engine", "trainer", "engine_actor", "trainer_actor"], 2)
COUNTS |= dict.fromkeys(["supervisor", "reward", "tokenizer", "agent", "spare"], 1)
SPARE_ROLLOUTS = 40  # For strikes whose phase was missed at first.
GROWTH_ALLOWED = 1.15

# Rewards that never settle, so that every step has a gradient.
REWARD = "import time, zlib\ndef score(_, s):\n    time.sleep(0.005)\n    return zlib.crc32(s.response.encode()) % 7\n"


def write_task(home, rollouts):
    tiny.make_model(home / "model")
    tiny.make_data(home / "data.jsonl")
    (home / "noise.py").write_text(REWARD)
    config = {
        "model": "model",
        "data": {"path": "data.jsonl"},
        "reward": {"path": "noise.py:score", "max_processes": 2},
        "rollout": {"num_rollout": rollouts, "n_samples_per_prompt": 4, "max_response_len": 12, "workers": 2},
        "engine": {"count": 2},
        "trainer": {"world_size": 2, "lr": 1e-4, "max_tokens_per_gpu": 40},
        "metrics": {"port": 0},
    }
    (path := home / "soak.yaml").write_text(json.dumps(config))
    return path


def size_of(folder, but=()):
    total = 0
    for path in Path(folder).rglob("*"):
        with contextlib.suppress(OSError):
            total += path.lstat().st_size * (not path.is_dir() and not {path.name, path.parent.name} & set(but))
    return total / 2**20


def usage(target, scratch):
    memory = descriptors = count = 0
    for process in (root := psutil.Process(target.launcher.pid), *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory, descriptors, count = (
                memory + process.memory_full_info().pss,
                descriptors + process.num_fds(),
                count + 1,
            )
    disk = size_of(target.layout.root, but=["journal", "metrics.jsonl"])
    return {
        "processes": count,
        "memory MiB": memory / 2**20,
        "descriptors": descriptors,
        "run folder MiB": disk,
        "Ray's folder MiB": size_of(scratch),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with workspace(args.folder, "soak") as home, (home / "output").open("wb") as output:
        config, samples = write_task(home, args.faults + SPARE_ROLLOUTS), []
        strikes, began = random_strikes(args.faults, args.seed, args.faults + 1, COUNTS), time.monotonic()
        with Target(["launch", config, "--run-dir", home / "struck"], home / "struck", output) as struck:
            for number, _ in enumerate(struck.attack(strikes, overlap=True)):
                if number % 5 == 4:
                    samples.append(usage(struck, scratch_of(read_holder(struck.layout).launch)))
            code, seconds = struck.launcher.wait(), time.monotonic() - began
        with Target(["launch", config, "--run-dir", home / "calm"], home / "calm", output) as calm:
            calm.launcher.wait()

    state, hits = Follower(struck.layout.journal).state, struck.hits
    print(f"{len(hits)} of {len(strikes)} faults fired in {seconds:.0f} s; exit code {code}; exact: {state.exact}")
    for title, key in (
        ("how", lambda h: h.strike.how),
        ("role", lambda h: h.strike.role),
        ("phase", lambda h: h.phase),
    ):
        print(f"  by {title}: {dict(collections.Counter(map(key, hits)))}")
    spans = [(i.detected_at, i.recovered_at) for i in state.incidents if i.recovered_at]
    print(f"  during another's recovery: {sum(any(a < hit.at < b for a, b in spans) for hit in hits)}")
    print(f"  actions: {dict(collections.Counter(incident.action for incident in state.incidents))}")
    unanswered = [result.fault for result in measure(strikes, hits, struck.layout) if not result.action]
    print(f"  with no incident of their own: {dict(collections.Counter(f.rsplit(':', 2)[0] for f in unanswered))}")
    fifths = [samples[len(samples) * n // 5 : len(samples) * (n + 1) // 5] for n in range(5)]
    medians = {name: [statistics.median(sample[name] for sample in fifth) for fifth in fifths] for name in samples[0]}
    print(
        table(
            [
                ("median in each fifth", 1, 2, 3, 4, 5),
                *((name, *(f"{v:.4g}" for v in row)) for name, row in medians.items()),
            ]
        )
    )
    grown = [name for name, row in medians.items() if row[-1] > GROWTH_ALLOWED * max(row[:2])]
    same = code == 0 and final_state(struck.layout) == final_state(calm.layout)
    print(f"bit-identical: {same}; grew: {', '.join(grown) or 'nothing'}")
    return 0 if same and not grown and len(hits) == len(strikes) else 1


if __name__ == "__main__":
    sys.exit(main())
