"""Giving a GPU's memory to its other tenant and taking it back, and holding on to the host's."""

import ctypes
from collections.abc import Iterable

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_what_is_freed() -> None:
    """As torch does on a GPU. glibc would give each large tensor back, to be faulted in again."""
    for option, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(option, value)


class Loan:
    """The tensors keep their shapes and their views, and lose what they held."""

    def __init__(self) -> None:
        self._lent: list[tuple[torch.UntypedStorage, int]] = []

    def give(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.resizable() and storage.nbytes():
                self._lent.append((storage, storage.nbytes()))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def take_back(self) -> None:
        while self._lent:
            storage, size = self._lent[-1]
            storage.resize_(size)
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()  # Padding counts on it.
            self._lent.pop()
