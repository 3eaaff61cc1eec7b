"""Seconds a rollout, beside TRL's GRPOTrainer. The first rollout of each is left out."""

import shutil
import statistics

from benchmarks import runs
from benchmarks import work as works
from benchmarks.timing import spread


def throughput(args, work=works.SHORT, each=6):
    rollouts, config = each * args.repeats + 1, works.write(home := args.folder / work.name, work, args.gsm8k)
    results = {"slime-run": runs.finished(config, "ours", rollouts)}
    shutil.rmtree(home / "trl", ignore_errors=True)
    runs.peer(args, home, "trl_grpo", home, work.name, rollouts, 1234)
    results["TRL"] = works.metrics(home / "trl")
    for name, rows in results.items():
        thirds = [rows[len(rows) * part // 3 : len(rows) * (part + 1) // 3] for part in range(3)]
        print(
            f"{name}: {spread(runs.gaps(rows))}, mean {statistics.fmean(runs.gaps(rows)):.2f} s;",
            f"length {mean(rows[1:], 'response_len/mean'):.1f}; zero advantage {mean(rows, 'zero_std_ratio'):.0%};",
            "reward by thirds",
            *(f"{mean(third, 'raw_reward'):.2f}" for third in thirds if third),
        )


def long(args):
    if args.gsm8k:
        return throughput(args, works.LONG, each=1)
    print("left out: it needs --gsm8k")


def mean(rows, name):
    return statistics.fmean(row[f"rollout/{name}"] for row in rows)
