"""Giving a GPU's memory to its other tenant, and taking it back."""

from collections.abc import Iterable

import torch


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
