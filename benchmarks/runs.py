"""Our own runs and the peers', as the benchmarks start them."""

import contextlib
import itertools
import os
import shutil
import subprocess
import time

from benchmarks import work as works
from orchestrator.injector import Target

_LOOPBACK = 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))'


@contextlib.contextmanager
def ours(config, name, *overrides, resume=False):
    run = config.parent / name
    if not resume:
        shutil.rmtree(run, ignore_errors=True)
    line = ["resume", run] if resume else ["launch", config, "--run-dir", run]
    with (config.parent / f"{name}.log").open("ab") as log, Target([*line, *overrides], run, log) as target:
        yield target


def finished(config, name, rollouts, *overrides):
    with ours(config, name, f"rollout.num_rollout={rollouts}", *overrides) as target:
        assert target.launcher.wait() == 0
    return works.metrics(target.layout.root)


def wait_for(target, condition):
    """Seldom enough that looking costs the run nothing."""
    for view in target.views():
        if condition(view):
            return view
        time.sleep(0.1)
    raise RuntimeError(f"the run in {target.layout.root} has ended")


def peer(args, home, module, *arguments):
    """With loopback alone, since Ray would call out, and in a pid namespace, so that nothing outlives it."""
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    line = [*apart, "sh", "-c", '"$1" -c "$0" && "$@"; exit', _LOOPBACK, args.peers, "-m", f"benchmarks.peers.{module}"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (home / f"{module}.log").open("ab") as log:
        subprocess.run([*line, *map(str, arguments)], env=env, stdout=log, stderr=log, check=True)


def gaps(rows):
    """The seconds from each rollout to the next."""
    return [after["time"] - before["time"] for before, after in itertools.pairwise(rows)]
