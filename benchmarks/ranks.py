"""The time that one of two ranks costs when it is killed or frozen, beside Ray Train, torchrun and torchft."""

import json
import random
import shutil

from benchmarks import recovery, runs
from benchmarks import work as works
from benchmarks.timing import spread
from orchestrator.injector import Strike

TWO = "trainer.world_size=2", "checkpoint.interval=1000"


def ranks(args, how="kill", peers=("ray_train", "torchrun", "torchft"), peer_repeats=None):
    config = works.write(home := args.folder / f"ranks-{how}")
    strikes = [Strike(how, "trainer", number % 2) for number in range(args.repeats)]
    shares, every = recovery.moments(len(strikes), random.Random(2)), recovery.WINDOW + 1
    rows = recovery.disturbed(config, strikes, shares, every, *TWO)[0]
    lost, paces = zip(*recovery.costs(rows, len(strikes), every), strict=True)
    print(f"slime-run: {spread(lost)}; a rollout takes {spread(paces)}", flush=True)
    for name in peers:
        shutil.rmtree(home / name, ignore_errors=True)
        runs.peer(args, home, "attack", name, home / name, how, peer_repeats or args.repeats)
        result = json.loads((home / name / "result.json").read_text())
        print(f"{name}: {spread(result['lost'])}; a step {result['step']:.2f} s, its save {result['save']:.2f} s")


def frozen(args):
    ranks(args, "freeze", ["ray_train"], 1)
