"""A Megatron rank that can also be asked for its logits."""

import torch
from megatron.core import tensor_parallel

from workers.trainers.batching import probe_example
from workers.trainers.loss import Part
from workers.trainers.megatron.rank import MegatronRank


class LogitsRank(MegatronRank):
    @torch.no_grad()
    def logits(self, tokens):
        def ending(_, __, hidden):
            own = self._model.logits(hidden[:, 0])
            return hidden.new_zeros(()), tensor_parallel.gather_from_tensor_model_parallel_region(own)

        return [each.numpy() for each in self._run([Part([probe_example([*tokens, 0])])], ending)]
