"""Float32 linear layers on an x86 CPU, with the library and the order of operands that suit it."""

import platform
from typing import Any

import torch

_FEW_ROWS = 64
_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
"""torch's own choice, MKL, can take 1.6 times as long as oneDNN. With AVX2 alone it is the faster, by a tenth."""


def speed_up(model: torch.nn.Module) -> None:
    """For a model on the CPU. If it is trained, its gradients must have their memory already."""
    if platform.machine() == "x86_64":
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = _Linear


def _times_transposed(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "") if _ONEDNN else left @ right.t()


def _product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The right operand is laid out anew on every call, so that is the smaller."""
    if len(rows) <= _FEW_ROWS:
        return _times_transposed(weight, rows).t().contiguous()
    return _times_transposed(rows, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(rows)
        context.weight = weight
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        """The weight's gradient is added where it lies, with no copy on the way."""
        if context.needs_input_grad[1]:
            context.weight.grad.addmm_(gradient.t(), *context.saved_tensors)
        return _times_transposed(gradient.contiguous(), context.weight.t()), None


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.numel():
            return super().forward(input)
        multiply: Any = _Product.apply if torch.is_grad_enabled() else _product
        output = multiply(input.reshape(-1, self.in_features).contiguous(), self.weight).view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias
