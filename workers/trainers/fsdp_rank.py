"""One rank of the torch trainer under FSDP2: it holds some rows of each tensor."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from workers.models import pieces, weights
from workers.trainers.torch_rank import TorchRank


class FsdpRank(TorchRank):
    def _build(self) -> None:
        self._model = self._new_model("cpu")  # Its pages are never touched, so it takes no memory.
        policy = MixedPrecisionPolicy(torch.bfloat16 if self._config.bf16 else None, reduce_dtype=torch.float32)
        mesh = init_device_mesh(self._device, (self._group.size,))
        for module in (*weights.layers_of(self._model), self._model):
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            module.register_forward_hook(self._on_progress_back)
        self._sharded: list[Any] = []
        own = {}
        for name, tensor in weights.tensors_of(self._model).items():
            if not isinstance(tensor, DTensor):
                own[name] = tensor
            elif len(local := tensor.to_local().detach()):
                corner = (self._group.rank * math.ceil(len(tensor) / self._group.size), *[0] * (tensor.ndim - 1))
                own[pieces.key_of(name, corner)] = local.requires_grad_(tensor.requires_grad)
                self._sharded += [tensor] * tensor.requires_grad
        self._take(own)

    def _drop_model(self) -> None:
        self._model, self._parameters, self._sharded, self._head_is_last = None, {}, [], None

    def release(self) -> None:
        if self._slots:
            self._clear_gradient()
        super().release()

    def _on_progress_back(self, _: torch.nn.Module, __: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(self._on_progress)

    def _forward(self, inputs: torch.Tensor, head: Any, **more: Any) -> torch.Tensor:
        output = super()._forward(inputs, head, **more)
        if not torch.is_grad_enabled():  # The root waits for a backward pass to let go of its gathered weights.
            self._model.reshard()
        return output

    def _clear_gradient(self) -> None:
        self._model.zero_grad()

    def _reduce(self) -> float:
        for tensor in self._sharded:
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        self._group.add_up(squares := torch.tensor(self._own_norm() ** 2, dtype=torch.float64))
        return squares.sqrt().item()

    def _gradients(self) -> list[torch.Tensor]:
        return [tensor.grad.to_local() for tensor in self._sharded]

    def _working_copies(self) -> Iterable[torch.Tensor]:
        return []
