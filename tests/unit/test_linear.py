"""The faster linear layers, with each library, whichever this processor would get."""

import copy

import pytest
import torch

from workers.models import linear


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("onednn", [False, True])
def test_they_give_torchs_outputs_and_add_to_the_gradients(monkeypatch, onednn, rows):
    monkeypatch.setattr(linear, "_ONEDNN", onednn)
    torch.manual_seed(0)
    plain, inputs, results = torch.nn.Linear(24, 40), torch.randn(1, rows, 24), []
    linear.speed_up(fast := copy.deepcopy(plain))
    for layer in (plain, fast):
        layer.weight.grad = torch.ones_like(layer.weight)
        (output := layer(own := inputs.clone().requires_grad_())).square().mean().backward()
        results.append([output, own.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*results)
