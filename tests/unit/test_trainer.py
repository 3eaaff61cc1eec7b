"""The trainer, against a plain computation that shares no code with it."""

import itertools
import random
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from health.config import HealthConfig
from orchestrator.preflight import scratch_layout
from tests.support.families import tiny_config
from workers.context import Context
from workers.forking.inside import owner
from workers.models import attention, weights
from workers.models.exporter import Exporter
from workers.models.source import ModelFacts, find_model
from workers.samples import Completion, Group, Status, WeightVersion
from workers.store import write_shard
from workers.trainers.advantages import within_group
from workers.trainers.batching import Example, micro_batches, trees, with_a_gradient
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Lesson
from workers.trainers.schedule import learning_rates
from workers.trainers.sharing import Tree
from workers.trainers.snapshot import Slot
from workers.trainers.torch_rank import TorchRank

TEMPERATURE = 0.8


def log_probs(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0] / TEMPERATURE
    return torch.stack([logits[len(prompt) + n - 1].log_softmax(0)[token] for n, token in enumerate(response)])


def make_groups(model, seed):
    dice, groups = random.Random(seed), []
    for index in range(4):
        prompt, completions = dice.choices(range(26), k=dice.randint(1, 9)), []
        for _ in range(3):
            response = dice.choices(range(26), k=dice.randint(1, 9))
            sampled = [value + dice.gauss(0, 0.3) for value in log_probs(model, prompt, response).tolist()]
            reward = 0.1 if index == 2 else dice.random()
            completions.append(Completion(0, WeightVersion(0, ""), response, sampled, Status.COMPLETED, "", reward))
        groups.append(Group(index, index, "", prompt, completions))
    return groups


def plain_loss(model, groups, off_policy):
    losses = []
    for group in groups:
        rewards = torch.tensor([completion.reward for completion in group.completions], dtype=torch.float64)
        for completion, advantage in zip(
            group.completions, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True
        ):
            new = log_probs(model, group.prompt_tokens, completion.tokens)
            ratio = (new - (torch.tensor(completion.log_probs) if off_policy else new.detach())).exp()
            losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage).mean())
    return sum(losses) / len(losses)


def new_rank(home, model, config, slot_count, monkeypatch):
    context = Context(
        str(home), "", "", find_model(str(model)), ModelFacts(512, (), 0), 0, True, "cpu", HealthConfig(), {}
    )
    slots = [Slot(number, lambda: None) for number in range(slot_count)]
    monkeypatch.setattr(owner, "descriptors", [-1, *(fd for slot in slots for fd in slot.descriptors)])
    (rank := TorchRank(context, config, TEMPERATURE, 0)).join("", "127.0.0.1")
    rank.load_pretrained(0)
    return rank, slots, scratch_layout(home)


@pytest.mark.parametrize("family", [*sorted(attention.PLAIN_FAMILIES), "gemma2", "qwen3_moe", "opt", "bloom", "mamba"])
def test_other_architectures_train_and_export(assets, tmp_path, monkeypatch, family):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config(family)).bfloat16().save_pretrained(
        home := tmp_path / "model"
    )
    shutil.copy(assets / "model" / "tokenizer.json", home)
    monkeypatch.setattr("workers.trainers.log_probs.LOGITS_AT_ONCE", 200)
    config = TrainerConfig(eps_clip_high=0.28, clip_grad=0, recompute=True)
    rank, slots, layout = new_rank(tmp_path, home, config, 2, monkeypatch)
    model = transformers.AutoModelForCausalLM.from_pretrained(home, dtype=torch.float32)
    plain_loss(model, groups := make_groups(model, 0), off_policy=False).backward()
    rank.backward(lesson := Lesson((write_shard(layout, "", groups),), 1e-3, 40, skip=False), 0, stamp=0)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(rank._parameters[name].grad, parameter.grad, atol=1e-4, rtol=1e-3)

    rank.step(lesson, 1, stamp=1)
    Exporter(find_model(str(home))).write([slots[1].model.path], str(tmp_path / "out"))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert weights.digest(weights.tensors_of(exported)) == slots[1].model.checksum() != slots[0].model.checksum()


