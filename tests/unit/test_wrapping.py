"""`wrap` without Ray: choosing a checkpoint, refusals, other kinds of job, and output."""

import json
import sys
import textwrap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from health.faults import FaultError
from orchestrator.events import Job
from orchestrator.wrapping import vetting
from orchestrator.wrapping.saves import TRACKER
from orchestrator.wrapping.slime import Slime
from tests.support.wrapped import Wrapped

JOB = Job("slime", (), "0" * 32, 0, "", {})


def slime(save, *flags, program="train.py"):
    usual = f"--save {save} --save-interval 1 --num-rollout 9 --rollout-batch-size 3".split()
    return Slime(["python3", program, *usual, *flags], None)


def position(drawn, prompts=7):
    epoch = (drawn - 1) // prompts
    held = {"sample_offset": drawn - epoch * prompts, "epoch_id": epoch, "metadata": {}}
    return held | {"sample_group_index": drawn, "sample_index": 4 * drawn}


def save(root, rollout_id, drawn=1):
    """Yields wherever it could be killed."""
    (folder := root / f"iter_{rollout_id:07d}").mkdir(parents=True)
    for name, content in (("__0_0.distcp", "w"), (".metadata", ""), ("metadata.json", ""), ("metadata.json", "{}")):
        yield
        (folder / name).write_text(content)
    for content in ("", str(rollout_id)):
        yield
        (root / TRACKER).write_text(content)
    (root / "rollout").mkdir(exist_ok=True)
    torch.save(position(drawn), path := root / f"rollout/global_dataset_state_dict_{rollout_id}.pt")
    whole = path.read_bytes()
    for length in (0, 2, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        yield
    path.write_bytes(whole)


def contents(root):
    return [path.read_bytes() for path in root.rglob("*") if path.is_file()]


@pytest.mark.parametrize("moment", range(10))
def test_a_save_that_is_cut_off_anywhere_gives_way_to_the_one_before_and_nothing_is_deleted(tmp_path, moment):
    list(save(tmp_path, 3))
    for _ in zip(range(moment + 1), save(tmp_path, 4), strict=False):
        pass
    before = contents(tmp_path)
    job = slime(tmp_path, "--load", "/elsewhere", "--finetune", "--no-load-optim", "--start-rollout-id=0", "--lr", "1")
    resume = job.resume(JOB, first=False, known=4, below=None)
    assert (resume.steps, resume.lost, (tmp_path / TRACKER).read_text()) == (4, "", "3")
    assert resume.command[-4:] == ["--lr", "1", "--load", str(tmp_path)] and len(resume.command) == 14
    assert not (tmp_path / "iter_0000004").exists() and set(before) <= set(contents(tmp_path))


def test_it_never_starts_over_on_top_of_checkpoints_that_it_cannot_use(tmp_path):
    list(save(tmp_path, 3))
    (tmp_path / "rollout/global_dataset_state_dict_3.pt").unlink()
    with pytest.raises(FaultError, match="both its model and its data position"):
        slime(tmp_path).resume(JOB, first=True, known=0, below=None)


@settings(max_examples=25)
@given(st.integers(0, 30))
def test_an_async_jobs_position_goes_back_one_batch_and_only_once(tmp_path_factory, rollout_id):
    list(save(root := tmp_path_factory.mktemp("save"), rollout_id, drawn=3 * (rollout_id + 2)))
    for _ in range(2):
        assert slime(root, program="train_async.py").resume(JOB, first=False, known=0, below=None).lost == ""
        held, right = torch.load(root / f"rollout/global_dataset_state_dict_{rollout_id}.pt"), 3 * (rollout_id + 1)
        assert (7 * held["epoch_id"] + held["sample_offset"], held["sample_index"]) == (right, 4 * right)


def test_what_cannot_be_mended_is_named(tmp_path):
    list(save(tmp_path, 1, drawn=13))
    job = slime(tmp_path, "--partial-rollout", "--no-save-optim", program="train_async.py")
    resume = job.resume(JOB, first=False, known=0, below=None)
    assert all(words in resume.lost for words in ("generated ahead", "partial rollouts", "optimizer"))
    assert "--no-load-optim" in resume.command


def test_secrets_are_told_from_the_names_of_columns():
    line = ["x", "--wandb-key", "aaaa1", "--api-key=bbbb2", "--input-key", "prompt", '{"HF_TOKEN": "cccc3"}']
    assert set(vetting.secrets_in([*line, "--rm-url", "http://h/?token=dddd4"])) == {"aaaa1", "bbbb2", "cccc3", "dddd4"}


@pytest.fixture
def job(tmp_path):
    yield (job := Wrapped(tmp_path, tmp_path))
    job.close()


def program(job, code, name="program.py"):
    (path := job.home / name).write_text(f"#!{sys.executable}\nimport os, sys, time\n{textwrap.dedent(code)}")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("pkill -9 python\npython train.py", "would end slime-run"),
        ("ray job submit --address=x -- python3 train.py", "only submits a Ray job"),
    ],
)
def test_a_script_that_cannot_be_wrapped_is_explained(job, script, words):
    (job.home / "run.sh").write_text(f"exit 9\n{script}\n")
    job.wrap(command=["bash", "run.sh"]).finish(2)
    assert words in job.output and "-- slime-run wrap --run-dir DIR -- python3 train.py" in job.output
    assert not job.layout.root.exists()


def test_a_job_without_checkpoints_is_refused(job):
    job.wrap(command=[sys.executable, "train.py", "--num-rollout", "3", "--save", "x"]).finish(2)
    assert "Add --save-interval 20" in job.output


def test_any_command_is_restarted_when_it_crashes_or_stalls_and_its_children_go(job):
    code = """
        import subprocess
        subprocess.Popen(["sleep", "3600"], start_new_session=True)
        for batch in range(len(os.listdir("done")), 6):
            os.mkdir(f"done/{batch}")
            print(f"batch #{batch} ", sys.argv[1], flush=True)
            if batch == 1:
                os.abort()
            while batch == 3:
                print("ping", time.time(), flush=True)
                time.sleep(0.1)
    """
    (job.home / "done").mkdir()
    line = [program(job, code), "--api-key=hunter22"]
    job.wrap("--progress", r"batch #(\d+)", "health.stall_timeout=2", command=line).finish()
    assert job.incidents == [("driver", "crash", "restart job"), ("driver", "hang", "restart job")], job.output
    assert job.view.rollout_id == 5 and "batch #5  --api-key=<api-key>" in job.output


def test_trinity_is_resumed_in_its_own_way_though_it_exits_with_0(job):
    code = """
        import json, pathlib
        config = json.load(open(sys.argv[3]))
        folder = pathlib.Path(config["checkpoint_root_dir"], config["project"], config["name"])
        folder.mkdir(parents=True, exist_ok=True)
        tracker = folder / "latest_checkpointed_iteration.txt"
        start = int(tracker.read_text() or 0) if config["continue_from_checkpoint"] and tracker.exists() else 0
        for step in range(start + 1, 5):
            print(f"INFO 01-01 [trainer.py:1] Training at step {step} finished.", flush=True)
            if step == 3 and not start:
                while not (folder / "slime-run-last-good" / tracker.name).exists():
                    time.sleep(0.05)
                tracker.write_text("")
                print("ERROR 01-01 [trainer.py:1] Error in Trainer:\\nRuntimeError: by chance")
                sys.exit(0)
            tracker.write_text("2")
    """
    config = {"checkpoint_root_dir": str(job.save), "project": "p", "name": "n", "continue_from_checkpoint": False}
    (job.home / "their.yaml").write_text(json.dumps(config))
    job.wrap(command=[program(job, code, "trinity"), "run", "--config", "their.yaml"]).finish()
    assert job.causes == ["RuntimeError: by chance"] and "explorer" in job.state.incidents[0].lost
    assert job.output.count("Training at step 2") == 1 and [row["rollout_id"] for row in job.rows] == [0, 1, 2, 3]
    assert json.loads((job.home / "their.yaml").read_text()) == config
