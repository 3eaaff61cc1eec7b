"""FSDP and Megatron, in every layout, against the one-rank torch trainer."""

import asyncio
import inspect
import math
import shutil

import psutil
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from health.faults import FaultError
from tests.support.families import SHAPE
from tests.support.ranks import PROBE, Bench, running_spare
from tests.unit.test_losses import masked_groups
from tests.unit.test_trainer import make_groups
from workers.models import pieces
from workers.models.source import find_model
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Form, Lesson

# Odd sizes, so that no rank's share is even.
ODD = SHAPE | {"vocab_size": 51, "intermediate_size": 69, "num_attention_heads": 6, "num_key_value_heads": 3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
MODELS = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8}},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
}


def megatron(ranks=1, tp=1, pp=1, ep=1, **options):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    return {"backend": "megatron", "world_size": ranks, **sizes, **options}


def fsdp(ranks, **options):
    return {"fsdp": True, "world_size": ranks, **options}


def name_of(value):
    if isinstance(value, dict):
        return "-".join(f"{key[:4]}{setting}" for key, setting in value.items() if setting != 1 or setting is True)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with running_spare(tmp_path_factory.mktemp("spare")) as launch:
        yield launch


@pytest.fixture(scope="module")
def models(made_once, assets):
    def get(family):
        def make(folder):
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(family, **ODD | MODELS[family])
            )
            for parameter in model.parameters():  # So that norms and biases matter.
                parameter.data += 0.05 * torch.randn_like(parameter)
            model.save_pretrained(folder)
            shutil.copy(assets / "model" / "tokenizer.json", folder)

        return made_once(f"model-{family}", make)

    return get


def lessons_for(folder, count):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return [make_groups(model, seed) for seed in range(count)]


def run(bench, layout, lessons, **step):
    async def work():
        async with bench.team(**layout):
            metrics = [await bench.step(groups, **step) for groups in lessons]
            await bench.save()
            weights, _ = await bench.whole()
            return metrics, weights | bench.moments(weights)

    return asyncio.run(work())


def assert_agree(actual, expected, atol=2e-5):
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
        assert ours["train/grad_norm"] > 0
    torch.testing.assert_close(actual[1], expected[1], atol=atol, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", megatron()),
        ("llama", megatron(2, tp=2, recompute=True)),
        ("llama", megatron(4, pp=2)),
        ("qwen2", megatron(4, tp=2, pp=2)),
        ("qwen3", megatron(4, tp=2)),
        ("qwen3_moe", megatron(2, ep=2)),
        ("qwen3_moe", megatron(4, tp=2, ep=2, recompute=True)),
        ("llama", fsdp(2, recompute=True)),
        ("qwen3_moe", fsdp(3)),
    ],
    ids=name_of,
)
def test_three_steps_match_the_torch_trainers(launch, models, tmp_path, family, layout):
    lessons, loss = lessons_for(folder := models(family), 3), {"use_rollout_logprobs": True}
    expected = run(Bench(launch, tmp_path / "plain", folder), loss, lessons)
    assert_agree(run(Bench(launch, tmp_path / "sharded", folder), layout | loss, lessons), expected)
    assert any(step["train/pg_clipfrac"] for step in expected[0])


@pytest.mark.parametrize("layout", [megatron(4, tp=2, pp=2), megatron(2), fsdp(2)], ids=name_of)
def test_every_term_of_the_loss_and_several_steps_match_the_torch_trainers(launch, models, tmp_path, layout):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder := models("qwen2"))
        lessons = [masked_groups(model, seed) for seed in range(2)]
    loss = {"kl_loss_coef": 0.5, "entropy_coef": 0.1, "use_tis": True, "num_steps_per_rollout": 2}
    loss |= {"advantage_estimator": "gspo", "weight_decay_vectors": False, "weight_decay": 1.0}
    expected = run(Bench(launch, tmp_path / "plain", folder), loss, lessons, lr=(1e-3, 2e-3))
    assert_agree(run(Bench(launch, tmp_path / "sharded", folder), layout | loss, lessons, lr=(1e-3, 2e-3)), expected)
    assert expected[0][1]["train/kl_loss"] > 1e-3


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_moe", megatron(4, pp=2, ep=2)), ("qwen2", fsdp(2)), ("qwen3", {})], ids=name_of
)
def test_engines_get_the_tensors_of_a_hugging_face_folder(launch, models, tmp_path, family, layout):
    async def work():
        async with Bench(launch, tmp_path, models(family)).team(**layout) as bench:
            return await bench.whole(foreign=True)

    tensors, probe = asyncio.run(work())
    torch.testing.assert_close(tensors, load_file(models(family) / "model.safetensors"), atol=0, rtol=0)
    logits = transformers.AutoModelForCausalLM.from_pretrained(models(family))(torch.tensor([PROBE])).logits[0]
    assert probe == pytest.approx(logits.log_softmax(1)[range(len(PROBE) - 1), PROBE[1:]].tolist(), abs=1e-4)


@pytest.mark.parametrize("layout", [megatron(4, tp=2), fsdp(2), {}], ids=name_of)
def test_bf16_stays_close_and_keeps_float32_weights(launch, models, tmp_path, layout):
    lessons = lessons_for(folder := models("qwen3"), 2)
    metrics, exact = run(Bench(launch, tmp_path / "plain", folder), {}, lessons, lr=1e-6)
    rounded, state = run(Bench(launch, tmp_path / "bf16", folder), layout | {"bf16": True}, lessons, lr=1e-6)
    for ours, theirs in zip(rounded, metrics, strict=True):
        assert 1e-5 < abs(ours["train/grad_norm"] / theirs["train/grad_norm"] - 1) < 0.05
    name, before = "model.norm.weight", load_file(folder / "model.safetensors")
    assert torch.cosine_similarity(state[name] - before[name], exact[name] - before[name], dim=0) > 0.9


