"""Stop strings. They are looked for here, so that they mean the same on every engine and across a broken stream."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Stops:
    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings, self._longest = tokenizer, strings, max(map(len, strings))
        self.reset()

    def reset(self) -> None:
        self._stream, self._tail, self._seen = DecodeStream(skip_special_tokens=False), "", 0

    def find(self, tokens: list[int]) -> int | None:
        """How many of a response's tokens it takes to complete one. Between calls, `tokens` may only grow."""
        for token in tokens[self._seen :]:
            self._seen += 1
            self._tail = self._tail[-self._longest :] + (self._stream.step(self._tokenizer, token) or "")
            if any(string in self._tail for string in self._strings):
                return self._seen
        return None
