"""One data-parallel rank's step on the short work's shapes, for peers that have no RL loop."""

import json
import os
import time

import torch
import transformers

from benchmarks import work

_PROMPT = 12


def build():
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=torch.float32)
    return model, torch.optim.AdamW(model.parameters(), lr=work.SHORT.lr, fused=True)


def backward(model):
    tokens = torch.randint(1000, (work.PROMPTS * work.SAMPLES // 2, _PROMPT + work.SHORT.tokens))
    logits = model(tokens[:, :-1], logits_to_keep=work.SHORT.tokens, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, _PROMPT:].flatten()).backward()


def report(home, rank, step, save=0.0, ranks=2):
    with open(f"{home}/steps.jsonl", "a") as file:
        row = {"time": time.time(), "pid": os.getpid(), "rank": rank, "step": step, "save": save, "ranks": ranks}
        print(json.dumps(row), file=file)


def train(home):
    """With DDP, and a checkpoint after every step, so that a restart redoes as little as it can."""
    (model, optimizer), rank, step, path = build(), torch.distributed.get_rank(), 0, f"{home}/checkpoint.pt"
    if os.path.exists(path):
        weights, moments, step = torch.load(path, mmap=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    shared = torch.nn.parallel.DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)
    while True:
        optimizer.zero_grad()
        backward(shared)
        optimizer.step()
        step, began = step + 1, time.time()
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), f"{path}.part")
            os.replace(f"{path}.part", path)
        torch.distributed.barrier()
        report(home, rank, step, time.time() - began)