def test_a_checkpoint_resumes_on_any_layout(launch, models, tmp_path):
    lessons = lessons_for(folder := models("llama"), 15)
    bench, plain = Bench(launch, tmp_path / "moved", folder), Bench(launch, tmp_path / "plain", folder)
    for number, layout in enumerate([megatron(2, tp=2), megatron(2, pp=2), megatron(), fsdp(2), {}]):
        three = lessons[3 * number : 3 * number + 3]
        assert_agree(run(bench, layout, three), run(plain, {}, three))


@pytest.mark.parametrize("layout", [megatron(4, tp=2, bf16=True), fsdp(2)], ids=name_of)
def test_no_bit_changes_on_a_resume_a_new_group_or_a_loan_of_the_device(launch, models, tmp_path, layout):
    lessons = lessons_for(folder := models("llama"), 6)
    _, expected = run(Bench(launch, tmp_path / "calm", folder), layout, lessons)
    run(bench := Bench(launch, tmp_path / "upset", folder), layout, lessons[:1])

    async def work():
        async with bench.team(**layout):
            (child,), descriptors = bench.hosts[0].children, []
            for groups in lessons[1:4]:
                await bench.hosts[-1].leave()
                await bench.trainers.restore()
                await bench.step(groups)
                descriptors.append(psutil.Process(child.pid).num_fds())
            assert descriptors[-1] <= descriptors[0]
            await bench.trainers.release()
            await bench.step(lessons[4])

    asyncio.run(work())
    torch.testing.assert_close(run(bench, layout, lessons[5:])[1], expected, atol=0, rtol=0)


@pytest.mark.parametrize("layout", [megatron(2), fsdp(2)], ids=name_of)
def test_a_batch_with_nothing_to_learn_has_no_gradient(launch, models, tmp_path, layout):
    (groups,) = lessons_for(folder := models("llama"), 1)
    (metrics,), _ = run(Bench(launch, tmp_path, folder), layout, [groups[2:3]])
    assert set(metrics.values()) == {0}


def test_a_rank_that_leaves_between_two_calls_blames_nobody(launch, models, tmp_path):
    async def work():
        async with Bench(launch, tmp_path, models("llama")).team(**megatron()) as bench:
            await bench.hosts[0].leave()
            (child,), lesson = bench.hosts[0].children.values(), Lesson((), 1e-3, 1, skip=False)
            for call in (
                ("backward", lesson, 0, 1),
                ("step", lesson, 0, 1),
                ("pack", Form(), 0, 1),
                ("load_pretrained", 0),
            ):
                with pytest.raises(FaultError, match="called off"):
                    await child.call(*call)

    asyncio.run(work())


@pytest.mark.slow
@pytest.mark.alone
def test_megatron_matches_on_a_pretrained_model(launch, tmp_path, monkeypatch):
    """Its 3 key-value heads do not divide by 2. Only a pretrained model shows some mistakes in RoPE."""
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct").folder()
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode("A baker fills 14 trays with 36 rolls each.")
    lessons, layout = lessons_for(folder, 3), megatron(2, tp=2)
    expected = run(Bench(launch, tmp_path / "plain", folder), {}, lessons, lr=2e-5, max_tokens=200)
    actual = run(Bench(launch, tmp_path / "megatron", folder), layout, lessons, lr=2e-5, max_tokens=200)
    assert_agree(actual, expected, atol=1e-6)

    async def logits():
        async with Bench(launch, tmp_path / "logits", folder).team(**layout) as bench:
            await bench.trainers.pack(bench.state.weights, Form())  # This puts the weights in the model.
            children = [child for host in bench.hosts for child in host.children.values()]
            return (await asyncio.gather(*(child.call("logits", tokens) for child in children)))[-1][0]

    monkeypatch.setattr(TrainerConfig, "rank_class", "tests.support.logits_rank:LogitsRank")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens]))
    torch.testing.assert_close(torch.from_numpy(asyncio.run(logits())), reference.logits[0], atol=2e-4, rtol=0)
    shutil.rmtree(tmp_path)


def test_megatrons_flaws_are_still_there():
    """Each has a workaround in workers/trainers/megatron, which can go when its line here fails."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.tensor_parallel import mappings
    from megatron.core.transformer.moe import moe_utils

    assert 'device="cuda"' in inspect.getsource(schedules)
    assert not hasattr(moe_utils, "te_general_gemm")
    assert "all_reduce(input_.contiguous()" in inspect.getsource(mappings._reduce)
    assert "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP" not in inspect.getsource(parallel_state.destroy_model_parallel)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_any_run_of_elements_is_a_few_boxes(shape, data):
    whole = torch.arange(1, math.prod(shape) + 1)
    first = data.draw(st.integers(0, len(whole)))
    end = data.draw(st.integers(first, len(whole)))
    boxes, rebuilt = (
        list(pieces.boxes(whole[first:end], first, (0,) * len(shape), tuple(shape))),
        torch.zeros_like(whole),
    )
    copied = [pieces.copy_overlap("w", rebuilt.view(shape), pieces.key_of("w", at), box) for at, box in boxes]
    assert torch.equal(rebuilt, whole * (whole > first) * (whole <= end))
    assert sum(copied) == end - first and len(boxes) < 2 * len(shape)


def test_a_missing_piece_is_noticed():
    with pytest.raises(ValueError, match="lack w"):
        pieces.fill({"w": torch.zeros(4, 2)}, [("w@0,0", torch.ones(3, 2))])
