"""A fault's whole cost: the time of the three rollouts from the one that it hits, less that of three undisturbed."""

import random
import statistics
import time

from benchmarks import runs
from benchmarks import work as works
from benchmarks.timing import spread
from health import processes
from orchestrator.injector import Strike

ROLES, INTERVAL, BEFORE, WINDOW = ("trainer", "engine", "rollout", "supervisor"), 20, 4, 3


def moments(count, dice):
    """Shares of a step, at random, and one in each of `count` equal parts of it."""
    return dice.sample([(part + dice.random()) / count for part in range(count)], count)


def disturbed(config, strikes, shares, every, *overrides):
    """Strikes once in `every` rollouts. Returns the rows, and the last status."""
    with runs.ours(config, "disturbed", *overrides) as target:
        for number, (strike, share) in enumerate(zip(strikes, shares, strict=True)):
            view = runs.wait_for(target, lambda view, steps=BEFORE + number * every: view.trained >= steps)
            time.sleep(max(0, view.last_metrics["time"] + share * view.last_metrics["perf/step_time"] - time.time()))
            runs.wait_for(target, lambda view, strike=strike: target.hit(strike, view))
        view = runs.wait_for(target, lambda view: view.trained >= BEFORE + len(strikes) * every)
    assert view.exact
    return works.metrics(target.layout.root), view


def costs(rows, count, every):
    """Each fault's, and the pace around it. A shared machine's speed drifts too much to compare with another run."""
    gaps = runs.gaps(rows)
    for first in range(BEFORE - 1, BEFORE - 1 + count * every, every):
        pace = statistics.fmean([gaps[first - 1], *gaps[first + WINDOW : first + every]])
        yield sum(gaps[first : first + WINDOW]) - WINDOW * pace, pace


def recovery(args):
    config, dice, setting = works.write(args.folder / "recovery"), random.Random(0), f"checkpoint.interval={INTERVAL}"
    strikes = [Strike("kill", role) for role in ROLES] * args.repeats
    shares = [share for each in zip(*(moments(args.repeats, dice) for _ in ROLES), strict=True) for share in each]
    rows = disturbed(config, strikes, shares, WINDOW + 1, setting)[0]
    lost = [seconds for seconds, _ in costs(rows, len(strikes), WINDOW + 1)]
    for number, role in enumerate(ROLES):
        print(f"killed {role}: {spread(lost[number :: len(ROLES)])}")
    calm = runs.finished(config, "calm", INTERVAL + 1, setting)
    assert all(a["train/loss"] == b["train/loss"] for a, b in zip(rows, calm, strict=False))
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
    rows, view = disturbed(config, strikes, moments(len(strikes), dice), 10)
    lost, paces = zip(*costs(rows, len(strikes), 10), strict=True)
    ratio = 10 * sum(paces) / (10 * sum(paces) + sum(lost))
    print(f"{len(strikes)} kills: {ratio:.1%} of the undisturbed speed; the status says {view.goodput:.1%}")
