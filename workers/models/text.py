"""Text to tokens and back."""

from typing import Any

import transformers

from health.diagnosis import of_exception
from health.faults import Fault
from workers.data.config import DataConfig
from workers.data.rows import Row
from workers.models.source import Model


class Tokenizer:
    def __init__(self, model: Model) -> None:
        self.inner = transformers.AutoTokenizer.from_pretrained(model.folder(), trust_remote_code=False)

    def encode(self, row: Row, config: DataConfig) -> tuple[str | list[dict[str, Any]], list[int]] | Fault:
        """The text that the model sees, with its tokens, or why there is none. Messages with no template stay."""
        prompt = row.prompt
        try:
            if config.apply_chat_template:
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                options = {"tools": row.tools, "add_generation_prompt": True} | config.apply_chat_template_kwargs
                prompt = self.inner.apply_chat_template(messages, tokenize=False, **options)
            if not isinstance(prompt, str):
                return prompt, []
            special = config.add_special_tokens and not config.apply_chat_template  # A template brings its own.
            if not (tokens := self.inner.encode(prompt, add_special_tokens=special, verbose=False)):
                raise ValueError("it gives no token")
            return prompt, tokens
        except Exception as error:
            fault = of_exception(error)
            return Fault("sample", f"the prompt cannot be tokenized: {fault.cause}", fault.evidence)

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return decode(self.inner, tokens, skip_special_tokens)

    def definition(self) -> str:
        """For the tokenizers library, in a process that has no transformers."""
        return self.inner.backend_tokenizer.to_str()


def decode(tokenizer: Any, tokens: list[int], skip_special_tokens: bool) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
