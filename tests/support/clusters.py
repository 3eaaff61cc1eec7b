"""A Ray cluster of several nodes. Each but the head has its own host name and pids, as another machine would."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from orchestrator.ray_environment import private_environment
from tests.support.runs import SUPPORT, signal_all

_APART = ["unshare", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
_LIST_ACTORS = """
import ray, sys
ray.init(sys.argv[1], logging_level="ERROR")
print(ray.util.list_named_actors(all_namespaces=True), ray.available_resources()["CPU"] % 2)
"""


class Cluster:
    def __init__(self, job):
        private = private_environment("0" * 64)
        job.env |= {name: value for name, value in private.items() if name.startswith("RAY_")}
        self.env, self.nodes, self._log = dict(job.env), {}, job.home / "ray.log"
        self._folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def add(self, name, **resources):
        if name != "head" and subprocess.run([*_APART, "true"]).returncode:
            pytest.skip("a node with its own pids needs root")
        role = "head" if name == "head" else "worker"
        command = [
            sys.executable,
            SUPPORT / "ray_node.py",
            self._folder,
            str(self.port),
            role,
            json.dumps(resources),
            name,
        ]
        with self._log.open("ab") as log:
            node = subprocess.Popen(
                [*_APART * (name != "head"), *command], env=self.env, stdout=subprocess.PIPE, stderr=log
            )
        self.nodes[name] = node
        assert b"ready\n" in node.stdout, self._log.read_text()
        return self

    def tree(self, name):
        return [root := psutil.Process(self.nodes[name].pid), *root.children(recursive=True)]

    def lose(self, name):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            signal_all(self.tree(name), number)
        self.nodes.pop(name).communicate()

    def own_processes(self):
        """The cluster's, without any that a run brought."""
        everyone = [process for name in self.nodes for process in self.tree(name)]
        return [p for p in everyone if p.is_running() and not _name(p).startswith(("slime-", "ray::Actor"))]

    def holds_nothing(self):
        done = subprocess.run(
            [sys.executable, "-c", _LIST_ACTORS, self.address], env=self.env, capture_output=True, text=True
        )
        return done.stdout.strip() == "[] 0.0"

    def close(self):
        for name in list(self.nodes):
            self.lose(name)
        shutil.rmtree(self._folder, ignore_errors=True)


def _name(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""
