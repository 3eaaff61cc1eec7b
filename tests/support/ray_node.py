"""One node of a Ray cluster that the product did not start: `python ray_node.py FOLDER PORT head|worker RESOURCES`."""

import json
import os
import resource
import socket
import sys
import time

from health import processes
from orchestrator.ray_head import QuietNode, start_node

folder, port, role, resources = sys.argv[1:5]
if os.getpid() == 1:
    socket.sethostname(sys.argv[5])
processes.adopt_orphans()
# `ray start` leaves the soft limit as it finds it.
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
where = {"gcs_server_port": int(port)} if role == "head" else {"gcs_address": f"127.0.0.1:{port}"}
offered = json.loads(resources)
where["num_gpus"] = offered.pop("GPU", 0)
node = start_node(
    folder, QuietNode, head=role == "head", num_cpus=2, resources=offered, include_log_monitor=True, **where
)
print("ready", flush=True)
while True:
    processes.reap()
    time.sleep(0.1)
