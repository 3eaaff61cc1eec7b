"""Writing trained weights as a Hugging Face folder."""

from safetensors.torch import load_file

from workers.models import weights
from workers.models.source import Model
from workers.models.text import Tokenizer


class Exporter:
    def __init__(self, source: Model, path: str, digest: str, out: str) -> None:
        # Loaded in full, so that transformers knows the names under which the original stores its tensors.
        model = weights.pretrained_model(source.folder())
        weights.copy_tensors(tensors := weights.tensors_of(model), load_file(path))
        if weights.digest(tensors) != digest:
            raise ValueError(f"{path} is damaged")
        model.save_pretrained(out)
        Tokenizer(source, apply_chat_template=False).inner.save_pretrained(out)
