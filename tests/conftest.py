import fcntl
import hashlib
import os
import shutil

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support import tiny  # noqa: E402
from tests.support.runs import Job  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # The cores are busy with other tests' runs.


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Makes a folder once, however many pytest workers ask for it."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def get(name, make):
        with (base / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (done := base / f"{name}.done").exists():
                shutil.rmtree(base / name, ignore_errors=True)
                (base / name).mkdir()
                make(base / name)
                done.touch()
        return base / name

    return get


@pytest.fixture(scope="session")
def assets(made_once):
    def make(folder):
        tiny.make_model(folder / "model")
        tiny.make_data(folder / "data.jsonl")

    return made_once("assets", make)


@pytest.fixture
def undisturbed(made_once, assets):
    """The finished, undisturbed run with these overrides."""

    def get(*overrides):
        def make(folder):
            assert Job(folder, assets).launch(*overrides).finish().incidents == []

        return Job(
            made_once(f"calm-{hashlib.sha1(repr((assets.name, overrides)).encode()).hexdigest()[:8]}", make), assets
        )

    return get


@pytest.fixture
def job(tmp_path, assets):
    yield (job := Job(tmp_path, assets))
    job.close()
    if job.target:  # Its incidents, which pytest shows if the test has failed.
        print(*(line for line in job.output.splitlines() if " ! " in line), sep="\n")


@pytest.fixture
def finished(job, undisturbed):
    """A copy of the undisturbed run, to do harm to."""
    shutil.copytree(undisturbed().layout.root, job.layout.root)
    return job
