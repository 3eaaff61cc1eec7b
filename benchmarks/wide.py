"""The other commands and features, each on one input and on one ten times as large."""

import json
import random
import shutil

from benchmarks import runs
from benchmarks import work as works
from benchmarks.timing import command
from tests.support import tiny

_ERROR = "(Trainer pid=7) torch.OutOfMemoryError: CUDA out of memory\n"


def wide(args):
    config = works.write(home := args.folder / "wide")
    tiny.make_model(home / "tiny")
    (home / "graded.py").write_text("def score(args, sample):\n    return sample.tokens[-1] / 100\n")
    small = f"model={home}/tiny", "rollout.max_response_len=8"
    for scale in (1, 10):
        times, dice = {}, random.Random(scale)
        rows = [{"prompt": f"{dice.random()} + {n}", "label": n} for n in range(50_000 * scale)]
        (home / "many.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (home / "set.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[: 200 * scale]))
        times[f"--dry-run, {len(rows):,} prompts"] = command(
            "launch", config, "--dry-run", *small, "data.path=many.jsonl"
        )
        maths = "reward.type=math", f"rollout.batch_size={25 * scale}", "eval.sets={a: set.jsonl}", "eval.interval=9"
        last = runs.finished(config, "ours", 3, *small, *maths)[-1]
        times[f"generating and scoring {200 * scale:,} samples"] = last["perf/rollout_time"]
        times[f"evaluating {200 * scale:,} prompts"] = last["perf/eval_time"]
        graded = f"reward.path={home}/graded.py:score", maths[1]
        last = runs.finished(config, "ours", 3, *small, *graded)[-1]
        times[f"training on {200 * scale:,} samples"] = last["perf/train_time"]
        lines = [
            f"(Engine pid=9) [{dice.random()}] Decode batch, #running-req: {n}, cuda graph: True\n" for n in range(999)
        ]
        with (home / "log").open("w") as log:
            while log.tell() < scale * 10**8:
                log.writelines([*lines, "(Rollout pid=8) httpx.ConnectError: refused, retrying\n"])
            log.write(_ERROR)
        times[f"diagnose, {scale / 10:g} GB"] = command("diagnose", home / "log")
        (home / "log").unlink()
        print("\n".join(f"{name}: {seconds:.2f} s" for name, seconds in times.items()), flush=True)
    for name, overrides in (("the tiny model", small), ("SmolLM2", ())):
        last, run = runs.finished(config, "ours", 3, *overrides)[-1], home / "ours"
        shutil.rmtree(home / "export", ignore_errors=True)
        sync = last["perf/step_time"] - last["perf/rollout_time"] - last["perf/train_time"]
        print(f"{name}: weight sync {sync:.2f} s; export {command('export', run, home / 'export'):.2f} s;", end=" ")
        print(f"resume for one more rollout and a save {command('resume', run, 'rollout.num_rollout=4'):.2f} s")
