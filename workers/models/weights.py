"""Building a model, and laying its tensors out as a safetensors file whose checksum is the weights' digest."""

import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.initialization import no_init_weights

from health.faults import Fault, FaultError
from workers.models import memory
from workers.records import Bytes, checksum

Tensors = dict[str, torch.Tensor]

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}

transformers.logging.disable_progress_bar()


def prepare_torch(device: str, threads: int, *, deterministic: bool) -> None:
    torch.set_num_threads(threads)
    if device == "cpu":
        memory.keep_what_is_freed()
    if device == "cuda" and deterministic:
        os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", NVTE_ALLOW_NONDETERMINISTIC_ALGO="0")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def import_family(family: str) -> None:
    """Has transformers import now what it would otherwise import on first use."""
    _ = transformers.AutoTokenizer, transformers.GenerationConfig
    if family in transformers.CONFIG_MAPPING:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(transformers.CONFIG_MAPPING[family], None)


def read_config(folder: str) -> Any:
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def empty_model(config: Any, device: str, **options: Any) -> Any:
    """The model in float32 and without dropout. Its weights are whatever the memory held."""
    if getattr(config, "attn_logit_softcapping", None):  # In transformers 5.19, the default attention ignores it.
        options.setdefault("attn_implementation", "eager")
    with no_init_weights(), torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False, **options
        )
    model.tie_weights()
    return model.eval()


def stored_dtype(folder: str) -> torch.dtype:
    """Loaded in this, a model loses nothing, and its tensors stay in the mapped files that all ranks share."""
    kinds = set()
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.offset_keys()}
    return torch.bfloat16 if kinds == {"BF16"} else torch.float32


def pretrained_model(folder: str, dtype: torch.dtype = torch.float32) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
        cause = f"the model in {folder} lacks {len(missing)} of its tensors, such as {missing[0]}"
        raise FaultError(Fault("startup", cause, advice="Use a whole causal language model.", retryable=False))
    return model


def tensors_of(model: torch.nn.Module) -> Tensors:
    """Parameters and saved buffers, each tied one once, in the order in which they lie in a file."""
    unique: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(sorted(unique.values(), key=lambda item: (-item[1].element_size(), item[0])))


def header(tensors: Tensors) -> bytes:
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-(len(text) + 8) % mmap.PAGESIZE)  # Kernels may round differently at another alignment.
    return len(text).to_bytes(8, "little") + text


def digest(tensors: Tensors) -> str:
    def chunks() -> Iterator[Bytes]:
        yield header(tensors)
        for tensor in tensors.values():
            yield tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data

    return checksum(chunks())


def map_file(descriptor: int, like: Tensors) -> Tensors:
    """Makes the file one that holds tensors such as `like`, and returns views that write through to it."""
    head = header(like)
    again = mmap.MAP_POPULATE if os.fstat(descriptor).st_size else 0  # Far quicker than a fault for each page.
    os.ftruncate(descriptor, len(head) + sum(tensor.nbytes for tensor in like.values()))
    os.pwrite(descriptor, head, 0)
    memory = torch.frombuffer(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | again), dtype=torch.uint8)[len(head) :]
    parts = memory.split([tensor.nbytes for tensor in like.values()])
    return {name: part.view(t.dtype).view(t.shape) for (name, t), part in zip(like.items(), parts, strict=True)}


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of its outermost lists: a transformer's blocks."""
    if isinstance(model, torch.nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in layers_of(child)]
