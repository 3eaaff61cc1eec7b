"""From the command to the first generated token, beside what any such program has to do first."""

import os
import secrets
import subprocess
import sys
import time

from benchmarks import runs
from benchmarks import work as works
from benchmarks.timing import command, spread
from orchestrator.ray_environment import private_environment

_FLOOR = f"""
import os, tempfile, ray, torch, transformers
from orchestrator.ray_head import start_node
model = transformers.AutoModelForCausalLM.from_pretrained("{works.MODEL}", dtype=torch.float32)
transformers.AutoTokenizer.from_pretrained("{works.MODEL}")
with tempfile.TemporaryDirectory() as folder:
    ray.init((node := start_node(folder)).gcs_address, logging_level="ERROR")
    print("up", flush=True)
    node.kill_all_processes(check_alive=False)
os._exit(0)
"""


def startup(args):
    config, floors, firsts = works.write(args.folder / "startup"), [], []
    one_token = "rollout.max_response_len=1", "rollout.batch_size=1"
    for _ in range(args.repeats):
        began, env = time.monotonic(), private_environment(secrets.token_hex(32)) | {"HF_HUB_OFFLINE": "1"}
        options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", _FLOOR], **options) as floor:
            assert b"up\n" in floor.stdout
            floors.append(time.monotonic() - began)
        began = time.monotonic()
        with runs.ours(config, "ours", *one_token) as target:
            runs.wait_for(target, lambda _: any(map(os.path.getsize, target.layout.samples.glob("*"))))
            firsts.append(time.monotonic() - began)
    print(f"--help: {spread([command('--help') for _ in range(9)])}")
    print(f"first token: {spread(firsts)}; imports, the model and Ray alone: {spread(floors)}")
