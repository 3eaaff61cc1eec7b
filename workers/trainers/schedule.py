"""The learning rate of each optimizer step."""

import math

from workers.trainers.config import TrainerConfig


def learning_rates(config: TrainerConfig, rollout_id: int, num_rollout: int) -> tuple[float, ...]:
    count = config.num_steps_per_rollout
    return tuple(_rate(config, rollout_id * count + step, num_rollout * count) for step in range(count))


def _rate(config: TrainerConfig, step: int, steps: int) -> float:
    end, fraction, first = config.lr_decay_iters or steps, config.lr_warmup_fraction, config.lr_warmup_init
    warmup = config.lr_warmup_iters if fraction is None else fraction * end
    if step < warmup:
        if first is None:
            return config.lr * min(step + 1, warmup) / warmup
        return first + (config.lr - first) * step / warmup
    style: str = config.lr_decay_style
    if style == "constant":
        return config.lr
    if style == "inverse-square-root":
        return config.min_lr if step > end else max(config.min_lr, config.lr * math.sqrt(max(warmup, 1) / max(step, 1)))
    begin = warmup
    if style == "WSD":
        begin, style = end - (config.lr_wsd_decay_iters or 0), config.lr_wsd_decay_style
    done, drop = min(1.0, max(0.0, (step - begin) / max(1, end - begin))), config.lr - config.min_lr
    match style:
        case "linear":
            return config.lr - drop * done
        case "cosine":
            return config.lr - drop * (1 - math.cos(math.pi * done)) / 2
        case "exponential":
            return config.lr - drop * (2 - 2 * 0.5**done)
    return config.lr - drop * math.sqrt(done)
