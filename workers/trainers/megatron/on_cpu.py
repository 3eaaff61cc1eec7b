"""megatron-core 0.16 names CUDA where it means "this rank's device". These patches let it run on a CPU, over gloo."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher
from torch.utils._device import _device_constructors


class _NoStream:
    def record_event(self) -> "_NoStream":
        return self

    def synchronize(self) -> None:
        pass


@functools.cache
def install() -> None:
    # `with torch.device(...)` knows the factories by identity, and must list them before they are wrapped.
    # Otherwise transformers' from_pretrained leaves RoPE's frequencies uninitialised, and says nothing.
    _device_constructors()
    stream, cpu = _NoStream(), torch.device("cpu")
    patches: dict[Any, dict[str, Any]] = {
        torch: {"tensor": _on_cpu(torch.tensor), "zeros": _on_cpu(torch.zeros)},
        torch.Tensor: {"cuda": lambda tensor, *_, **__: tensor, "type": _typed_for_optimizers(torch.Tensor.type)},
        torch.cuda: {
            "current_device": lambda: cpu,
            "synchronize": lambda *_: None,
            "manual_seed": torch.default_generator.manual_seed,
            "get_rng_state": lambda *_: torch.get_rng_state(),
            "Stream": lambda: stream,
            "current_stream": lambda: stream,
            "stream": contextlib.nullcontext,
        },
        token_dispatcher: {"maybe_move_tensor_to_cpu": _moved},
        random: {
            "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
            "_set_cuda_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        },
    }
    for holder, functions in patches.items():
        for name, function in functions.items():
            setattr(holder, name, function)


def _moved(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **options: Any) -> torch.Tensor:
        return factory(*args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

    return make


def _typed_for_optimizers(real: Callable[..., Any]) -> Callable[..., Any]:
    """They compare `tensor.type()` with "torch.cuda.FloatTensor"."""

    def typed(*args: Any, **options: Any) -> Any:
        answer = real(*args, **options)
        asked_by_one = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.core.optimizer")
        return answer.replace("torch.", "torch.cuda.") if asked_by_one and isinstance(answer, str) else answer

    return typed
