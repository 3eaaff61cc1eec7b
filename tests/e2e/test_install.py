"""As a user gets it: installed from a wheel or from git, run outside the checkout, with nothing leaving the machine."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import transformers

CHECKOUT = Path(__file__).parents[2]

# A network with an address and a default route, so that any attempt to call out, or to look up a name, sends a packet.
WIRED = """
set -e
ip link set lo up
ip link add out type veth peer name beyond
sysctl -qw net.ipv6.conf.all.disable_ipv6=1 || true
ip address add 192.0.2.2/24 dev out
ip link set out up
ip link set beyond up
ip route add default via 192.0.2.1
"$@"
ip -json -statistics link show out > "$COUNTS"
"""


def test_nothing_calls_out_and_nothing_is_written_to_the_home_folder(job, undisturbed):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("a network of its own needs root and iproute2")
    (home := job.home / "home").mkdir()
    job.env |= {"HOME": str(home), "COUNTS": str(counts := job.home / "counts")}
    wired = ["unshare", "--net", "bash", "-c", WIRED, "-"]

    def packets():
        return json.loads(counts.read_text())[0]["stats64"]["tx"]["packets"]

    control = "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('192.0.2.1', 9))"
    subprocess.run([*wired, sys.executable, "-c", control], env=job.env, check=True)
    assert packets() > 0

    job.hold(2).launch("trainer.world_size=2", prefix=wired)
    job.reach(2)
    listeners = subprocess.run(
        ["nsenter", "--net", "--target", str(job.target.launcher.pid), "ss", "-Hltun"], capture_output=True, text=True
    )
    assert {line.split()[4].rpartition(":")[0] for line in listeners.stdout.splitlines()} <= {
        "127.0.0.1",
        "[::ffff:127.0.0.1]",
    }
    assert len(listeners.stdout.splitlines()) > 8
    job.finish_as(undisturbed("trainer.world_size=2"))
    assert (packets(), list(home.iterdir())) == (0, [])


def install(source, folder):
    """Into a new environment that borrows this one's libraries, but not its link to the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin" / "python",
        "install",
        "--quiet",
        "--no-deps",
        source,
    ]
    subprocess.run(pip, check=True)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "slime-run"


@pytest.fixture
def repository(tmp_path):
    """The working tree as it stands, committed."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "dist")
    copy = shutil.copytree(CHECKOUT, tmp_path / "repository", ignore=ignored)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "All"]):
        subprocess.run(["git", *command], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.mark.slow
@pytest.mark.alone
def test_the_demo_from_a_wheel(tmp_path, repository):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", repository], cwd=tmp_path, check=True)
    command = install(next(tmp_path.glob("*.whl")), tmp_path / "venv")
    done = subprocess.run([command, "demo", "--run-dir", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"kill:(rollout|engine|trainer).*restart worker", done.stdout)) == 3
    before, after = map(float, re.search(r"reward went from (\S+) to (\S+)", done.stdout).groups())
    assert before < 0.3 and after > 0.7

    subprocess.run([command, "export", "demo/run", "out"], cwd=tmp_path, check=True)
    answer = transformers.pipeline("text-generation", str(tmp_path / "out"))
    assert (
        "7"
        in answer("Q: 3 plus 4?\nA:", max_new_tokens=8, do_sample=False, return_full_text=False)[0]["generated_text"]
    )
    shutil.rmtree(tmp_path / "demo")


@pytest.mark.slow
def test_a_run_from_a_git_url(job, repository):
    command = install(f"git+file://{repository}", job.home / "venv")
    done = subprocess.run([command, "launch", job.config, "--run-dir", job.layout.root], cwd=job.home, env=job.env)
    assert (done.returncode, job.view.state) == (0, "finished")
