"""One rank of the torch trainer, with the whole of any transformers causal model."""

import copy
import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.adamw import adamw
from torch.utils.checkpoint import checkpoint

from workers.context import Context
from workers.forking.inside import owner
from workers.models import attention, linear, weights
from workers.trainers import loss, sharing
from workers.trainers.batching import Example
from workers.trainers.config import TrainerConfig
from workers.trainers.log_probs import cooled, in_chunks, pad, scores_of
from workers.trainers.loss import SUMS, Part
from workers.trainers.messages import Lesson
from workers.trainers.rank import MOMENTS, Rank


class TorchRank(Rank):
    def __init__(self, context: Context, config: TrainerConfig, temperature: float, rank: int) -> None:
        super().__init__(context, config, temperature, rank)
        self._replica = rank, config.world_size
        self._in_slots = self._device == "cpu" and config.steps_in_place
        self._shares_prompts = attention.is_plain(self._architecture)
        self._head_is_last: bool | None = None

    @torch.no_grad()
    def step(self, lesson: Lesson, slot: int, stamp: int) -> None:
        """On a CPU, the new state is computed where it is to lie."""
        super().step(lesson, slot, stamp)
        if self._in_slots:
            self._attach(slot)

    def _build(self) -> None:
        self._model = self._new_model(self._device)
        self._take(weights.tensors_of(self._model))
        if self._device == "cpu" and not self._config.bf16:
            linear.speed_up(self._model)
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._gradient = torch.empty(sum(sizes), device=self._device)
        for parameter, part in zip(self._parameters.values(), self._gradient.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
            parameter.register_post_accumulate_grad_hook(self._on_progress)

    def _new_model(self, device: str) -> Any:
        options = {"attn_implementation": sharing.ATTENTION} if self._shares_prompts else {}
        model = weights.empty_model(copy.deepcopy(self._architecture), device, **options)
        for layer in weights.layers_of(model):
            layer.register_forward_hook(self._on_progress)
            if self._config.recompute:  # transformers' own switch works only with dropout on.
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        return model

    def _take(self, tensors: weights.Tensors) -> None:
        self._weights = tensors
        self._parameters = {key: tensor for key, tensor in tensors.items() if tensor.requires_grad}
        self._moments = {
            f"{moment}.{key}": torch.empty_like(parameter, requires_grad=False)
            for moment in MOMENTS
            for key, parameter in self._parameters.items()
        }

    def _accumulate(self, parts: list[Part], divisor: int) -> torch.Tensor:
        sums = torch.zeros(len(SUMS), device=self._device)
        self._clear_gradient()
        for part in parts:
            terms = loss.sums(self._scores(part.examples, self._temperature), part, self._config)
            (terms[0] / divisor).backward()
            sums += terms.detach()
        return sums

    def _evaluate(self, parts: list[Part]) -> list[torch.Tensor]:
        return [self._scores(part.examples, self._temperature)[:, 0] for part in parts]

    def _clear_gradient(self) -> None:
        self._gradient.zero_()

    def _scores(self, batch: list[Example], temperature: float) -> torch.Tensor:
        """The output layer is made to score the responses alone, inside the model's own forward pass."""
        tree = sharing.Tree(batch, self._device) if self._shares_prompts else None
        padded = tree.flat if tree else pad(batch, self._device)
        head, fused = self._model.get_output_embeddings(), self._ends_with_its_head()

        def of_logits(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            with torch.autocast(self._device, enabled=False):
                return scores_of(cooled(logits, temperature), targets, entropy_grad=self._config.entropy_coef != 0)

        def score(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return of_logits(type(head).forward(head, hidden), targets)

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            rows = padded.predicting(hidden)
            return in_chunks(score, rows, padded.targets, len(head.weight)) if fused else type(head).forward(head, rows)

        output = self._forward(padded.inputs, forward, **(tree.arguments if tree else {}))
        return output if fused else of_logits(output, padded.targets)

    def _ends_with_its_head(self) -> bool:
        """Some models cap or scale what their output layer gives. For those, a micro-batch's logits are held whole."""
        if self._head_is_last is None:
            mark = torch.full((1, 1, 1), 1000.0001, device=self._device)
            with torch.no_grad():
                self._head_is_last = torch.equal(self._forward(mark.long()[0] * 0, lambda _: mark.clone()), mark)
        return self._head_is_last

    def _forward(self, inputs: torch.Tensor, head: Any, **more: Any) -> torch.Tensor:
        self._model.get_output_embeddings().forward = head
        with torch.autocast(self._device, torch.bfloat16, enabled=self._config.bf16 and not self._config.sharded):
            return self._model(input_ids=inputs, use_cache=False, **more).logits

    def _score(self, example: Example) -> torch.Tensor:
        return self._scores([example], 1.0)[:, 0]

    def _reduce(self) -> float:
        self._group.add_up(self._gradient)
        return self._own_norm()

    def _own_norm(self) -> float:
        return math.hypot(*torch.stack([torch.linalg.vector_norm(g) for g in self._gradients()]).tolist())

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]

    def _working_copies(self) -> Iterable[torch.Tensor]:
        return [self._gradient]

    def _update(self, lr: float, slot: int | None) -> None:
        config, places = self._config, self._slot(slot) if self._in_slots and slot is not None else ()

        def moved(key: str, tensor: torch.Tensor) -> torch.Tensor:
            """Just before its update, which then finds it in the processor's cache."""
            for place in places:
                if key in place:
                    tensor.data = place[key].copy_(tensor)
            return tensor

        moved("step", self._count)
        for (key, parameter), gradient in owner.counting(zip(self._parameters.items(), self._gradients(), strict=True)):
            first, second = (moved(name := f"{moment}.{key}", self._moments[name]) for moment in MOMENTS)
            adamw(
                [moved(key, parameter)],
                [gradient],
                [first],
                [second],
                [],
                [self._count.clone()],
                fused=True,
                amsgrad=False,
                beta1=config.adam_beta1,
                beta2=config.adam_beta2,
                lr=lr,
                weight_decay=config.weight_decay if parameter.ndim > 1 or config.weight_decay_vectors else 0.0,
                eps=config.adam_eps,
                maximize=False,
            )

    def _take_values(self, live: weights.Tensors, held: weights.Tensors) -> None:
        if not self._in_slots:
            return super()._take_values(live, held)
        for key, tensor in live.items():
            tensor.data = held[key]
