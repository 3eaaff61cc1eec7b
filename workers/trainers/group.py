"""torch's default process group, which live processes can leave and form again."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from health.diagnosis import of_exception
from health.faults import Fault, FaultError
from health.network import NEVER, collective_environment
from workers.forking.inside import owner

T = TypeVar("T")


class ProcessGroup:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def join(self, meeting_place: str, address: str, device: str) -> None:
        """The ranks meet in a file, so there is no port to race for, and they listen on `address` alone."""
        os.environ.update(collective_environment(address))
        for name in ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING"):  # They end the survivors.
            os.environ.setdefault(name, "0")
        store, hook = dist.FileStore(meeting_place, self.size), sys.excepthook
        store.set_timeout(NEVER)
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        with self._together():
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=NEVER)
        sys.excepthook = hook  # torch wraps it once more each time.

    def leave(self) -> None:
        """Closes the connections, which frees any rank that waits for this one."""
        if not dist.is_initialized():
            return
        # gloo closes a socket only with the last reference to its group, and libraries keep many.
        for connection in psutil.Process().net_connections("tcp") if self.size > 1 else ():
            if connection.raddr:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                    end.shutdown(socket.SHUT_RDWR)
        if "nccl" in dist.get_backend():
            dist.distributed_c10d._abort_process_group()  # Destroying it would wait for the dead.
        else:
            dist.destroy_process_group()

    @contextlib.contextmanager
    def or_leave(self) -> Iterator[None]:
        """For work in which all ranks take part. If it fails here, the others are not left waiting."""
        try:
            yield
        except BaseException as error:
            self.leave()
            if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error)):
                raise _broken(error) from error
            raise

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with self._together():
                dist.all_reduce(tensor)
                if tensor.is_cuda:
                    torch.cuda.synchronize()

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        with self._together():
            dist.broadcast(tensor, root)

    def everyones(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._together():
                dist.all_gather_object(values, value)
        return values

    def to_first(self, tensor: torch.Tensor, sender: int) -> None:
        """Only the sender and rank 0 call it."""
        with self._together():
            if self.rank == sender:
                dist.send(tensor, 0)
            else:
                dist.recv(tensor, sender)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        try:
            with owner.waiting():
                yield
        except (RuntimeError, ValueError) as error:
            self.leave()
            raise _broken(error) from error


def _broken(error: BaseException) -> FaultError:
    if (known := of_exception(error)).kind not in ("connection", "unknown"):
        return FaultError(known)
    return FaultError(Fault("connection", f"its process group broke: {known.cause}", known.evidence, known.advice))
