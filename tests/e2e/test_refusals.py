"""What is refused before any worker starts, and what stops a run at its start."""

import json
import shutil
import subprocess
import sys
import sysconfig

import psutil
import pytest

NOTE_RAY = """
class Noting:
    def find_spec(self, name, *_):
        if name == "ray" and sys._getframe(1).f_back.f_code.co_name != "find_spec":
            open(CONTROL + "/ray", "w").close()
sys.meta_path.insert(0, Noting())
"""


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("rollout.batchsize=3", "Did you mean rollout.batch_size?"),
        ("trainer.lr=fast", "trainer.lr cannot be 'fast'"),
        ("data.path=nowhere.jsonl", "nowhere.jsonl: No such file"),
        ("data.input_key=question", "line 1: there is no key 'question'"),
        ("model=./nowhere", "There is no model folder"),
        ("reward.path=nowhere.py:score", "nowhere.py"),
        ("reward.path=broken.py:score", "No module named 'not_installed'"),
        ("reward.path=exits.py:score", "SystemExit"),
        ("reward.path=fine.py:scores", "has no attribute 'scores'"),
        ("reward.path=fine.unary", "must be a function of (args, sample)"),
        ("engine.python=nowhere/python", "nowhere/python cannot be run"),
        ("engine.backend=sglang", "No module named 'sglang'"),
        ("engine={backend: vllm, urls: ['http://127.0.0.1:9']}", "nothing answers at http://127.0.0.1:9"),
        ("--address=127.0.0.1:9", "No Ray head answers at 127.0.0.1:9"),
    ],
)
def test_refused_before_ray_starts_with_one_message(job, override, named):
    (job.home / "broken.py").write_text("import not_installed")
    (job.home / "exits.py").write_text("raise SystemExit(0)")
    (job.home / "fine.py").write_text("def unary(sample): ...")
    job.script("on_start", NOTE_RAY).launch(override).finish(2)
    (message,) = job.output.splitlines()
    assert named in message
    assert not job.layout.root.exists()
    assert not (job.control / "ray").exists()


def test_someone_elses_folder_is_left_alone(job):
    job.layout.root.mkdir()
    (precious := job.layout.metrics).write_text("precious")
    job.launch().finish(2)
    assert "is not a run folder, and holds metrics.jsonl" in job.output
    assert (list(job.layout.root.iterdir()), precious.read_text()) == ([precious], "precious")


def test_a_model_that_cannot_be_used_is_refused(job, assets):
    weights = shutil.copytree(assets / "model", job.home / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    job.launch("model=model").finish(2)
    assert "model.safetensors is damaged" in job.output
    assert not job.layout.root.exists()


def test_resources_that_the_cluster_never_had(job):
    job.launch("engine.resources={TPU: 2}").finish(2)
    assert "needs 2 of the resource TPU, and the cluster has 0" in job.output


def test_a_module_that_an_engine_imports_late_stops_the_run_once(job, undisturbed):
    job.script(
        "on_fork",
        """
        if server := sys.modules.get("workers.engines.embedded.server"):
            server.Server.listen = lambda *_: __import__("engine_patch_for_this_version")
        """,
    )
    job.launch().finish(3)
    assert job.incidents == [("engine", "startup", "stop")]
    diagnosis = json.loads(job.command("status", job.layout.root, "--json").stdout)["diagnosis"]
    assert "No module named 'engine_patch_for_this_version'" in diagnosis["cause"]
    assert f"engine 0 on {diagnosis['node']}: startup: ModuleNotFoundError" in job.output
    job.script("on_fork", "").launch().finish_as(undisturbed())


@pytest.mark.extended
@pytest.mark.parametrize("failure", ["ValueError('no good')", "SystemExit('no good')"])
def test_an_actor_that_fails_in_its_constructor(job, failure):
    job.script(
        "on_start",
        f"""
        class Failing:
            def find_spec(self, name, *_):
                if name == "workers.rollout.worker":
                    raise {failure}
        sys.meta_path.insert(0, Failing())
        """,
    )
    job.launch().finish(3)
    assert job.incidents == [("rollout", "startup", "stop")]
    assert "no good" in job.output


@pytest.mark.extended
def test_a_port_lost_to_a_race_is_tried_again(job, undisturbed):
    job.script(
        "on_fork",
        """
        import socket
        real = socket.create_server
        def raced(address, **options):
            if once("raced"):
                rival = real(address)
                address = rival.getsockname()
            return real(address, **options)
        socket.create_server = raced
        """,
    )
    job.launch().finish_as(undisturbed())
    assert job.incidents == [("engine", "connection", "retry")]


def test_dry_run_prints_the_plan_and_makes_nothing(job):
    done = job.command("launch", job.config, "--run-dir", job.layout.root, "--dry-run", "trainer.world_size=512")
    assert done.returncode == 0, done.stderr
    assert "trainer 512" in done.stdout
    assert not job.layout.root.exists()


@pytest.mark.extended
def test_an_engine_in_its_own_interpreter_is_checked_there(job, undisturbed):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", job.home / "own"], check=True)
    job.launch("engine.python=own/bin/python").finish(2)
    assert "own/bin/python: ModuleNotFoundError: No module named 'slime_run'" in job.output
    (site,) = job.home.glob("own/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    job.hold(1).launch("engine.python=own/bin/python").reach(1)
    assert psutil.Process(job.process("engine").pid).cmdline()[0] == f"{job.home}/own/bin/python"
    job.recovery(job.strike("kill", "engine"))
    job.finish_as(undisturbed())


@pytest.mark.slow
def test_doctor(job):
    done = job.command("doctor", job.config)
    assert done.returncode == 0, done.stdout
    for check in (
        "config",
        "imports",
        "limits",
        "shared memory",
        "memory",
        "disk",
        "run folder",
        "proxies",
        "resources",
    ):
        assert f" {check} " in done.stdout
    (broken := job.home / "site" / "math_verify.py").parent.mkdir()
    broken.write_text("import antlr_of_another_version")
    done = job.command("doctor", env=job.env | {"PYTHONPATH": str(broken.parent)})
    assert done.returncode == 2
    assert "No module named 'antlr_of_another_version'" in done.stdout
    assert not list(job.home.glob(".slime-*"))
    assert job.leftovers() == []
