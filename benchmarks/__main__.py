"""python -m benchmarks FOLDER [NAME ...] [--gsm8k FILE] [--repeats N]. `make benchmark` installs the peers first."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.work import MODEL
from workers.models.source import find_model

SIDE_BY_SIDE = ("throughput", "long", "recovery", "goodput", "ranks", "frozen", "overhead", "startup", "wide")
ALONE = ("client", "fleet")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=lambda text: Path(text).absolute())
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SIDE_BY_SIDE + ALONE))
parser.add_argument("--gsm8k", type=Path, help="train.jsonl from github.com/openai/grade-school-math, for `long`")
parser.add_argument("--repeats", type=int, default=4)
parser.add_argument("--peers", default=".engines/peers/bin/python", help="the interpreter that has the peers")
args = parser.parse_args()
find_model(MODEL)  # Now, so that no download is timed, and since the peers have no network.
for name in args.names or SIDE_BY_SIDE + ALONE:
    print(f"== {name}", flush=True)
    if name in ALONE:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
    else:
        module = {"long": "throughput", "goodput": "recovery", "frozen": "ranks"}.get(name, name)
        getattr(importlib.import_module(f"benchmarks.{module}"), name)(args)
