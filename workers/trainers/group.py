"""A process group that live processes can leave and form again."""

import datetime
import ipaddress
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from health.diagnosis import of_exception
from health.faults import Fault, FaultError
from workers.forking.inside import owner

# The supervisor finds a hang, and knows whom to blame. A timeout here would blame whoever waited.
_NEVER = datetime.timedelta(days=365)
_c10d: Any = dist  # Its stubs lack the constructors that take a store.


class ProcessGroup:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._backends: dict[str, Any] = {}

    def join(self, meeting_place: str, address: str, device: str) -> None:
        """The ranks meet in a file, so there is no port to race for, and they listen on `address` alone."""

        def connect() -> None:
            store = dist.FileStore(meeting_place, self.size)
            store.set_timeout(_NEVER)
            options = _c10d.ProcessGroupGloo._Options()
            options._timeout = _NEVER
            options._devices = [_c10d.ProcessGroupGloo.create_device(hostname=address)]
            backend = _c10d.ProcessGroupGloo(dist.PrefixStore("cpu", store), self.rank, self.size, options)
            self._backends["cpu"] = backend
            if device == "cuda":
                if ipaddress.ip_address(address).is_loopback:
                    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
                self._backends["cuda"] = _c10d.ProcessGroupNCCL(
                    dist.PrefixStore("cuda", store), self.rank, self.size, _NEVER
                )

        self.leave()
        self._together(connect)

    def leave(self) -> None:
        """Closes the connections, which frees any rank that waits for this one."""
        if "cuda" in self._backends:
            self._backends["cuda"].abort()
        self._backends.clear()

    def add_up(self, tensor: torch.Tensor) -> None:
        def reduce() -> None:
            self._backends[tensor.device.type].allreduce([tensor]).wait()
            if tensor.is_cuda:
                torch.cuda.synchronize()

        self._together(reduce)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self._together(lambda: self._backends["cpu"].broadcast(tensor, root).wait())

    def _together(self, operation: Callable[[], object]) -> None:
        if self.size == 1:
            return
        try:
            with owner.waiting():
                operation()
            return
        except (RuntimeError, KeyError) as error:
            known = of_exception(error)
        self.leave()
        if known.kind not in ("connection", "unknown"):
            raise FaultError(known)
        raise FaultError(Fault("connection", f"its process group broke: {known.cause}", known.evidence, known.advice))
