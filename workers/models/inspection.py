"""The preflight checks that need torch and transformers."""

import os
from pathlib import Path

import safetensors
import torch
import transformers
from msgspec import structs

from workers.data.lengths import Lengths, measure
from workers.models.source import Model, ModelFacts
from workers.models.text import Tokenizer
from workers.models.weights import empty_model, read_config, tensors_of
from workers.rollout.messages import Task
from workers.trainers.config import TrainerConfig
from workers.trainers.megatron import support

_UNBOUNDED = 2**31
_PROBE = "Q: 27 + 58? A: 85. A baker fills 14 trays with 36 rolls each, and sells 309 by noon. How many remain?"
_PROBE_TOKENS = 48


class Inspection:
    def __init__(self, model: Model, reference: Model | None, tasks: list[Task], trainer: TrainerConfig) -> None:
        folder = model.folder()
        config = read_config(folder)
        if getattr(config, "quantization_config", None):
            raise ValueError("its weights are quantized, and cannot be trained")
        if trainer.backend == "megatron":
            support.check(config, trainer)
        for path in Path(folder).glob("*.safetensors"):
            try:
                safetensors.safe_open(path, "pt")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path.name} is damaged: {error}") from None
        tensors = tensors_of(skeleton := empty_model(config, "meta"))
        if reference and _shapes(reference) != _shapes(model):
            raise ValueError(f"trainer.ref_model, {reference.name}, has another architecture")
        self._tokenizer, self._tasks = Tokenizer(model), tasks
        tokenizer, vocabulary = self._tokenizer.inner, len(skeleton.get_input_embeddings().weight)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one if files are missing.
            raise ValueError("it has no tokenizer")
        if any(task.data.apply_chat_template for task in tasks) and not tokenizer.chat_template:
            raise ValueError("data.apply_chat_template is set, but its tokenizer has no chat template")
        text = config.get_text_config()
        ends = [tokenizer.eos_token_id, getattr(text, "eos_token_id", None)]
        if Path(folder, "generation_config.json").exists():
            ends.append(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
        stop = {token for end in ends for token in (end if isinstance(end, list) else [end]) if token is not None}
        length = getattr(text, "max_position_embeddings", None) or _UNBOUNDED
        probe = tokenizer.encode(_PROBE)[: min(_PROBE_TOKENS, length // 2)]
        weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._facts = ModelFacts(length, tuple(sorted(stop)), weight_bytes, tuple(probe), vocabulary)

    def report(self, folder: Path, digests: dict[str, str], margin: int) -> tuple[ModelFacts, bool, dict[str, Lengths]]:
        """With whether torch sees a GPU, and the lengths of the prompts that `digests` name."""
        facts = structs.replace(self._facts, context_length=self._facts.context_length - margin)
        lengths = {
            task.name: measure(task, folder, digests[task.name], self._tokenizer.encode, facts.context_length)
            for task in self._tasks
            if task.name in digests
        }
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asks without taking a context on the GPU.
        return facts, torch.cuda.is_available(), lengths


def _shapes(model: Model) -> object:
    config = read_config(model.folder())
    shapes = {name: tensor.shape for name, tensor in tensors_of(empty_model(config, "meta")).items()}
    return model.family, getattr(config, "rope_parameters", None), shapes
