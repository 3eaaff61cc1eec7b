"""Slow is not dead. These run on the default deadlines, or on tighter ones."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.runs import QUICK, signal_all

pytestmark = pytest.mark.slow

HOG_THE_GIL = """
import time
import itertools
# One call into C that runs no bytecode, so no other thread of the process gets a turn until it returns.
any(map((time.monotonic() + 30).__lt__, itertools.starmap(time.monotonic, itertools.repeat(()))))
"""


@pytest.mark.alone
def test_four_times_as_many_busy_processes_as_cores(job, undisturbed):
    reference, cores = undisturbed("trainer.world_size=2"), sorted(os.sched_getaffinity(0))[:2]

    def confine():
        os.sched_setaffinity(0, cores)

    options = {"preexec_fn": confine, "start_new_session": True}  # A kernel may share the cores out by session.
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"], **options) for _ in cores * 4]
    try:
        job.launch("trainer.world_size=2", *QUICK, preexec_fn=confine).finish_as(reference)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert job.incidents == []


def test_a_reward_that_takes_45_seconds(job, undisturbed):
    job.script("twist", "import time; time.sleep(45 * (sample.index == 40))")
    job.launch("reward.timeout=60").finish_as(undisturbed())
    assert job.incidents == []
    assert job.rows[2]["perf/step_time"] > 45


@pytest.mark.parametrize("roles", [["trainer", "engine"], pytest.param(["rollout"], marks=pytest.mark.extended)])
def test_a_worker_that_holds_the_gil_for_30_seconds(job, undisturbed, roles):
    job.hold(2).launch()
    before = (job.reach(2), job.pids())[1]
    for role in roles:
        job.inject(job.process(role), HOG_THE_GIL)
    job.reach(5)
    assert job.pids() == before
    job.finish_as(undisturbed())
    assert job.incidents == []
    assert sum(row["perf/step_time"] for row in job.rows) > 29


def test_the_whole_tree_paused_for_30_seconds(job, undisturbed):
    reference = undisturbed("trainer.world_size=2")  # First, since making it takes longer than a held reward may.
    job.hold(2).launch("trainer.world_size=2", "reward.timeout=20")
    job.wait_for(lambda _: (job.control / "held-2").exists())  # The held rewards' deadlines are running from here.
    signal_all(tree := job.tree(), signal.SIGSTOP)
    time.sleep(30)
    signal_all(tree, signal.SIGCONT)
    time.sleep(5)
    job.finish_as(reference)
    assert job.incidents == []
