"""The process that broadcasts a file of weights to engines. It is apart from the trainer, and holds no state."""

import os
from typing import Any

import torch
import torch.distributed as dist

from health import network
from workers.engines.sglang import GROUP
from workers.models import pieces

BUCKET_BYTES = 2**29


class Sender:
    def __init__(self, device: str, address: str, size: int) -> None:
        os.environ.update(network.collective_environment(address))
        for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE"):  # As SGLang sets them. A group's members must agree.
            os.environ.setdefault(name, "0")
        torch.set_num_threads(1)
        self._device, self._size, listener = device, size, network.listen_on(address)
        self._port: int = listener.getsockname()[1]
        # On a socket of its own making, the store would listen on every interface.
        self._store = dist.TCPStore(
            address, self._port, size, True, network.NEVER, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._buckets: list[dict[str, torch.Tensor]] = []

    def port(self) -> int:
        return self._port

    def join(self, backend: str) -> None:
        """As SGLang does: torch has no public way to a group with processes of another world."""
        store = dist.PrefixStore(GROUP, self._store)
        make: Any = dist.distributed_c10d._new_process_group_helper
        self._group, _ = make(self._size, 0, [], dist.Backend(backend), store, group_name=GROUP, timeout=network.NEVER)

    def plan(self, path: str) -> list[dict[str, Any]]:
        self._buckets, room = [], 0
        for name, tensor in pieces.read([path]):
            if tensor.nbytes > room:
                self._buckets.append({})
                room = BUCKET_BYTES
            self._buckets[-1][name], room = tensor, room - tensor.nbytes
        return [
            {
                "names": list(bucket),
                "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
                "shapes": [list(tensor.shape) for tensor in bucket.values()],
            }
            for bucket in self._buckets
        ]

    def send(self, number: int) -> None:
        for tensor in self._buckets[number].values():
            self._group.broadcast([tensor.to(self._device)]).wait()
        if self._device == "cuda":
            torch.cuda.synchronize()
