"""The GRPO loss, for every trainer."""

import torch

from workers.trainers.batching import Example
from workers.trainers.config import TrainerConfig

SUMS = ("train/loss", "train/pg_clipfrac", "train/train_rollout_logprob_abs_diff")


def grpo_sums(log_probs: torch.Tensor, batch: list[Example], config: TrainerConfig) -> torch.Tensor:
    """`SUMS`: each is averaged over an example's tokens, and added up over the examples."""
    sampled = log_probs.new_tensor([value for example in batch for value in example.log_probs])
    advantage = log_probs.new_tensor([example.advantage for example in batch for _ in example.log_probs])
    weight = log_probs.new_tensor([1 / len(example.log_probs) for example in batch for _ in example.log_probs])
    ratio = (log_probs - (sampled if config.use_rollout_logprobs else log_probs.detach())).exp()
    plain = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - config.eps_clip, 1 + (config.eps_clip_high or config.eps_clip))
    drift = (log_probs.detach() - sampled).abs() * (advantage != 0)
    return (torch.stack([torch.maximum(plain, clipped), (clipped > plain).float(), drift]) * weight).sum(dim=1)
