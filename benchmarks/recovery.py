"""A fault's whole cost: the time of a run with it, less that of the same rollouts in a run without."""

import collections
import random
import statistics
import time

from benchmarks import runs
from benchmarks import work as works
from benchmarks.timing import spread
from health import processes
from orchestrator.injector import Strike

ROLES, INTERVAL, WINDOW = ("trainer", "engine", "rollout", "supervisor"), 20, 2


def moments(count, dice):
    """Shares of a step, at random, and one in each of `count` equal parts of it."""
    return dice.sample([(part + dice.random()) / count for part in range(count)], count)


def disturbed(config, strikes, shares, calm, every, *overrides):
    """Strikes once in `every` rollouts. Returns the rows, and the last status."""
    with runs.ours(config, "disturbed", *overrides) as target:
        for number, (strike, share) in enumerate(zip(strikes, shares, strict=True)):
            steps = 2 + number * every
            view = runs.wait_for(target, lambda view, steps=steps: view.trained >= steps)
            time.sleep(max(0, view.last_metrics["time"] + share * runs.gaps(calm)[steps - 1] - time.time()))
            runs.wait_for(target, lambda view, strike=strike: target.hit(strike, view))
        view = runs.wait_for(target, lambda view: view.trained >= 2 + len(strikes) * every)
    rows = works.metrics(target.layout.root)
    assert all(a["train/loss"] == b["train/loss"] for a, b in zip(rows, calm, strict=False))
    return rows, view


def costs(config, strikes, shares, calm, *overrides):
    rows, lost = disturbed(config, strikes, shares, calm, WINDOW, *overrides)[0], collections.defaultdict(list)
    for number, strike in enumerate(strikes):
        window = slice(1 + number * WINDOW, 1 + (number + 1) * WINDOW)
        lost[strike.role].append(sum(runs.gaps(rows)[window]) - sum(runs.gaps(calm)[window]))
    return lost


def recovery(args):
    config, dice, setting = works.write(args.folder / "recovery"), random.Random(0), f"checkpoint.interval={INTERVAL}"
    strikes = [Strike("kill", role) for role in ROLES for _ in range(args.repeats)]
    calm = runs.finished(config, "calm", max(INTERVAL + 1, 2 + WINDOW * len(strikes)), setting, "checkpoint.keep=9")
    shares = [share for _ in ROLES for share in moments(args.repeats, dice)]
    for role, lost in costs(config, strikes, shares, calm, setting).items():
        print(f"killed {role}: {spread(lost)}")
    pace, starts = statistics.median(runs.gaps(calm)), []
    for _ in range(3):  # What slime must do: start everything, load the checkpoint, and do the rollouts since anew.
        began = time.time()
        with runs.ours(config, "calm", "--from", INTERVAL, "rollout.num_rollout=999", resume=True) as target:
            view = runs.wait_for(target, lambda view, at=began: view.last_metrics.get("time", 0) > at)
            starts.append(view.last_metrics["time"] - began - runs.gaps(calm)[INTERVAL - 1])
            processes.kill(view.processes)
    print(f"relaunch: {spread(starts)} to start, and {INTERVAL / 2 * pace:.1f} s for half an interval at {pace:.2f} s")


def goodput(args):
    config, dice = works.write(args.folder / "goodput"), random.Random(1)
    strikes = [Strike("kill", ROLES[number % len(ROLES)]) for number in range(args.repeats)]
    calm = runs.finished(config, "calm", count := 2 + 10 * len(strikes))
    rows, view = disturbed(config, strikes, moments(len(strikes), dice), calm, 10)
    ratio = sum(runs.gaps(calm)[1:]) / sum(runs.gaps(rows[:count])[1:])
    print(f"{len(strikes)} kills: {ratio:.1%} of the undisturbed run's speed; the status says {view.goodput:.1%}")
