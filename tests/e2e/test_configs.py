"""The files in configs/."""

import os
import re
import shlex
import signal
import sysconfig
from pathlib import Path

import pytest
from ruamel.yaml import YAML

CONFIGS = Path(__file__).parents[2] / "configs"


def dry_run(job, *arguments):
    done = job.command(*arguments, "--dry-run")
    assert done.returncode == 0, done.stderr
    assert re.search(r"host memory +[\d.]+ GiB", done.stdout) and re.search(r"disk +[\d.]+ GiB", done.stdout)
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_config_passes_a_dry_run(job, config):
    dry_run(job, "launch", config)


@pytest.mark.slow
def test_the_kuberay_jobs_command_passes_a_dry_run_and_fits_its_pods(job):
    spec = YAML(typ="safe").load(CONFIGS / "kuberay" / "rayjob.yaml")["spec"]
    plan = dry_run(job, *shlex.split(spec["entrypoint"].replace("/shared/configs", str(CONFIGS)))[1:])
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert re.search(r"GPUs +(\d+)", plan)[1] == limits["nvidia.com/gpu"]
    assert float(re.search(r"host memory +([\d.]+)", plan)[1]) < int(limits["memory"].removesuffix("Gi"))


@pytest.mark.extended
def test_the_slurm_script_asks_for_a_requeue_before_its_time_is_up_and_then_resumes(job, undisturbed):
    (scontrol := job.home / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {job.home}/asked\n')
    scontrol.chmod(0o755)
    job.env |= {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "77"}
    job.env["PATH"] = os.pathsep.join([str(job.home), sysconfig.get_path("scripts"), job.env["PATH"]])
    batch = ["bash", "-c", f"exec bash {CONFIGS}/slurm.sbatch {job.config} {job.layout.root}"]
    job.hold(2).launch(prefix=batch).reach(2)
    job.target.launcher.send_signal(signal.SIGUSR1)
    job.finish(75)
    job.release().launch(prefix=batch).finish_as(undisturbed())
    assert (job.home / "asked").read_text() == "requeue 77\n"
