"""The drill, and a short seeded soak."""

import json

import pytest

from orchestrator.injector import random_strikes

SLOWER = "import time; time.sleep(0.05)"  # So that a phase lasts long enough to be aimed at.
# Ray takes longer to report a cut connection than this run takes to finish.
WAITS_FOR_THE_CUT = """
import pathlib, time
for journal in pathlib.Path({home!r}).glob("slime-drill-*/disturbed/journal") if sample.group_index // 4 == 3 else ():
    while not any(b"answers a probe" in segment.read_bytes() for segment in journal.iterdir()):
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_drill_reports_each_fault(job):
    faults = ["kill:rollout@1:generate", "cut:rollout@3:generate", "kill:ray_head@4"]
    job.script("twist", SLOWER + WAITS_FOR_THE_CUT.format(home=str(job.home)))
    done = job.command("drill", job.config, "--json", *(f"--fault={fault}" for fault in faults))
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["weights_match"]
    assert [fault["action"] for fault in report["faults"]] == ["restart worker", "retry", "restart everything"]
    for fault in report["faults"]:
        assert fault["fired"] and fault["weights_match"]
        assert fault["detect_seconds"] > 0 and fault["recover_seconds"] > 0 and fault["redone_seconds"] >= 0
    assert report["faults"][2]["replayed_steps"] > 0
    assert (job.leftovers(), list(job.home.glob("slime-*"))) == ([], [])


@pytest.mark.extended
def test_drill_fails_when_the_weights_differ(job):
    job.script("twist", f"{SLOWER}; import random; reward = random.random()")
    done = job.command("drill", job.config, "rollout.num_rollout=3", "--fault", "kill:engine")
    assert done.returncode == 3
    assert "DO NOT MATCH" in done.stdout


@pytest.mark.parametrize("fault", ["maim:trainer", "kill:launcher", "kill:trainer:1", "kill:engine@8", "cut:reward"])
def test_a_fault_that_cannot_fire_is_refused(job, fault):
    done = job.command("drill", job.config, "--fault", fault)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


@pytest.mark.slow
def test_a_short_soak_of_overlapping_faults(job, undisturbed):
    layout = "trainer.world_size=2", "rollout.num_rollout=60"
    counts = {"rollout": 2, "engine": 2, "trainer": 2, "engine_actor": 2, "trainer_actor": 2}
    counts |= dict.fromkeys(["supervisor", "reward", "tokenizer", "agent", "spare"], 1)
    reference, strikes = undisturbed(*layout), random_strikes(40, seed=1, num_rollout=40, counts=counts)
    job.launch(*layout, "engine.count=2", "rollout.workers=2", "health.frozen_timeout=3")
    hits = list(job.target.attack(strikes, overlap=True))
    job.finish_as(reference)
    assert len(hits) >= 30
    assert {hit.strike.how for hit in hits} == {"kill", "freeze", "cut"}
