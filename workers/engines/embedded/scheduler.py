"""Continuous batching: the one thread that touches the model."""

import collections
import concurrent.futures
import queue
import time
from collections.abc import Callable
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from workers.engines.embedded.decoders import Decoder
from workers.engines.embedded.sampling import sample
from workers.engines.messages import Chunk, Request, Update
from workers.models.memory import Loan
from workers.models.weights import digest, layers_of, tensors_of

_REMEMBERED_PROMPTS = 8
_FLUSH_SECONDS = 1.0
"""Sending each token by itself takes cores and the GIL from the model. A last one does not wait."""


class WrongWeights(Exception):
    pass


class Sequence:
    def __init__(self, request: Request, deliver: Callable[[Chunk], None]) -> None:
        self.request, self.deliver = request, deliver
        self.tokens = list(request.input_ids)
        self.cache: Any = None
        self.aborted = self.finished = False


class Scheduler:
    def __init__(self, decoder: Decoder, max_running: int, publish: Callable[[list[tuple[Sequence, Chunk]]], None]):
        self.weights: str | None = None
        self.progress = 0
        self._decoder, self._max_running, self._publish = decoder, max_running, publish
        self._inbox: queue.SimpleQueue[Sequence | tuple[Update | None, concurrent.futures.Future[None]]] = (
            queue.SimpleQueue()
        )
        self._waiting: collections.deque[Sequence] = collections.deque()
        self._running: list[Sequence] = []
        self._prompts: collections.OrderedDict[tuple[int, ...], tuple[Any, torch.Tensor]] = collections.OrderedDict()
        self._outbox: dict[Sequence, Chunk] = {}
        self._flushed_at = 0.0
        self._loan = Loan()
        for layer in layers_of(decoder.model):
            layer.register_forward_hook(self._advance)

    def submit(self, sequence: Sequence) -> None:
        self._inbox.put(sequence)

    def update(self, update: Update | None) -> concurrent.futures.Future[None]:
        """Requests for other weights are aborted: no response comes from two versions. None frees the device."""
        self._inbox.put((update, done := concurrent.futures.Future[None]()))
        return done

    @torch.no_grad()
    def step(self) -> None:
        """Waits for work if there is none, then moves every running sequence on by one token."""
        if not self._waiting and not self._running:
            self._take()
        self._admit()
        tiles: list[dict[int, Sequence]] = []
        depths = collections.Counter[int]()
        for sequence in self._running:
            if self._is_live(sequence):
                if (depth := depths[lane := sequence.request.lane]) == len(tiles):
                    tiles.append({})
                tiles[depth][lane] = sequence
                depths[lane] += 1
        inputs = [{lane: (s.cache, s.tokens) for lane, s in tile.items()} for tile in tiles]
        for logits, tile in zip(self._decoder.decode(inputs) if tiles else (), tiles, strict=True):
            for lane, sequence in tile.items():
                self._extend(sequence, logits[lane])
            self._flush()
        self._running = [sequence for sequence in self._running if not sequence.finished]
        self._flush()

    def _advance(self, *_: object) -> None:
        self.progress += 1

    def _take(self) -> None:
        item = self._inbox.get()
        if isinstance(item, Sequence):
            self._waiting.append(item)
        elif item[1].set_running_or_notify_cancel():
            try:
                self._load(item[0])
            except WrongWeights as error:
                item[1].set_exception(error)
            else:
                item[1].set_result(None)

    def _admit(self) -> None:
        while True:
            while not self._inbox.empty():
                self._take()
            if not self._waiting or len(self._running) >= self._max_running:
                return
            if self._is_live(sequence := self._waiting.popleft()):
                if (prompt := tuple(sequence.tokens)) not in self._prompts:
                    self._prompts[prompt] = self._decoder.prefill(sequence.tokens)
                cache, logits = self._prompts[prompt]
                if len(self._prompts) > _REMEMBERED_PROMPTS:
                    self._prompts.popitem(last=False)
                sequence.cache = self._decoder.fork(cache)
                self._running.append(sequence)
                self._extend(sequence, logits)

    def _is_live(self, sequence: Sequence) -> bool:
        if not sequence.finished and (sequence.aborted or sequence.request.weights != self.weights):
            self._emit(sequence, Chunk(finish="abort"))
        return not sequence.finished

    def _extend(self, sequence: Sequence, logits: torch.Tensor) -> None:
        request = sequence.request
        token, log_prob = sample(logits, request, len(sequence.tokens))
        sequence.tokens.append(token)
        full = len(sequence.tokens) - len(request.input_ids) >= request.max_new_tokens
        self._emit(
            sequence, Chunk([token], [log_prob], "stop" if token in request.stop_tokens else "length" if full else None)
        )

    def _emit(self, sequence: Sequence, chunk: Chunk) -> None:
        self._advance()
        self._outbox.setdefault(sequence, Chunk()).extend(chunk)
        if chunk.finish:
            sequence.finished, sequence.cache = True, None

    def _flush(self) -> None:
        if everything := time.monotonic() > self._flushed_at + _FLUSH_SECONDS:
            self._flushed_at = time.monotonic()
        if due := [s for s in self._outbox if everything or s.finished or s.request.eager]:
            self._publish([(sequence, self._outbox.pop(sequence)) for sequence in due])

    def _load(self, update: Update | None) -> None:
        self.weights = None
        self._prompts.clear()
        tensors = tensors_of(self._decoder.model)
        if update is None:
            self._running = [sequence for sequence in self._running if self._is_live(sequence)]
            self._decoder.release()
            self._loan.give(tensors.values())
            return
        self._loan.take_back()
        try:
            with safe_open(update.path, "pt") as file:
                for name, tensor in tensors.items():
                    if (source := file.get_tensor(name)).shape != tensor.shape:
                        raise SafetensorError(f"{name} has another shape")
                    tensor.copy_(source)
                    self._advance()
        except (OSError, SafetensorError) as error:
            raise WrongWeights(f"the weights in {update.path} cannot be loaded: {error}") from error
        if (held := digest(tensors)) != update.checksum:
            raise WrongWeights(f"the weights in {update.path} have the digest {held}, not {update.checksum}")
        self.weights = update.weights