@pytest.mark.parametrize(("off_policy", "max_tokens", "slot_count"), [(True, 1, 2), (True, 40, 1), (False, 999, 2)])
def test_loss_gradient_and_steps_match_a_plain_computation(
    assets, tmp_path, monkeypatch, off_policy, max_tokens, slot_count
):
    config = TrainerConfig(
        eps_clip_high=0.28, use_rollout_logprobs=off_policy, weight_decay=0.1, clip_grad=0.5, adam_beta2=0.9
    )
    rank, slots, layout = new_rank(tmp_path, assets / "model", config, slot_count, monkeypatch)

    model = transformers.AutoModelForCausalLM.from_pretrained(assets / "model", dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.9), weight_decay=0.1)
    for step in range(3):
        groups = make_groups(model, step)
        optimizer.zero_grad()
        (loss := plain_loss(model, groups, off_policy)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5

        lesson = Lesson((write_shard(layout, "", groups),), 1e-3, max_tokens, skip=False)
        metrics, _, _ = rank.backward(lesson, step % slot_count, stamp=step)
        assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert (metrics["train/pg_clipfrac"] > 0) == off_policy
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(rank._parameters[name].grad, parameter.grad.float(), atol=2e-6, rtol=1e-3)

        before = slots[step % slot_count].model.checksum()
        optimizer.step()
        rank.step(lesson, (target := slots[(step + 1) % slot_count]).number, stamp=step + 1)
        assert (slots[step % slot_count].model.checksum() == before) == (slot_count == 2)
        held, moments = (
            load_file(target.model.path),
            load_file(target.optimizer.path),
        )
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(held[name], parameter.detach().float(), atol=2e-5, rtol=0)
            torch.testing.assert_close(
                moments[f"exp_avg.{name}"], optimizer.state[parameter]["exp_avg"].float(), atol=1e-6, rtol=1e-3
            )


@given(st.lists(st.tuples(st.integers(2, 40), st.sampled_from([0.0, 1.0]))), st.integers(1, 4), st.integers(1, 100))
def test_each_example_that_counts_goes_to_one_rank_within_the_budget(shapes, ranks, budget):
    batch = [Example([number] * length, [1], [0.0], advantage) for number, (length, advantage) in enumerate(shapes)]
    parts = [part for share in micro_batches(with_a_gradient(batch, TrainerConfig()), ranks, budget) for part in share]
    assert sorted(itertools.chain(*parts)) == sorted(example for example in batch if example.advantage)
    assert all(len(part) == 1 or len(part) * max(len(e.tokens) for e in part) <= budget for part in parts)


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12)), st.integers(1, 4), st.integers(1, 40))
def test_a_tree_runs_each_beginning_once_and_gives_every_example_back(texts, ranks, budget):
    batch = [Example(tokens, range(1, len(tokens)), [], 1.0) for tokens in texts]
    parts = [part for share in trees(batch, ranks, budget) for part in share]
    assert [example.tokens for example in itertools.chain(*parts)] == sorted(texts)
    for part in parts:
        tree = Tree(part, "cpu")
        (run,) = tree.flat.inputs
        assert len(run) == len({tuple(e.tokens[:n]) for e in part for n in range(1, len(e.tokens))})
        assert len(part) == 1 or len(run) <= budget
        assert all(
            run[row].tolist()[: len(e.tokens) - 1] == e.tokens[:-1] for e, row in zip(part, tree.rows, strict=True)
        )
        assert tree.rows.flatten()[tree.homes].tolist() == list(range(len(run)))


def test_equal_rewards_have_no_advantage_at_all():
    assert within_group([0.1] * 3, TrainerConfig()) == [0.0] * 3
    assert within_group([5.0], TrainerConfig()) == [0.0]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("constant", [2, 4, 4, 4, 4, 4, 4]),
        ("linear", [2, 4, 4, 3.5, 3, 2.5, 2]),
        ("cosine", [2, 4, 4, 3.7071, 3, 2.2929, 2]),
    ],
)
def test_schedules(style, expected):
    config = TrainerConfig(lr=4, min_lr=2, lr_warmup_iters=2, lr_decay_style=style)
    assert [learning_rates(config, step, 6)[0] for step in range(7)] == pytest.approx(expected, abs=1e-4)
