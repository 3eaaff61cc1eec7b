"""What a run's length could slow: python -m benchmarks.long_run FINISHED_RUN NEW_FOLDER [ROLLOUTS]

The folder is made by journalling the real run's last rollout again and again, with an incident every hundredth.
"""

import random
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

from msgspec import structs

from benchmarks.timing import command, spread
from health.faults import Fault, Incident
from orchestrator import events, metrics_file
from orchestrator.journal import Journal, history
from workers.layout import Layout
from workers.samples import WeightVersion


def lengthen(layout, rollouts):
    last = {type(event): event for entry in history(layout.journal) for event in entry.events}
    journal, dice, now = Journal.take_over(layout.journal), random.Random(0), time.time()
    plan = journal.state.plan
    plan = structs.replace(plan, settings=plan.settings | {"rollout.num_rollout": rollouts})
    with mock.patch("time.time", lambda: now), layout.metrics.open("ab") as rows:
        journal.append(events.Planned(plan), last[events.Launched])
        for steps in range(journal.state.steps + 1, rollouts + 1):
            state, weights = journal.state, WeightVersion(steps, "0" * 32)
            for phase, seconds in (("sync", 1), ("generate", 12), ("train", 7)):
                journal.append(events.Entered(phase), durable=False)
                now += seconds
            row = last[events.Committed].metrics | {"rollout_id": steps - 1, "time": now, "perf/step_time": 20.0}
            row["rollout/raw_reward"] = (steps / rollouts) ** 0.3 + dice.gauss(0, 0.05)
            end, kept = state.metrics_end + rows.write(metrics_file.row(row)), state.kept_seconds + 20
            step = structs.replace(last[events.Committed].step, weights=weights, metrics_end=end, kept_seconds=kept)
            news = [last[events.Stored], events.Committed(step, row)]
            news += [events.Saved(structs.replace(last[events.Saved].checkpoint, weights=weights))] * (steps % 10 == 0)
            journal.append(*news, durable=False)
            if steps % 100 == 0:
                role, evidence = dice.choice(["engine", "trainer", "rollout"]), ("a line of its log " * 7 + "\n") * 30
                fault = Fault("crash", "killed by SIGKILL", evidence, role=role, index=dice.randrange(8))
                journal.append(
                    events.Noticed(Incident(fault, "restart worker", state.launch.id, steps, now, charged=True))
                )
                now += 2
                journal.append(events.Recovered())
        journal.append(events.Ended("finished"))


if __name__ == "__main__":
    folder = shutil.copytree(sys.argv[1], sys.argv[2])
    lengthen(Layout(folder), int(sys.argv[3]) if sys.argv[3:] else 100_000)
    for arguments in (["status"], ["status", "--json"], ["report"]):
        print(*arguments, spread([command(arguments[0], folder, *arguments[1:]) for _ in range(5)]))
    print(f"report.html: {Path(folder, 'report.html').stat().st_size / 2**20:.1f} MiB")
    began = time.monotonic()
    Journal.take_over(Layout(folder).journal)
    print(f"a new supervisor takes over the journal: {(time.monotonic() - began) * 1000:.1f} ms")
