"""An undisturbed run, what it shows of itself, and that the comparison which the other tests rest on can fail."""

import itertools
import json
import os
import resource

import httpx
import psutil
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from health.limits import descriptors
from tests.support.runs import ROLLOUTS, SAMPLES, UV_RUN
from workers.store import read_groups


def test_the_reference_run_has_something_to_compare(undisturbed):
    run = undisturbed()
    assert [row["rollout_id"] for row in run.rows] == list(range(ROLLOUTS))
    assert all(row["train/grad_norm"] > 0 for row in run.rows)
    assert all(row["rollout/response_len/mean"] < row["rollout/response_len/max"] for row in run.rows)
    assert len({row["train/lr"] for row in run.rows}) > ROLLOUTS // 2
    tensors = run.tensors()
    assert tensors["step"] == ROLLOUTS
    assert all(tensor.any() for name, tensor in tensors.items() if name.startswith("exp_avg"))
    assert run.calls == dict.fromkeys(range(ROLLOUTS * SAMPLES), 1)
    assert run.view.goodput > 0.99


def test_one_changed_sample_changes_every_tensor(job, undisturbed):
    job.script("twist", f"reward += 0.01 * (sample.index == {5 * SAMPLES})").launch().finish()
    assert set(job.differs_from(undisturbed())) == set(job.tensors()) - {"step"}


def test_samples_do_not_depend_on_who_generated_them(job, undisturbed):
    job.launch("engine.count=2", "rollout.workers=3", "rollout.max_concurrency=3").finish_as(undisturbed())


def test_two_ranks_agree_with_one(undisturbed):
    one, two = undisturbed(), undisturbed("trainer.world_size=2")
    for ours, theirs in zip(one.rows, two.rows, strict=True):
        assert ours["rollout/raw_reward"] == theirs["rollout/raw_reward"]
        assert abs(ours["train/grad_norm"] - theirs["train/grad_norm"]) < 1e-4
    torch.testing.assert_close(one.tensors(), two.tensors(), atol=2e-5, rtol=1e-3)


def test_each_sample_comes_from_the_weights_before_its_step(undisturbed):
    run = undisturbed()
    history = run.state.history
    for before, step in itertools.pairwise(history):
        groups = read_groups(run.layout, step.lesson.shards)
        assert {completion.weights for group in groups for completion in group.completions} == {before.weights}
    assert all(row["train/train_rollout_logprob_abs_diff"] < 1e-5 for row in run.rows)


def test_only_what_can_be_needed_stays_on_disk(undisturbed):
    layout = undisturbed().layout
    assert sorted(path.name[:16] for path in layout.checkpoints.iterdir()) == ["rollout-00000005", "rollout-00000007"]
    assert sorted(int(path.name.split("-")[1]) for path in layout.batches.iterdir()) == [5, 6, 7]
    assert [*layout.samples.iterdir(), *layout.exchange.iterdir()] == []


def test_a_live_run_shows_itself_and_keeps_to_itself(job, undisturbed):
    for shadow in ("workers.py", "health.py", "orchestrator.py"):
        (job.home / shadow).write_text("raise SystemExit('the working folder shadows the product')")
    job.env |= {"PYTHONPATH": f"{job.home}:{job.env['PYTHONPATH']}", "http_proxy": "http://127.0.0.1:9"}
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    job.hold(2).launch(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)))
    job.reach(2)

    status = json.loads(job.command("status", job.layout.root, "--json").stdout)
    assert (status["state"], status["phase"], status["rollout_id"], status["exact"]) == ("running", "generate", 1, True)
    roles = {process["role"]: process["pid"] for process in status["processes"]}
    assert {"launcher", "ray_head", "supervisor", "rollout", "engine", "trainer", "reward", "spare"} <= roles.keys()
    assert psutil.Process(roles["ray_head"]).name() == "gcs_server"
    assert {descriptors(pid)[1] for pid in roles.values()} == {min(hard, 2**20)}
    assert "running (generate)" in job.command("status", job.layout.root).stdout

    text = httpx.get(status["metrics_url"], trust_env=False).text
    figures = {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}
    assert figures["slime_run_rollouts_trained"] == 2
    assert figures["slime_run_reward"] == job.rows[-1]["rollout/raw_reward"]
    assert 0 < figures["slime_run_open_fds"] < figures["slime_run_max_fds"]

    listeners = [c for process in job.tree() for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listeners} == {"127.0.0.1"}
    (port,) = [c.laddr.port for c in psutil.Process(roles["engine"]).net_connections() if c.status == "LISTEN"]
    assert httpx.post(f"http://127.0.0.1:{port}/update_weights", json={}, trust_env=False).status_code == 401

    second = job.command("resume", job.layout.root)
    assert second.returncode == 2
    assert f"in use by process {roles['launcher']}" in second.stderr
    job.finish_as(undisturbed())
    assert job.incidents == []


def test_under_uv_run_and_a_ray_job_nothing_is_shipped_to_the_workers(job):
    job.env["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": {"working_dir": "gcs://elsewhere.zip"}})
    job.launch("rollout.num_rollout=1", prefix=UV_RUN).finish()
    assert job.incidents == []


@pytest.mark.extended
def test_a_closed_output_does_not_end_the_run(job, undisturbed):
    reader, writer = os.pipe()
    os.close(reader)
    job.launch(prefix=["bash", "-c", f'exec "$@" >&{writer} 2>&1', "-"], pass_fds=[writer])
    os.close(writer)
    job.finish_as(undisturbed())


def test_export_loads_in_transformers(finished):
    done = finished.command("export", finished.layout.root, out := finished.home / "out")
    assert done.returncode == 0, done.stderr
    model, final = transformers.AutoModelForCausalLM.from_pretrained(out), finished.tensors()
    assert all(torch.equal(parameter, final[name]) for name, parameter in model.named_parameters())
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
    again = finished.command("export", finished.layout.root, out)
    assert (again.returncode, "exists already" in again.stderr) == (2, True)


def test_status_of_a_finished_run_imports_nothing_heavy(finished):
    finished.env["PYTHONPROFILEIMPORTTIME"] = "1"
    done = finished.command("status", finished.layout.root, "--json", "--watch")
    assert json.loads(done.stdout)["state"] == "finished"
    assert not {"torch", "ray", "httpx"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
