"""Starts a peer, strikes its rank 1, and writes what that cost: attack NAME HOME kill|freeze REPEATS."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.recovery import moments
from benchmarks.runs import gaps

name, home, how, repeats = sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4])
home.mkdir()
(log := home / "steps.jsonl").touch()
peer = subprocess.Popen([sys.executable, "-m", "benchmarks.peers.ranks", name, home])


def rows():
    return [json.loads(line) for line in log.read_text().splitlines()]


def whole_steps(count, but=None):
    """Waits until a process of rank 1 has taken so many steps with both ranks."""
    deadline = time.monotonic() + (900 if how == "freeze" else 150)
    while len(own := [r for r in rows() if (r["rank"], r["ranks"]) == (1, 2) and r["pid"] not in (but or ())]) < count:
        assert peer.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    return own


calm, lost, struck = whole_steps(4), [], []
pace, last = statistics.median(gaps(calm)), calm[-1]
for share in moments(repeats, random.Random(2)):
    time.sleep(share * pace)
    os.kill(last["pid"], signal.SIGKILL if how == "kill" else signal.SIGSTOP)
    struck.append(last["pid"])
    back = whole_steps(2, but=struck)[-1]
    assert back["step"] > last["step"], "the peer has lost its state, so it is set up wrongly"
    time.sleep(0.1)
    # A step that one replica takes alone counts as half.
    done = {row["step"]: row["ranks"] / 2 for row in reversed(rows()) if last["step"] < row["step"] <= back["step"]}
    lost.append(back["time"] - last["time"] - pace * sum(done.values()))
    last = back
result = {"lost": lost, "step": pace, "save": statistics.median(row["save"] for row in calm)}
(home / "result.json").write_text(json.dumps(result))
(home / "checkpoint.pt").unlink(missing_ok=True)
