"""Each loss against its paper's formula, written out plainly in float64, through the real trainer."""

import copy
import itertools
import math
import random

import pytest
import torch
import transformers
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from msgspec import structs
from safetensors.torch import load_file

from tests.support import tiny
from tests.unit.test_trainer import TEMPERATURE, make_groups, new_rank
from workers.models.source import find_model
from workers.store import write_shard
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Lesson
from workers.trainers.schedule import learning_rates

LR = 3e-3


def masked_groups(model, seed=0):
    """With tool tokens, a prompt of a plug-in's own, and a sample that is removed."""
    dice, groups = random.Random(seed), make_groups(model, seed)
    for group in groups:
        for place, each in enumerate(group.completions):
            mask = [int(dice.random() < 0.7) for _ in each.tokens[1:]]
            mask.insert(dice.randrange(len(each.tokens)), 1)
            group.completions[place] = structs.replace(each, loss_mask=mask if place else None)
    groups[1].completions[1] = structs.replace(groups[1].completions[1], prompt_tokens=[5, 6, 7])
    groups[3].completions[2] = structs.replace(groups[3].completions[2], attributes={"remove_sample": True})
    return groups


class Response:
    def __init__(self, group, completion, rewards):
        self.prompt, self.tokens = completion.prompt_tokens or group.prompt_tokens, completion.tokens
        mask = torch.tensor(completion.loss_mask or [1] * len(self.tokens)).bool()
        self.mask = mask & ("remove_sample" not in completion.attributes)
        self.engine = torch.tensor(completion.log_probs, dtype=torch.float64)[self.mask]
        self.reward, self.centred, self.spread = completion.reward, completion.reward - rewards.mean(), rewards.std()
        self.advantage = self.centred / (self.spread + 1e-6)

    def distributions(self, model):
        logits = model(torch.tensor([self.prompt + self.tokens])).logits[0, len(self.prompt) - 1 : -1]
        return (logits / TEMPERATURE).softmax(1)[self.mask]

    def probabilities(self, model):
        return self.distributions(model).gather(1, torch.tensor(self.tokens)[self.mask, None])[:, 0]


def clipped(ratio, advantage, low=0.2, high=0.2):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def by_sample(terms):
    return -sum(term.mean() for term in terms if len(term)) / len(terms)


def by_token(terms):
    return -torch.cat(terms).mean()


def grpo(batch):
    """Shao et al., 2024, equations 3 and 4."""
    return by_sample(
        [clipped(o.new / o.old, o.advantage) - 0.3 * (o.ref / o.new - (o.ref / o.new).log() - 1) for o in batch]
    )


def dapo(batch):
    """Yu et al., 2025, equation 8: clip-higher, and a mean over tokens."""
    return by_token([clipped(o.new / o.old, o.advantage, 0.1, 0.28) for o in batch])


def without_std(batch):
    """Liu et al., 2025 (Dr. GRPO): the advantage is not divided by the group's deviation."""
    return by_sample([clipped(o.new / o.old, o.centred) for o in batch])


def gspo(batch):
    """Zheng et al., 2025, equations 5 to 7."""
    ratios = [((o.new.prod() / o.old.prod()) ** (1 / len(o.new)), o) for o in batch if len(o.new)]
    return -sum(clipped(ratio, o.advantage, 0.02, 0.03) for ratio, o in ratios) / len(batch)


def reinforce_plus_plus_baseline(batch):
    """Hu et al., 2025: the group's mean is the baseline, the batch's tokens normalise, and k2 is a loss of its own."""
    tokens = torch.cat([o.centred.expand(len(o.engine)) for o in batch[0].everyone])
    terms = [clipped(o.new / o.old, (o.centred - tokens.mean()) / tokens.std()) for o in batch]
    return by_sample([term - 0.3 * (o.new / o.ref).log() ** 2 / 2 for term, o in zip(terms, batch, strict=True)])


def cispo(batch):
    """MiniMax, 2025, equations 4 and 5."""
    return by_token([(o.new / o.old).clamp(0, 1.1).detach() * o.advantage * o.new.log() for o in batch])


def dual_clip(batch):
    """Ye et al., 2020, equation 5, against the engine's probabilities."""
    terms = [clipped(o.new / o.engine.exp(), o.advantage) for o in batch]
    return by_sample(
        [t.clamp(min=1.3 * o.advantage) if o.advantage < 0 else t for t, o in zip(terms, batch, strict=True)]
    )


def truncated_importance_sampling(batch):
    """Yao et al., 2025."""
    return by_sample([(o.old / o.engine.exp()).clamp(0.8, 1.2) * clipped(o.new / o.old, o.advantage) for o in batch])


def entropy_bonus(batch):
    """Schulman et al., 2017, equation 9."""
    return by_sample([clipped(o.new / o.old, o.advantage) - 0.2 * (o.every * o.every.log()).sum(1) for o in batch])


def unbiased_kl(batch):
    """DeepSeek-AI, 2025 (V3.2), equation 7."""
    kls = [o.new / o.old * (o.ref / o.new - (o.ref / o.new).log() - 1) for o in batch]
    return by_sample([clipped(o.new / o.old, o.advantage) - 0.3 * kl for o, kl in zip(batch, kls, strict=True)])


def plain_rewards_and_k1(batch):
    return by_sample([clipped(o.new / o.old, o.reward, 0.02, 0.02) - 0.3 * (o.new / o.ref).log() for o in batch])


