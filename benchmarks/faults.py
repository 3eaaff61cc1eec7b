"""Time to detect and to recover, for each role, on the demo's model and task and on default deadlines.

python -m benchmarks.faults FOLDER [--repeats 3]
"""

import argparse
import collections
import random
import time
from pathlib import Path

from benchmarks.timing import spread
from orchestrator.demo import write_task
from orchestrator.drill import measure, workspace
from orchestrator.injector import Strike, Target
from orchestrator.progress import table

KILLED = ["rollout", "engine", "trainer", "supervisor", "engine_actor", "trainer_actor", "reward", "agent", "ray_head"]
FAULTS = [("kill", role) for role in KILLED] + [("cut", "rollout")]
FAULTS += [("freeze", role) for role in ("rollout", "engine", "trainer", "supervisor")]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    strikes, dice = [Strike(*fault) for fault in FAULTS * args.repeats], random.Random(0)
    with workspace(args.folder, "faults") as home, (home / "output").open("wb") as output:
        # A low learning rate, so that the reward does not saturate and steps keep their cost.
        arguments = [
            "launch",
            write_task(home),
            "--run-dir",
            home / "run",
            "rollout.num_rollout=9999",
            "trainer.lr=1e-6",
        ]
        with Target(arguments, home / "run", output) as target:
            for strike in strikes:
                trained = target.hits[-1].rollout_id if target.hits else 0
                next(
                    view
                    for view in target.views()
                    if view.state == "running" and view.trained > trained and len(view.incidents) >= len(target.hits)
                )
                time.sleep(dice.uniform(0, 3))  # Anywhere in the step.
                next(view for view in target.views() if target.hit(strike, view))
            next(v for v in target.views() if len(v.incidents) >= len(strikes) and v.incidents[-1].recovered_at)
    results = collections.defaultdict(list)
    for strike, result in zip(strikes, measure(strikes, target.hits, target.layout), strict=True):
        results[f"{strike.how} {strike.role}"].append(result)
    rows = [("fault", "detect", "recover", "steps replayed")]
    for name, runs in results.items():
        times = spread([run.detect_seconds for run in runs]), spread([run.recover_seconds for run in runs])
        rows.append((name, *times, [run.replayed_steps for run in runs]))
    print(table(rows))


if __name__ == "__main__":
    main()
