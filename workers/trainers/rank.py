"""What the ranks of every trainer do alike. A rank's state lies in its actor's memory, and outlives it."""

import abc
import gc
import math
import os
import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch

from health.faults import Fault, FaultError
from workers.context import Context
from workers.forking.inside import owner
from workers.models import pieces, weights
from workers.models.memory import Loan
from workers.models.weights import Tensors
from workers.store import read_groups
from workers.trainers import batching, loss
from workers.trainers.batching import FILLER, Example
from workers.trainers.config import TrainerConfig
from workers.trainers.group import ProcessGroup
from workers.trainers.loss import SUMS, Part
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
    _shares_prompts = False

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
        self._reference: Tensors = {}

    @abc.abstractmethod
    def _build(self) -> None:
        """Makes the model and the optimizer's state, with whatever the memory holds."""

    @abc.abstractmethod
    def _accumulate(self, parts: list[Part], divisor: int) -> torch.Tensor:
        """Computes the gradient of the loss. Returns what this rank adds to `SUMS`."""

    @abc.abstractmethod
    def _evaluate(self, parts: list[Part]) -> list[torch.Tensor]:
        """Each one's log-probabilities, or none on a rank that computes no loss."""

    @abc.abstractmethod
    def _reduce(self) -> float:
        """Makes the gradient the whole batch's, and returns its norm."""

    @abc.abstractmethod
    def _gradients(self) -> list[torch.Tensor]: ...

    @abc.abstractmethod
    def _update(self, lr: float, slot: int | None) -> None:
        """`slot` is where the new state will be stored, if it will."""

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
        model, moments = self._slot(slot)
        _fill_from(model, self._context.model.folder())
        written = os.fstat(_slot_files()[slot][1]).st_blocks * 512 > len(weights.header(moments))
        for moment in owner.counting(moments.values() if written else ()):  # A new file is all zeros.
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
        """Takes all of a rollout's steps but the last, whose gradient it leaves with the ranks. No slot changes.

        Returns metrics, and its own tokens and seconds.
        """
        began, config, results = time.perf_counter(), self._config, []
        with self._group.or_leave():
            self._hold(slot, stamp)
            if lesson.skip:
                return loss.metrics([0.0] * len(SUMS), 1, 1, config) | {"train/grad_norm": 0.0}, 0, 0.0
            batches = batching.steps(read_groups(self._context.layout, lesson.shards), config)
            steps = [self._share_of(batch, lesson.max_tokens) for batch in batches]
            self._stamp = None
            self._compare(steps, slot)
            for number, (batch, parts) in enumerate(zip(batches, steps, strict=True)):
                if number:
                    self._apply(lesson.rates[number - 1])
                results.append(self._gradient_of(batch, parts))
        metrics = {name: statistics.fmean(each[name] for each, _ in results) for name in results[0][0]}
        tokens = sum(self._cost(part.examples) for parts in steps for part in parts)
        return metrics, tokens, time.perf_counter() - began - sum(waited for _, waited in results)

    @torch.no_grad()
    def step(self, lesson: Lesson, slot: int, stamp: int) -> None:
        """Applies the gradient, and leaves the new state in `slot`."""
        self._stamp = None
        self._require_model()
        with self._group.or_leave():
            if not lesson.skip:
                self._apply(lesson.rates[-1], slot)
            self._store(slot)
        self._stamp = stamp

    @torch.no_grad()
    def pack(self, form: Form, slot: int, stamp: int) -> list[float]:
        """Rank 0 writes the whole model to its actor's outbox. Returns the probe's log-probabilities, if wanted."""
        with self._group.or_leave():
            self._hold(slot, stamp)
            write_whole_model(owner.descriptors[0], self._weights, self._architecture, form, self._group, self._device)
            probe = list(self._context.facts.probe)
            return self._score(batching.probe_example(probe)).tolist() if form.foreign else []

    def _cost(self, examples: list[Example]) -> int:
        if not self._shares_prompts:
            return len(examples) * len(examples[0].tokens)
        return sum(len(each.tokens) for each in examples) - sum(map(batching.in_common, examples, examples[1:]))

    def _share_of(self, batch: list[Example], max_tokens: int) -> list[Part]:
        cut = batching.trees if self._shares_prompts else batching.micro_batches
        shares = cut(batching.with_a_gradient(batch, self._config), self._replica[1], max_tokens)
        own = shares[self._replica[0]]
        if self._config.sharded:
            own += [[FILLER]] * (max(1, *map(len, shares)) - len(own))
        return list(map(Part, own))

    @torch.no_grad()
    def _compare(self, steps: list[list[Part]], slot: int) -> None:
        """Finds the log-probabilities that the loss needs beside the current ones."""
        later, every = [part for parts in steps[1:] for part in parts], [part for parts in steps for part in parts]
        if later and not self._config.use_rollout_logprobs:
            for part, log_probs in zip(later, self._evaluate(later), strict=False):
                part.old = log_probs
        if every and self._config.kl_loss_coef:
            self._wear(self._reference or self._load_reference())
            for part, log_probs in zip(every, self._evaluate(every), strict=False):
                part.reference = log_probs
            self._wear(self._slot(slot)[0])

    def _load_reference(self) -> Tensors:
        """It stays in host memory, and takes the weights' place for its pass."""
        folder = (self._context.reference or self._context.model).folder()
        dtype = torch.float32 if self._device == "cpu" else weights.stored_dtype(folder)
        held = {
            key: torch.empty(tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
            for key, tensor in self._weights.items()
        }
        _fill_from(held, folder)
        self._reference = held
        return held

    def _gradient_of(self, batch: list[Example], parts: list[Part]) -> tuple[dict[str, float], float]:
        """Leaves one step's clipped gradient with the ranks. Returns metrics, and the seconds that it waited."""
        config = self._config
        sums, began = self._accumulate(parts, whole := batching.divisor(batch, config)).cpu(), time.perf_counter()
        norm = self._reduce()
        self._group.add_up(sums)
        if not math.isfinite(norm + sums[0].item()):
            raise FaultError(Fault("numerical", "the loss or the gradient is not finite", advice=_NUMERICAL_ADVICE))
        if 0 < config.clip_grad < norm:
            for gradient in self._gradients():
                gradient.mul_(config.clip_grad / (norm + 1e-6))
        run = batching.divisor(batching.with_a_gradient(batch, config), config)
        return loss.metrics(sums.tolist(), whole, run, config) | {"train/grad_norm": norm}, time.perf_counter() - began

    @torch.no_grad()
    def _apply(self, lr: float, slot: int | None = None) -> None:
        self._update(lr, slot)
        self._count += 1
        self._check_finite()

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
        self._slots = [
            (weights.map_file(model, self._weights), weights.map_file(optimizer, self._moments))
            for model, optimizer in _slot_files()
        ]

    def _hold(self, slot: int, stamp: int) -> None:
        if stamp != self._stamp:
            self._require_model()
            self._loan.take_back()
            with torch.no_grad():
                self._attach(slot)
            self._stamp = stamp

    def _attach(self, slot: int) -> None:
        model, moments = self._slot(slot)
        self._wear(model)
        self._take_values(self._moments, moments)

    def _wear(self, model: Tensors) -> None:
        """From now on, it computes with these weights."""
        self._take_values(self._weights, model)

    def _take_values(self, live: Tensors, held: Tensors) -> None:
        for key, tensor in owner.counting(live.items()):
            tensor.copy_(held[key])

    def _store(self, slot: int) -> None:
        for live, held in zip((self._weights, self._moments), self._slot(slot), strict=True):
            for key, tensor in owner.counting(live.items()):
                if tensor.data_ptr() != held[key].data_ptr():
                    held[key].copy_(tensor)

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


def _slot_files() -> list[tuple[int, int]]:
    """Each slot's model and optimizer. The first descriptor is the outbox."""
    return list(zip(owner.descriptors[1::2], owner.descriptors[2::2], strict=True))


def _fill_from(tensors: Tensors, folder: str) -> None:
    pretrained = weights.tensors_of(weights.pretrained_model(folder, weights.stored_dtype(folder)))
    pieces.fill(tensors, owner.counting(pretrained.items()))