KL = {"kl_loss_coef": 0.3}
CASES = {
    grpo: KL,
    dapo: {"eps_clip": 0.1, "eps_clip_high": 0.28, "calculate_per_token_loss": True},
    without_std: {"grpo_std_normalization": False, "weight_decay_vectors": False},
    gspo: {"advantage_estimator": "gspo", "eps_clip": 0.02, "eps_clip_high": 0.03},
    reinforce_plus_plus_baseline: KL | {"advantage_estimator": "reinforce_plus_plus_baseline", "kl_loss_type": "k2"},
    cispo: {"advantage_estimator": "cispo", "eps_clip": 1.0, "eps_clip_high": 0.1, "calculate_per_token_loss": True},
    dual_clip: {"eps_clip_c": 1.3, "use_rollout_logprobs": True},
    truncated_importance_sampling: {"use_tis": True, "tis_clip": 1.2, "tis_clip_low": 0.8},
    entropy_bonus: {"entropy_coef": 0.2},
    unbiased_kl: KL | {"kl_loss_type": "k3", "use_unbiased_kl": True},
    plain_rewards_and_k1: KL | {"rewards_normalization": False, "kl_loss_type": "k1", "eps_clip": 0.02},
}


@pytest.fixture(scope="module")
def other_model(made_once):
    return made_once("other-model", lambda folder: tiny.make_model(folder, seed=1))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("formula", CASES, ids=lambda formula: formula.__name__)
def test_a_loss_matches_its_paper(assets, other_model, tmp_path, monkeypatch, formula, steps):
    options = {"num_steps_per_rollout": steps, "clip_grad": 0, "adam_eps": 1e-3, "weight_decay": 0.5}
    config = TrainerConfig(**options | CASES[formula])
    rank, slots, layout = new_rank(tmp_path, assets / "model", config, 2, monkeypatch)
    rank._context = structs.replace(rank._context, reference=find_model(str(other_model)))
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        for folder in (assets / "model", other_model)
    )
    groups, old, rates = masked_groups(model), copy.deepcopy(model), tuple(LR * (1 + n) for n in range(steps))
    rewards = [torch.tensor(group.rewards, dtype=torch.float64) for group in groups]
    everyone = [Response(g, each, r) for g, r in zip(groups, rewards, strict=True) for each in g.completions]
    decays = [
        {"params": [p], "weight_decay": 0.5 * (p.ndim > 1 or formula is not without_std)} for p in model.parameters()
    ]
    optimizer, losses = torch.optim.AdamW(decays, eps=1e-3), []
    for step, rate in enumerate(rates):
        batch = everyone[step * 12 // steps : (step + 1) * 12 // steps]
        for o in batch:
            o.new, o.every, o.everyone = o.probabilities(model), o.distributions(model), everyone
            o.old, o.ref = o.probabilities(old).detach(), o.probabilities(reference).detach()
        optimizer.zero_grad()
        losses.append(formula(batch))
        losses[-1].backward()
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()

    before, lesson = slots[0].model.checksum(), Lesson((write_shard(layout, "", groups),), rates, 30, skip=False)
    metrics, _, _ = rank.backward(lesson, 0, stamp=0)
    assert metrics["train/loss"] == pytest.approx(sum(losses).item() / steps, abs=2e-5)
    assert (metrics["train/pg_clipfrac"] > 0) == (steps > 1 or formula is dual_clip)
    for name, parameter in model.named_parameters():
        assert parameter.grad.any()
        torch.testing.assert_close(rank._parameters[name].grad, parameter.grad.float(), atol=1e-5, rtol=2e-3)
    rank.step(lesson, 1, stamp=1)
    assert slots[0].model.checksum() == before
    trained = {name: parameter.detach().float() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(load_file(slots[1].model.path), trained, atol=2e-5, rtol=0)
    assert load_file(slots[1].optimizer.path)["step"] == steps


def test_a_token_that_the_policy_has_all_but_ruled_out_gives_a_finite_gradient():
    from workers.trainers import loss
    from workers.trainers.batching import Example

    scores = torch.tensor([[-200.0, 1.0]], requires_grad=True)
    part = loss.Part([Example([1, 2], [1], [math.nan], 1.0)], reference=torch.tensor([-0.1]))
    (sums := loss.sums(scores, part, TrainerConfig(**KL)))[0].backward()
    assert sums.isfinite().all() and scores.grad.isfinite().all()


@pytest.mark.parametrize(
    ("style", "tail", "warmup"),
    [
        *itertools.product(["constant", "linear", "cosine", "inverse-square-root"], ["linear"], [0, 3, 0.25]),
        *itertools.product(["WSD"], ["exponential", "linear", "cosine", "minus_sqrt"], [3]),
    ],
)
def test_schedules_match_megatrons(style, tail, warmup):
    config = TrainerConfig(
        **{"lr_warmup_iters" if isinstance(warmup, int) else "lr_warmup_fraction": warmup},
        lr=4,
        min_lr=1,
        lr_warmup_init=0.5,
        lr_decay_style=style,
        lr_decay_iters=18,
        lr_wsd_decay_iters=6,
        lr_wsd_decay_style=tail,
        num_steps_per_rollout=2,
    )
    optimizer, steps = torch.optim.SGD([torch.zeros(1)]), warmup if isinstance(warmup, int) else warmup * 18
    theirs = OptimizerParamScheduler(
        optimizer, 0.5, 4, 1, steps, 18, style, 0, 0, 1, "constant", wsd_decay_steps=6, lr_wsd_decay_style=tail
    )
    for rate in (rate for rollout_id in range(11) for rate in learning_rates(config, rollout_id, 11)):
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])
        theirs.step(1)
