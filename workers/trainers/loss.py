"""The GRPO loss."""

from typing import Any

import torch

from workers.trainers.batching import Example
from workers.trainers.config import TrainerConfig

SUMS = ("train/loss", "train/pg_clipfrac", "train/train_rollout_logprob_abs_diff")


def response_log_probs(model: Any, batch: list[Example], temperature: float) -> torch.Tensor:
    """Of all the responses' tokens, end to end. Padding is on the right, where a causal model needs no mask."""
    width = max(len(example.tokens) for example in batch) - 1
    inputs = [example.tokens[:-1] + [0] * (width + 1 - len(example.tokens)) for example in batch]
    places, targets = list[int](), list[int]()
    for row, example in enumerate(batch):
        end, length = row * width + len(example.tokens) - 1, len(example.log_probs)
        places += range(end - length, end)
        targets += example.tokens[-length:]
    chosen = torch.tensor(places, device=model.device)

    def only_responses(_: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        return args[0].flatten(0, 1).index_select(0, chosen).unsqueeze(0)

    with model.get_output_embeddings().register_forward_pre_hook(only_responses):
        logits = model(input_ids=torch.tensor(inputs, device=model.device), use_cache=False).logits[0]
    if temperature != 1:
        logits = logits / temperature
    return logits.log_softmax(dim=1).gather(1, torch.tensor(targets, device=model.device).unsqueeze(1)).squeeze(1)


def grpo_sums(log_probs: torch.Tensor, batch: list[Example], config: TrainerConfig) -> torch.Tensor:
    """`SUMS`: each is averaged over an example's tokens, and added up over the examples."""
    sampled = log_probs.new_tensor([value for example in batch for value in example.log_probs])
    advantage = log_probs.new_tensor([example.advantage for example in batch for _ in example.log_probs])
    weight = log_probs.new_tensor([1 / len(example.log_probs) for example in batch for _ in example.log_probs])
    ratio = (log_probs - (sampled if config.use_rollout_logprobs else log_probs.detach())).exp()
    plain = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - config.eps_clip, 1 + (config.eps_clip_high or config.eps_clip))
    drift = (log_probs.detach() - sampled).abs()
    return (torch.stack([torch.maximum(plain, clipped), (clipped > plain).float(), drift]) * weight).sum(dim=1)
