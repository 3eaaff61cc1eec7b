"""Whole runs with sharded trainers, and with engines and ranks that share their GPUs."""

import json
import shutil

import pytest
import torch
import transformers

from orchestrator import events
from tests.e2e.test_clusters import cluster  # noqa: F401
from tests.support.runs import PATIENT, QUICK
from workers.models import pieces, weights

MEGATRON = "trainer.backend=megatron", "trainer.adam_eps=1e-4"
TP2 = *MEGATRON, "trainer.world_size=2", "trainer.tensor_model_parallel_size=2"
FSDP = "trainer.fsdp=true", "trainer.world_size=2"


def final_weights(job):
    checkpoint = job.state.checkpoints[-1]
    whole = weights.tensors_of(weights.pretrained_model(job.state.plan.model.name))
    folder = job.layout.checkpoints / checkpoint.name
    pieces.fill(whole, pieces.read(str(folder / name) for name in checkpoint.files("model")))
    return whole


@pytest.mark.slow
def test_megatron_changes_no_bit_whatever_is_killed(job, undisturbed):
    job.hold(1).launch(*TP2, PATIENT)
    job.reach(1)
    survivor = job.process("trainer", 0)
    with job.stalled_in("train", "trainer", 1):
        job.strike("kill", "trainer", 1)
    job.reach(2)
    job.recovery(job.strike("kill", "trainer_actor", 1))
    job.reach(4)
    assert survivor.is_alive() and job.events(events.Replaying) == []
    job.recovery(job.lose_snapshots(1))
    assert [replay.steps for replay in job.events(events.Replaying)] == [1]
    job.reach(5)
    job.kill_everything()
    job.release().resume().finish_as(undisturbed(*TP2))


@pytest.mark.slow
def test_a_run_killed_at_tp2_resumes_at_pp2_and_at_one_rank(job, undisturbed):
    longer = "rollout.num_rollout=11"
    job.hold(4).launch(*TP2, longer).reach(4)
    job.kill_everything()
    job.hold(8).resume("trainer.tensor_model_parallel_size=1", "trainer.pipeline_model_parallel_size=2").reach(8)
    job.kill_everything()

    assert job.command("export", job.layout.root, job.home / "replayed").returncode == 0
    job.release().resume("trainer.pipeline_model_parallel_size=1", "trainer.world_size=1").finish()
    reference = undisturbed(*TP2, longer)
    for ours, theirs in zip(job.rows, reference.rows, strict=True):
        assert ours["rollout/raw_reward"] == theirs["rollout/raw_reward"]
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)
    torch.testing.assert_close(final_weights(job), final_weights(reference), atol=1e-5, rtol=0)
    assert not job.view.exact

    assert reference.command("export", reference.layout.root, job.home / "saved").returncode == 0
    replayed, saved = (transformers.AutoModelForCausalLM.from_pretrained(job.home / n) for n in ("replayed", "saved"))
    torch.testing.assert_close(weights.tensors_of(saved), final_weights(reference), atol=0, rtol=0)
    assert 0 < (replayed.lm_head.weight - saved.lm_head.weight).abs().max() < 4e-3  # Three steps apart.


@pytest.mark.slow
def test_fsdp_survives_a_frozen_rank_a_cut_and_a_damaged_shard(job, undisturbed):
    job.hold(2).launch(*FSDP, *QUICK)
    job.reach(2)
    job.recovery(job.strike("freeze", "trainer", 0))
    job.reach(3)
    job.strike("cut", "trainer", 1)
    job.reach(7)
    job.wait_for(lambda view: view.checkpoint == 5)
    (job.layout.checkpoints / job.state.checkpoints[-1].name / "optimizer-00001.safetensors").write_bytes(b"")
    job.lose_snapshots(0)
    job.finish_as(undisturbed(*FSDP))
    assert {"hang", "connection", "checkpoint"} <= {kind for role, kind, _ in job.incidents if role == "trainer"}


@pytest.mark.extended
def test_colocated_ranks_sit_on_their_engines_gpus_and_follow_them(job, undisturbed, cluster):  # noqa: F811
    """Ray is told of GPUs that are not there, so all but CUDA itself is real."""

    def seats():
        found = {}
        for process in cluster.tree(node)[1:]:
            if process.name() in ("slime-engine", "slime-trainer"):
                found.setdefault(process.name(), []).append((job.control / f"gpu-{pid_inside(process)}").read_text())
        return {role: sorted(gpus) for role, gpus in found.items()}

    job.script("on_fork", NOTES_ITS_GPU)
    cluster.add(node := "first", GPU=2)
    arguments = (
        "colocate=true",
        "device=cpu",
        "engine.count=2",
        "engine.resources={GPU: 1}",
        "rollout.resources={home: 1}",
    )
    job.hold(2).launch("--address", cluster.address, *TP2, *arguments)
    job.reach(2)
    assert seats() == {"slime-engine": ["0", "1"], "slime-trainer": ["0", "1"]}
    job.strike("kill", "supervisor")
    job.reach(3)
    cluster.add(node := "second", GPU=2).lose("first")
    job.reach(5)
    assert seats() == {"slime-engine": ["0", "1"], "slime-trainer": ["0", "1"]}
    job.finish_as(undisturbed(*TP2))
    assert cluster.holds_nothing()


NOTES_ITS_GPU = """
def update(env, real=os.environ.update):
    real(env)
    with open(f"{CONTROL}/gpu-{os.getpid()}", "w") as file:
        file.write(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
os.environ.update = update
"""


def pid_inside(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(line.split()[-1] for line in status if line.startswith("NSpid"))


@pytest.mark.slow
def test_colocated_sides_take_turns_through_faults(job, undisturbed):
    job.hold(1).launch(*TP2, "colocate=true", "engine.count=2", PATIENT)
    job.reach(1)
    other = job.process("engine", 1)
    job.recovery(job.strike("kill", "engine"))
    job.strike("kill", "trainer", 1)  # It has to wait for the engines to finish.
    job.reach(3)
    with job.stalled_in("train", "trainer", 0):
        job.strike("kill", "engine")
    job.reach(4)
    job.recovery(job.strike("kill", "engine_actor"))
    job.reach(5)
    assert other.is_alive()
    job.finish_as(undisturbed(*TP2))


@pytest.mark.parametrize(
    ("change", "overrides", "words"),
    [
        ({"model_type": "mistral"}, [], "slime-run wrap"),
        ({}, ["trainer.world_size=3", "trainer.pipeline_model_parallel_size=3"], "must divide its 2 layers"),
    ],
)
def test_what_megatron_cannot_do_is_refused_before_any_worker_starts(job, assets, change, overrides, words):
    shutil.copytree(assets / "model", model := job.home / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | change))
    job.launch(*MEGATRON, f"model={model}", *overrides).finish(2)
    assert words in job.output and not job.layout.root.exists()
