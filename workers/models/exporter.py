"""Writing trained weights as a Hugging Face folder."""

from workers.models import pieces, weights
from workers.models.source import Model
from workers.models.text import Tokenizer


class Exporter:
    def __init__(self, source: Model, paths: list[str], out: str) -> None:
        # Loaded in full, so that transformers knows the names under which the original stores its tensors.
        model = weights.pretrained_model(source.folder())
        pieces.fill(weights.tensors_of(model), pieces.read(paths))
        model.save_pretrained(out)
        Tokenizer(source, apply_chat_template=False).inner.save_pretrained(out)
