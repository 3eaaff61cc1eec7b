"""What the ranks of every trainer do alike. A rank's state lies in its actor's memory, and outlives it."""

import abc
import gc
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from health.faults import Fault, FaultError
from workers.context import Context
from workers.forking.inside import owner
from workers.models import pieces, weights
from workers.models.memory import Loan
from workers.models.weights import Tensors
from workers.store import read_groups
from workers.trainers.batching import FILLER, Example, examples, micro_batches
from workers.trainers.config import TrainerConfig
from workers.trainers.group import ProcessGroup
from workers.trainers.loss import SUMS
from workers.trainers.messages import Form, Lesson
from workers.trainers.packing import write_whole_model

MOMENTS = ("exp_avg", "exp_avg_sq")
_CALLED_OFF = Fault("connection", "the step was called off")
_NUMERICAL_ADVICE = "Look at the rewards of the stored batch, or lower trainer.lr and go back with `resume --from`."


class Rank(abc.ABC):
    """A slot is a snapshot, given by its number. Its stamp changes whenever its content does."""

    _weights: Tensors
    """Its pieces of the float32 weights, as views of what it computes with."""
    _moments: Tensors
    _replica: tuple[int, int]
    """Which share of a batch is this rank's, and of how many."""

    def __init__(self, context: Context, config: TrainerConfig, temperature: float, rank: int) -> None:
        weights.prepare_torch(context.device, config.threads or 1, deterministic=context.deterministic)
        self._context, self._config, self._temperature = context, config, temperature
        self._device = context.device
        self._group = ProcessGroup(rank, config.world_size)
        self._architecture = weights.read_config(context.model.folder())
        self._count = torch.zeros((), device=self._device)
        self._slots: list[tuple[Tensors, Tensors]] = []
        self._stamp: int | None = None
        self._loan = Loan()

    @abc.abstractmethod
    def _build(self) -> None:
        """Makes the model and the optimizer's state, with whatever the memory holds."""

    @abc.abstractmethod
    def _accumulate(self, parts: list[list[Example]], total: int) -> torch.Tensor:
        """Computes the gradient of the loss over `total` examples. Returns what this rank adds to `SUMS`."""

    @abc.abstractmethod
    def _reduce(self) -> float:
        """Makes the gradient the whole batch's, and returns its norm."""

    @abc.abstractmethod
    def _gradients(self) -> list[torch.Tensor]: ...

    @abc.abstractmethod
    def _update(self, lr: float) -> None: ...

    @abc.abstractmethod
    def _score(self, example: Example) -> torch.Tensor:
        """At temperature 1. All ranks call it, and rank 0 gets the answer."""

    @abc.abstractmethod
    def _working_copies(self) -> Iterable[torch.Tensor]:
        """What else is large, and can be made again from the state."""

    def join(self, meeting_place: str, address: str) -> None:
        if self._group.size > 1 or self._config.sharded:
            self._group.join(meeting_place, address, self._device)
        if not self._slots:
            with self._group.or_leave():
                self._build()
                self._map_slots()

    def leave(self) -> None:
        self._group.leave()
        if self._config.sharded:  # Such a model belongs to its process group.
            self._weights, self._moments, self._slots, self._loan = {}, {}, [], Loan()
            self._stamp = None
            self._drop_model()
            gc.collect()

    def release(self) -> None:
        """Frees the device. The state comes back from its slot when it is next needed."""
        if self._slots:
            self._stamp = None
            self._loan.give([*self._weights.values(), *self._moments.values(), *self._working_copies()])

    def load_pretrained(self, slot: int) -> None:
        folder, (model, moments) = self._context.model.folder(), self._slot(slot)
        pretrained = weights.tensors_of(weights.pretrained_model(folder, weights.stored_dtype(folder)))
        pieces.fill(model, owner.counting(pretrained.items()))
        for moment in owner.counting(moments.values()):
            moment.zero_()

    def load_files(self, slot: int, models: list[str], optimizers: list[str]) -> None:
        for part, paths in zip(self._slot(slot), (models, optimizers), strict=True):
            pieces.fill(part, owner.counting(pieces.read(paths)))

    def broadcast(self, slot: int, root: int) -> None:
        for part in self._slot(slot):
            for tensor in part.values():
                self._group.broadcast(tensor, root)

    def everyones(self, digest: str) -> list[str]:
        return self._group.everyones(digest)

    def backward(self, lesson: Lesson, slot: int, stamp: int) -> tuple[dict[str, float], int, float]:
        """Leaves the whole batch's clipped gradient with the ranks. Returns metrics, and its own tokens and seconds."""
        began = time.perf_counter()
        with self._group.or_leave():
            self._hold(slot, stamp)
            if lesson.skip:
                return dict.fromkeys((*SUMS, "train/grad_norm"), 0.0), 0, 0.0
            batch = examples(read_groups(self._context.layout, lesson.shards))
            shares = micro_batches(batch, self._replica[1], lesson.max_tokens)
            parts = shares[self._replica[0]]
            if self._config.sharded:
                parts += [[FILLER]] * (max(1, *map(len, shares)) - len(parts))
            sums, seconds = self._accumulate(parts, max(1, len(batch))).cpu(), time.perf_counter() - began
            norm = self._reduce()
            self._group.add_up(sums)
        if not math.isfinite(norm + sums[0].item()):
            self._stamp = None
            raise FaultError(Fault("numerical", "the loss or the gradient is not finite", advice=_NUMERICAL_ADVICE))
        if 0 < self._config.clip_grad < norm:
            for gradient in self._gradients():
                gradient.mul_(self._config.clip_grad / (norm + 1e-6))
        counts = [len(batch), len(batch), sum(example.advantage != 0 for example in batch)]
        metrics = {name: total / max(1, n) for name, total, n in zip(SUMS, sums.tolist(), counts, strict=True)}
        return metrics | {"train/grad_norm": norm}, sum(len(part) * len(part[0].tokens) for part in parts), seconds

    @torch.no_grad()
    def step(self, lesson: Lesson, slot: int, stamp: int) -> None:
        """Applies the gradient, and leaves the new state in `slot`."""
        self._stamp = None
        self._require_model()
        with self._group.or_leave():
            if not lesson.skip:
                self._update(lesson.lr)
                self._count += 1
                self._check_finite()
            self._store(slot)
        self._stamp = stamp

    @torch.no_grad()
    def pack(self, form: Form, slot: int, stamp: int) -> list[float]:
        """Rank 0 writes the whole model to its actor's outbox. Returns the probe's log-probabilities, if wanted."""
        with self._group.or_leave():
            self._hold(slot, stamp)
            write_whole_model(owner.descriptors[0], self._weights, self._architecture, form, self._group, self._device)
            probe = list(self._context.facts.probe)
            return self._score(Example(probe, [0.0] * (len(probe) - 1), 0.0)).tolist() if form.foreign else []

    def _require_model(self) -> None:
        if not self._slots:  # It was told to leave between two calls.
            raise FaultError(_CALLED_OFF)

    def _slot(self, number: int) -> tuple[Tensors, Tensors]:
        self._require_model()
        return self._slots[number]

    def _drop_model(self) -> None:
        self._model: Any = None

    def _map_slots(self) -> None:
        self._moments["step"], self._stamp = self._count, None  # Last, so that it leaves the others aligned.
        descriptors = iter(owner.descriptors[1:])
        self._slots = [
            (weights.map_file(model, self._weights), weights.map_file(optimizer, self._moments))
            for model, optimizer in zip(descriptors, descriptors, strict=True)
        ]

    def _hold(self, slot: int, stamp: int) -> None:
        if stamp != self._stamp:
            self._require_model()
            self._loan.take_back()
            with torch.no_grad():
                self._attach(slot)
            self._stamp = stamp

    def _attach(self, slot: int) -> None:
        for live, held in self._pairs(slot):
            live.copy_(held)

    def _store(self, slot: int) -> None:
        for live, held in self._pairs(slot):
            if live.data_ptr() != held.data_ptr():
                held.copy_(live)

    def _pairs(self, slot: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor of the state, with its place in the slot."""
        for live, held in zip((self._weights, self._moments), self._slot(slot), strict=True):
            yield from owner.counting((tensor, held[key]) for key, tensor in live.items())

    def _check_finite(self) -> None:
        keys = [key for key in self._weights if f"exp_avg_sq.{key}" in self._moments]
        sums = [self._weights[key].sum() + self._moments[f"exp_avg_sq.{key}"].sum() for key in owner.counting(keys)]
        for key, finite in zip(keys, torch.stack(sums).isfinite().tolist() if sums else [], strict=True):
            if not finite:
                cause = f"the step made {pieces.name_of(key)} or its moments non-finite"
                raise FaultError(Fault("numerical", cause, advice=_NUMERICAL_ADVICE))

    def _on_progress(self, *_: object) -> None:
        owner.advance()
        if owner.has_called():
            raise FaultError(_CALLED_OFF)
