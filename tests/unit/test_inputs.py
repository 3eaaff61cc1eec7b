"""Configs and data files, as people really save them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from health.faults import Refusal
from orchestrator import config as configs
from orchestrator import planning
from orchestrator.state import State
from workers.data.config import DataConfig
from workers.data.corpus import Prompts, permute, store_rows
from workers.data.rows import read_rows
from workers.rewards.config import RewardConfig

CONFIG = "model: org/name\ndata:\n  path: données/train.jsonl\nreward: {type: math}\ntrainer:\n  lr: 2e-5\n"
ROWS = [{"prompt": "1\u2028+ 1 ≟", "label": 2}, {"prompt": "😀", "label": "#### 3", "metadata": {"a": [1]}}]
DATA = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ROOT = Path(__file__).parents[2]

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def load(tmp_path, text=CONFIG, *overrides):
    (path := tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return configs.build(configs.read_file(path) | configs.read_overrides(overrides, tmp_path))


def stored(tmp_path, content, **options):
    (path := tmp_path / "in.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return store_rows(read_rows(DataConfig(str(path), **options), RewardConfig("math")), tmp_path).digest


@pytest.mark.parametrize("way", SAVED_AS)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, way):
    assert load(tmp_path, SAVED_AS[way](CONFIG)) == load(tmp_path)
    assert stored(tmp_path, SAVED_AS[way](DATA)) == stored(tmp_path, DATA)


def test_paths_are_relative_to_the_config_and_overrides_are_typed(tmp_path):
    config = load(tmp_path, CONFIG, "data.input_key=007", "data.shuffle=no", "reward.path=r.py:f", "seed=1_000")
    assert (config.model, config.data.path) == ("org/name", f"{tmp_path}/données/train.jsonl")
    assert (config.data.input_key, config.data.shuffle, config.seed, config.trainer.lr) == ("007", False, 1000, 2e-5)
    assert (config.reward.type, config.reward.path) == (None, f"{tmp_path}/r.py:f")
    assert configs.build(configs.flat(config)) == config


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "must hold `key: value` lines"),
        (CONFIG + "lr: 1", "Did you mean trainer.lr"),
        (CONFIG + "rolout: {}", "Did you mean rollout"),
        (CONFIG + "model: again", "line 7 is not valid YAML: found duplicate key"),
        (CONFIG + "trainer.lr: 1", "sets trainer.lr twice"),
        (CONFIG + "\tseed: 1", "line 7 is not valid YAML"),
        (CONFIG + "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (CONFIG + "seed: true", "seed cannot be True"),
        (CONFIG + "engine: 2", "engine is a section"),
        (CONFIG + "engine: {backend: tgi}", "Choose from: embedded"),
        (CONFIG + "rollout: {batch_size: 0}", "rollout.batch_size cannot be 0"),
        (CONFIG + "rollout: {temperature: .nan}", "rollout.temperature cannot be nan"),
        (CONFIG + "rollout: {batch_size: 99999999}", "past the limit"),
        (CONFIG.replace("{type: math}", "{}"), "reward: needs either"),
        (CONFIG.replace("{type: math}", "{path: r.py}"), "names no function"),
        (CONFIG.replace("model: org/name", ""), "lacks model"),
        (CONFIG.encode("latin-1"), "UTF-8"),
        (CONFIG + "#" * 2**20, "larger than the limit"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_config_is_refused_by_name(tmp_path, text, named):
    with pytest.raises(Refusal) as refusal:
        load(tmp_path, text)
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("\n", "has no rows"),
        (DATA + "\n{", "line 4: "),
        (DATA + '{"prompt": "x"}', "line 3: there is no key 'label'"),
        (DATA + '{"prompt": "x", "label": null}', "line 3: the math reward needs"),
        (DATA + '{"prompt": " ", "label": 1}', "line 3: 'prompt' must be text"),
        (DATA + '{"prompt": "\\ud800", "label": 1}', "line 3: the text holds half of a surrogate"),
        ('{"prompt": [{"role": "user", "content": "x"}], "label": 1}', "needs data.apply_chat_template"),
        (json.dumps(ROWS), "line 1: each line must be one JSON object"),
        ("[" * 10**5, "line 1: "),
        (DATA.encode("utf-16"), "is not UTF-8"),
        (" " * (2**24 + 1) + DATA, "longer than the limit"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, content, named):
    with pytest.raises(Refusal) as refusal:
        stored(tmp_path, content)
    assert named in str(refusal.value)


def test_every_row_is_drawn_once_an_epoch_in_a_new_order(tmp_path):
    digest = stored(tmp_path, "".join(json.dumps({"prompt": "p", "label": n}) + "\n" for n in range(30)))
    prompts = Prompts(tmp_path, digest, seed=1, shuffle=True)
    first, second = ([prompts[epoch * 30 + n].label for n in range(30)] for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second != [Prompts(tmp_path, digest, seed=2, shuffle=True)[30 + n].label for n in range(30)]
    assert Prompts(tmp_path, digest, seed=1, shuffle=False)[31] == (2, "p", 1, {}, None, "")


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(permute(place, count, key) for place in range(count)) == list(range(count))


def test_launching_again_changes_only_what_the_command_says_anew(tmp_path):
    (path := tmp_path / "config.yaml").write_text(CONFIG + "checkpoint: {keep: 5}")
    first = planning.intend(planning.Command(path, []), State())
    resumed = configs.flat(first.config) | {"engine.count": 3, "trainer.threads": 77}
    plan = planning.Plan(resumed, first.given, "", None, None, "")
    path.write_text(CONFIG + "rollout: {num_rollout: 50}")
    config = planning.intend(planning.Command(path, []), State(plan=plan, batch=object())).config
    assert (config.engine.count, config.trainer.threads, config.rollout.num_rollout, config.checkpoint.keep) == (
        3,
        77,
        50,
        2,
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_example_configs_are_sound(path):
    assert configs.build(configs.read_file(path)).rollout.num_rollout > 1


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["engine.tensor_parallel_size=2"], "needs backend: sglang or vllm"),
        (["engine.backend=vllm", "engine.weight_sync=collective"], "needs backend: sglang"),
        (["engine.backend=vllm", "engine.args=[--api_key=hunter2]"], "cannot hold --api-key,"),
        (["engine.backend=vllm", "engine.urls=['http://me:hunter2@a:1']"], "must hold no key"),
        (["engine.backend=vllm", "engine.urls=['a:1']"], "like http://HOST:PORT"),
        (["engine.backend=vllm", "engine.urls=['http://a:1', 'http://a:1/']"], "twice"),
        (["engine.backend=vllm", "engine.urls=['http://a:1']", "colocate=true"], "needs an engine's GPU"),
        (["engine.backend=sglang", "engine.weight_sync=collective", "colocate=yes"], "must be file"),
        (["trainer.world_size=2", "trainer.tensor_model_parallel_size=2"], "need backend: megatron"),
        (["trainer.backend=megatron", "trainer.tensor_model_parallel_size=2"], "must be a multiple"),
        (["engine.backend=vllm", "rollout.temperature=3"], "from 0.01 to 2"),
        (["trainer.backend=megatron", "trainer.fsdp=true"], "fsdp is for"),
        (["engine.backend=vllm", "rollout.top_p=0.9", "trainer.use_tis=true"], "are not the model's"),
        (["rollout.async=true", "colocate=true"], "cannot go with colocate"),
        (["plugin_args={eos_token: x, search_api_key: hunter2}"], "search_api_key looks like a secret"),
        (["eval.sets={a: {path: a.csv, reward_type: remote_rm}}"], "needs a url"),
        (["eval.sets={a: {path: a.csv, temprature: 0}}"], "temprature"),
    ],
)
def test_back_ends_that_cannot_work_are_refused(tmp_path, overrides, words):
    (path := tmp_path / "config.yaml").write_text(CONFIG)
    with pytest.raises(Refusal, match=words) as refusal:
        planning.intend(planning.Command(path, overrides), State())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("backend", "default"), [("embedded", True), ("sglang", False), ("vllm", False)])
def test_only_the_embedded_engine_is_deterministic_unless_asked(backend, default):
    settings = {"model": "m", "data.path": "d", "reward.type": "math", "engine.backend": backend}
    assert configs.build(settings).deterministic == default
    assert configs.build(settings | {"deterministic": True}).deterministic


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in configs.KEYS if f"`{key}`" not in page] == []
