"""How each peer is started: ranks NAME HOME [RANK]."""

import datetime
import os
import subprocess
import sys
import time

_PATIENCE = datetime.timedelta(seconds=5)  # A survivor waits this long, so it is as short as its step allows.


def ray_train(home):
    import ray.train.torch

    def loop():
        from benchmarks.peers import step

        step.train(home)

    ray.init("local", num_cpus=2, include_dashboard=False, runtime_env={"env_vars": {"PYTHONPATH": os.getcwd()}})
    run = ray.train.RunConfig(storage_path=home, failure_config=ray.train.FailureConfig(max_failures=-1))
    ray.train.torch.TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run).fit()


def torchrun(home):
    flags = ["--nproc-per-node", "2", "--max-restarts", "99", "--monitor-interval", "0.1", "--master-addr", "127.0.0.1"]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *flags, "-m", __spec__.name, "torchrun_rank", home])


def torchrun_rank(home):
    import torch.distributed as dist

    from benchmarks.peers import step

    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    step.train(home)


def torchft(home):
    """A replica that dies is started again at once, and heals from the other. There is no checkpoint."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:29510", 1, join_timeout_ms=10_000, heartbeat_timeout_ms=1000)
    replicas = {}
    while lighthouse:
        for rank in (rank for rank in "01" if rank not in replicas or replicas[rank].poll() is not None):
            replicas[rank] = subprocess.Popen([sys.executable, "-m", __spec__.name, "torchft_rank", home, rank])
        time.sleep(0.05)


def torchft_rank(home, rank):
    import torch.distributed as dist
    import torchft as ft
    from torchft.checkpointing.pg_transport import PGTransport

    from benchmarks.peers import step

    (model, adam), store = step.build(), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = ft.Manager(
        group := ft.ProcessGroupGloo(_PATIENCE),
        lambda state: (model.load_state_dict(state[0]), adam.load_state_dict(state[1])),
        lambda: (model.state_dict(), adam.state_dict()),
        min_replica_size=1,
        timeout=_PATIENCE,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr="http://127.0.0.1:29510",
        hostname="127.0.0.1",
        replica_id=rank,
        checkpoint_transport=PGTransport(group, _PATIENCE, model.device),
        init_sync=False,
    )
    optimizer = ft.Optimizer(manager, adam)
    while True:
        optimizer.zero_grad()
        step.backward(model)  # Its DistributedDataParallel takes the survivor down too when gloo fails.
        for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            work.wait()
        optimizer.step()
        step.report(home, int(rank), manager.current_step(), ranks=manager.num_participants())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
