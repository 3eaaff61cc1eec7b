"""One rank of the Megatron trainer. It holds the part of the state that the distributed optimizer gives it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from health.network import NEVER
from workers.context import Context
from workers.models import weights
from workers.trainers import loss
from workers.trainers.batching import Example
from workers.trainers.config import TrainerConfig
from workers.trainers.log_probs import Padded, pad
from workers.trainers.loss import SUMS, Part
from workers.trainers.megatron import mapping, on_cpu
from workers.trainers.megatron.model import Policy
from workers.trainers.rank import MOMENTS, Rank

Ending = Callable[[Part, Padded, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From a micro-batch's last hidden states to its loss, and to what is to be kept of it."""


class MegatronRank(Rank):
    _wrapped: Any
    _optimizer: Any

    def __init__(self, context: Context, config: TrainerConfig, temperature: float, rank: int) -> None:
        super().__init__(context, config, temperature, rank)
        # Megatron compiles its small functions, for each new shape and in each new process.
        torch.compiler.set_stance("force_eager")
        if self._device == "cpu":
            on_cpu.install()

    def _drop_model(self) -> None:
        parallel_state.destroy_model_parallel()
        for name, value in list(vars(parallel_state).items()):  # 0.16 forgets some, with their threads and sockets.
            if isinstance(value, torch.distributed.ProcessGroup):
                setattr(parallel_state, name, None)
        RotaryEmbedding.forward.cache_clear()  # And that holds one.
        self._model = self._wrapped = self._optimizer = None

    def _build(self) -> None:
        config = self._config
        parallel_state.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=NEVER.days * 24 * 60,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        self._replica = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        self._model = model = Policy(self._architecture, config, self._device)
        model.config.finalize_model_grads_func = finalize_model_grads
        sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._wrapped = DistributedDataParallel(model.config, sharing, model)
        settings = OptimizerConfig(
            lr=config.lr,
            adam_beta1=config.adam_beta1,
            adam_beta2=config.adam_beta2,
            adam_eps=config.adam_eps,
            bf16=config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._optimizer = get_megatron_optimizer(settings, [self._wrapped], use_gloo_process_groups=False)
        for layer in model.decoder.layers:
            layer.register_forward_hook(self._on_progress)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self._on_progress)
        whole = weights.tensors_of(weights.empty_model(self._architecture, "meta"))
        self._weights, self._moments = {}, {}
        for name, parameter in model.named_parameters():
            for part in (part for part in self._parts() if parameter in part.model_param_gbuf_map):
                master = part._get_main_param_and_optimizer_states(parameter)["param"]
                first = part._get_model_param_range_map(parameter)["param"].start
                blocks = mapping.blocks_of(model, name, tuple(parameter.shape))
                self._weights.update(mapping.cut(master.detach(), first, blocks, whole))
                for moment in MOMENTS:
                    part.optimizer.state[master][moment] = flat = torch.zeros_like(master)
                    self._moments.update((f"{moment}.{k}", view) for k, view in mapping.cut(flat, first, blocks, whole))

    def _parts(self) -> list[Any]:
        """One distributed optimizer for the dense parameters, and one for the experts'."""
        return [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]

    def _wear(self, model: weights.Tensors) -> None:
        super()._wear(model)
        for part in self._parts():
            part._copy_main_params_to_model_params()
        self._wrapped.start_param_sync(force_sync=True)

    def _accumulate(self, parts: list[Part], divisor: int) -> torch.Tensor:
        scale = len(parts) * self._replica[1] / divisor  # Megatron averages over micro-batches and over replicas.

        def ending(part: Part, padded: Padded, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            terms = loss.sums(self._model.scores(hidden, padded, self._temperature), part, self._config)
            return terms[0] * scale, terms.detach()

        self._wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()
        kept = self._run(parts, ending)
        counts = kept and parallel_state.get_tensor_model_parallel_rank() == 0
        return torch.stack(kept).sum(dim=0) if counts else torch.zeros(len(SUMS))

    def _evaluate(self, parts: list[Part], temperature: float | None = None) -> list[torch.Tensor]:
        def ending(_: Part, padded: Padded, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return hidden.new_zeros(()), self._model.scores(hidden, padded, temperature or self._temperature)[:, 0]

        return self._run(parts, ending)

    def _score(self, example: Example) -> torch.Tensor:
        kept = self._evaluate([Part([example])], 1.0)
        last = self._group.rank == self._group.size - 1
        self._group.add_up(scores := kept[0].cpu().contiguous() if last else torch.zeros(len(example.log_probs)))
        return scores

    def _run(self, parts: list[Part], ending: Ending) -> list[torch.Tensor]:
        """Through the pipeline. Only its last stage has anything to return."""
        config = self._model.config

        def forward(remaining: Iterator[Part], model: Any) -> tuple[torch.Tensor, Any]:
            multiple = config.tensor_model_parallel_size if config.sequence_parallel else 1
            padded = pad((part := next(remaining)).examples, self._device, multiple)
            return model(padded.inputs, None, None), functools.partial(ending, part, padded)

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(parts),
            model=[self._wrapped],
            num_microbatches=len(parts),
            seq_length=1,  # The stages tell one another each micro-batch's shape.
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )

    def _reduce(self) -> float:
        self._optimizer.prepare_grads()
        return float(self._optimizer.get_grad_norm())

    def _gradients(self) -> list[torch.Tensor]:
        return [master.grad for part in self._parts() for master in part.get_parameters()]

    def _update(self, lr: float, slot: int | None) -> None:
        """Each parameter is given the step count anew. After Megatron's own load they share one, and all raise it."""
        count = int(self._count.item())
        for part in self._parts():
            for group in part.optimizer.param_groups:
                decay = self._config.weight_decay * (1 if self._config.weight_decay_vectors else group["wd_mult"])
                group.update(lr=lr, weight_decay=decay, step=count)  # Transformer Engine's Adam counts in the group.
                for master in group["params"]:
                    part.optimizer.state[master]["step"] = torch.tensor(float(count))
        self._optimizer.step_with_ready_grads()

    def _working_copies(self) -> Iterable[torch.Tensor]:
        return [tensor for parameter in self._model.parameters() for tensor in (parameter, parameter.main_grad)]
