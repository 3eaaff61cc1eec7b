"""One rank of the torch trainer. Its state lies in its actor's memory, so this process can die and lose nothing."""

import math
import time
from collections.abc import Iterator

import torch
from torch.optim.adamw import adamw

from health.faults import Fault, FaultError
from workers.context import Context
from workers.forking.inside import owner
from workers.models import weights
from workers.store import read_groups
from workers.trainers.batching import examples, micro_batches
from workers.trainers.config import TrainerConfig
from workers.trainers.group import ProcessGroup
from workers.trainers.loss import SUMS, grpo_sums, response_log_probs
from workers.trainers.messages import Lesson

_NUMERICAL_ADVICE = "Look at the rewards of the stored batch, or lower trainer.lr and go back with `resume --from`."


class TorchRank:
    """A slot is a snapshot, given by its number. Its stamp changes whenever its content does."""

    def __init__(self, context: Context, config: TrainerConfig, temperature: float, rank: int) -> None:
        weights.prepare_torch(context.device, config.threads or 1, deterministic=context.deterministic)
        self._context, self._config, self._temperature = context, config, temperature
        self._group = ProcessGroup(rank, config.world_size)
        self._model = weights.empty_model(weights.read_config(context.model.folder()), context.device)
        self._tensors = weights.tensors_of(self._model)
        self._parameters = {name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad}
        self._moments = {
            f"{moment}.{name}": torch.empty_like(parameter, requires_grad=False)
            for moment in ("exp_avg", "exp_avg_sq")
            for name, parameter in self._parameters.items()
        }
        self._moments["step"] = torch.empty((), device=context.device)  # Last, so that it leaves the others aligned.
        descriptors = iter(owner.descriptors)
        self._slots = [
            (weights.map_file(model, self._tensors), weights.map_file(optimizer, self._moments))
            for model, optimizer in zip(descriptors, descriptors, strict=True)
        ]
        self._stamp: int | None = None
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._gradient = torch.empty(sum(sizes), device=context.device)
        for parameter, part in zip(self._parameters.values(), self._gradient.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
            parameter.register_post_accumulate_grad_hook(self._on_progress)
        for module in self._model.modules():
            if isinstance(module, torch.nn.ModuleList):
                for layer in module:
                    layer.register_forward_hook(self._on_progress)

    def join(self, meeting_place: str, address: str) -> None:
        self._group.join(meeting_place, address, self._context.device)

    def leave(self) -> None:
        self._group.leave()

    def load_pretrained(self, slot: int) -> None:
        model, moments = self._slots[slot]
        weights.copy_tensors(model, weights.tensors_of(weights.pretrained_model(self._context.model.folder())))
        for moment in moments.values():
            moment.zero_()
            owner.advance()

    def broadcast(self, slot: int, root: int) -> None:
        for part in self._slots[slot]:
            for tensor in part.values():
                self._group.broadcast(tensor, root)

    def backward(self, lesson: Lesson, slot: int, stamp: int) -> tuple[dict[str, float], int, float]:
        """Leaves the whole batch's clipped gradient in every rank. Returns metrics, and its own tokens and seconds."""
        began = time.perf_counter()
        if stamp != self._stamp:
            self._attach(slot)
            self._stamp = stamp
        if lesson.skip:
            return dict.fromkeys((*SUMS, "train/grad_norm"), 0.0), 0, 0.0
        try:
            batch = examples(read_groups(self._context.layout, lesson.shards))
            sums, tokens = torch.zeros(len(SUMS), device=self._context.device), 0
            self._gradient.zero_()
            for part in micro_batches(batch, self._group.rank, self._group.size, lesson.max_tokens):
                terms = grpo_sums(response_log_probs(self._model, part, self._temperature), part, self._config)
                (terms[0] / len(batch)).backward()
                sums += terms.detach()
                tokens += len(part) * len(part[0].tokens)
            sums, seconds = sums.cpu(), time.perf_counter() - began
        except BaseException:
            self._group.leave()  # The others are not left waiting.
            raise
        self._group.add_up(self._gradient)
        self._group.add_up(sums)
        norm = math.hypot(*torch.stack([torch.linalg.vector_norm(g) for g in self._gradients()]).tolist())
        if not math.isfinite(norm + sums[0].item()):
            self._stamp = None
            raise FaultError(Fault("numerical", "the loss or the gradient is not finite", advice=_NUMERICAL_ADVICE))
        if 0 < self._config.clip_grad < norm:
            self._gradient.mul_(self._config.clip_grad / (norm + 1e-6))
        counts = [len(batch), len(batch), sum(example.advantage != 0 for example in batch)]
        metrics = {name: total / max(1, n) for name, total, n in zip(SUMS, sums.tolist(), counts, strict=True)}
        return metrics | {"train/grad_norm": norm}, tokens, seconds

    @torch.no_grad()
    def step(self, lesson: Lesson, slot: int, stamp: int) -> None:
        """Applies the gradient, and leaves the new state in `slot`. On a CPU it is computed there."""
        on_cpu, self._stamp = self._context.device == "cpu", None
        if on_cpu:
            self._store(slot)
            self._attach(slot)
        if not lesson.skip:
            self._update(lesson.lr)
        if not on_cpu:
            self._store(slot)
        self._stamp = stamp

    def _update(self, lr: float) -> None:
        config, count = self._config, self._moments["step"]
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            squares = self._moments[f"exp_avg_sq.{name}"]
            adamw(
                [parameter],
                [parameter.grad],
                [self._moments[f"exp_avg.{name}"]],
                [squares],
                [],
                [count.clone()],
                fused=True,
                amsgrad=False,
                beta1=config.adam_beta1,
                beta2=config.adam_beta2,
                lr=lr,
                weight_decay=config.weight_decay,
                eps=config.adam_eps,
                maximize=False,
            )
            if not (parameter.sum() + squares.sum()).isfinite():
                cause = f"the step made {name} or its moments non-finite"
                raise FaultError(Fault("numerical", cause, advice=_NUMERICAL_ADVICE))
            owner.advance()
        count += 1

    def _pairs(self, slot: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor of the state, with its place in the slot."""
        for live, held in zip((self._tensors, self._moments), self._slots[slot], strict=True):
            for name, tensor in live.items():
                yield tensor, held[name]
                owner.advance()

    def _store(self, slot: int) -> None:
        for live, held in self._pairs(slot):
            if live.data_ptr() != held.data_ptr():
                held.copy_(live)

    @torch.no_grad()
    def _attach(self, slot: int) -> None:
        for live, held in self._pairs(slot):
            if live.is_cuda:
                live.copy_(held)
            else:
                live.data = held

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]

    def _on_progress(self, *_: object) -> None:
        owner.advance()
        if owner.has_called():
            raise FaultError(Fault("connection", "the step was called off"))
