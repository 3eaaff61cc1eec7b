"""Text to tokens and back."""

from typing import Any

import transformers

from health.diagnosis import of_exception
from health.faults import Fault
from workers.models.source import Model


class Tokenizer:
    def __init__(self, model: Model, apply_chat_template: bool) -> None:
        self.inner = transformers.AutoTokenizer.from_pretrained(model.folder(), trust_remote_code=False)
        self._templated = apply_chat_template

    def encode(self, prompt: str | list[dict[str, Any]]) -> tuple[str, list[int]] | Fault:
        """The text that the model sees, with its tokens, or why this prompt has none."""
        try:
            if self._templated:
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                prompt = self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            assert isinstance(prompt, str)
            # A template brings its own special tokens.
            return prompt, self.inner.encode(prompt, add_special_tokens=not self._templated, verbose=False)
        except Exception as error:
            fault = of_exception(error)
            return Fault("sample", f"the prompt cannot be tokenized: {fault.cause}", fault.evidence)

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self.inner.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
