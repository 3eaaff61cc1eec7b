"""The built-in rewards, and what plug-ins may return and set."""

import http.server
import json
import threading

import msgspec
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from health.diagnosis import of_exception
from orchestrator import config as configs
from orchestrator import slime_flags
from tests.support.serving import serving
from workers import attributes
from workers.rewards import built_in
from workers.rewards.config import RewardConfig
from workers.rewards.scorer import Scorer
from workers.samples import Sample, Status

CHOICES = {"choices": ["a gas", "iron", "water ice", "2"]}


def sample(response, label=None, metadata=None, index=0):
    return Sample(index, 0, "the prompt", response, label, metadata or {}, status=Status.TRUNCATED)


@pytest.mark.parametrize(
    ("kind", "response", "label", "metadata", "reward"),
    [
        ("math", "So 9 * 2 = 18\nA: 18", "16 - 7 = 9\nA: 18", {}, 1),
        ("math", "It is 18<|im_end|>", 18, {}, 1),
        ("boxed_math", "It is 18", "#### 18", {}, 0),
        ("boxed_math", "\\boxed{3}, no: \\boxed{\\frac{1}{2}}, not 7", 0.5, {}, 1),
        ("boxed_math", "\\boxed{\\{1, 2\\}}", "\\{2,1\\}", {}, 1),
        ("boxed_math", "\\boxed{18", 18, {}, 0),
        ("deepscaler", "\\boxed{18}", 18, {}, 0),
        ("deepscaler", "\\boxed{18}</think>It is \\boxed{17}", 18, {}, 0),
        ("deepscaler", "Hm.</think>It is \\boxed{18}<|im_end|>", "So \\boxed{18}.", {}, 1),
        ("f1", "The Eiffel tower, Paris", "eiffel Tower", {}, 0.8),
        ("f1", "yes, it is", "yes", {}, 0),
        ("f1", "", "the", {}, 0),
        ("boxed_f1", "I think \\boxed{Paris}", "paris", {}, 1),
        ("gpqa", "<think>The answer is A</think>The answer is (B).", "B", {}, 1),
        ("gpqa", "Option A is wrong. Answer: **C**", "water ice", CHOICES, 1),
        ("gpqa", "Option A is wrong. Answer: **C**", "A", CHOICES, 0),
        ("gpqa", "The answer is definitely b.\nB is correct", 1, CHOICES, 1),
        ("gpqa", "the answer is b", "B", {}, 1),
        ("gpqa", "\\boxed{\\text{D}}", None, {"correct_letter": "d"}, 1),
        ("gpqa", "It must be iron.", "B", CHOICES, 1),
        ("gpqa", "I cannot tell, as all are possible", "A", {}, 0),
        ("math", "Paris", "paris", {"rm_type": "f1"}, 1),
        ("by_row", "3", 3, {"rm_type": "math"}, 1),
    ],
)
def test_scores(kind, response, label, metadata, reward):
    assert built_in.score(RewardConfig(kind), sample(response, label, metadata)) == pytest.approx(reward)


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("Answer: 3\nNo.\nanswer: $x = 1,080$<|im_end|>", 1),
        ("Answer: \\boxed{1080}", 1),
        ("**Answer: 1080 dollars**", 1),
        ("Answer: 1081", -1),
        ("It is 1080", -1),
        ("Answer: 1080" + "\nMore." * 60, -1),
    ],
)
def test_dapo_has_parts(response, score):
    (scored,) = scorer().score(RewardConfig("dapo"), [sample(response, "1080")])
    assert (scored.reward, scored.attributes["reward"]["acc"]) == (score, score > 0)
    assert scorer().score(RewardConfig("dapo", key="acc"), [sample(response, 1080.0)])[0].reward == (score > 0)


def scorer(**settings):
    config = configs.build({"model": "m", "data.path": "d", "reward.type": "math"} | settings)
    return Scorer(slime_flags.plugin_host(config, None, 512), None)


def judge(answer):
    """A reward server. `answer` goes from the request's path and body to a status and a reply."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    return serving(Handler)


def test_remote_rm_has_slimes_request_and_reply_and_shows_no_key(monkeypatch):
    monkeypatch.setenv("PASS", "hunter2")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    asked, replies = [], iter([(200, 0.5), (200, {"r": 2, "why": "ok"}), (503, ""), (500, ""), (200, "high")])

    def score():
        return scorer().score(RewardConfig("remote_rm", url=f"{url}/s?key=${{PASS}}", key="r"), [sample("é", 3)])[0]

    def failure():
        with pytest.raises((OSError, RuntimeError, ValueError)) as error:
            score()
        assert "hunter2" not in str(fault := of_exception(error.value)) + fault.evidence
        return fault.kind

    with judge(lambda *request: asked.append(request) or next(replies)) as url:
        assert [score(), score()] == [(0.5, {}), (2, {"reward": {"r": 2, "why": "ok"}})]
        assert [failure() for _ in range(3)] == ["connection", "unknown", "unknown"]
    assert failure() == "connection"
    assert asked[0] == ("/s?key=hunter2", {"prompt": "the prompt", "response": "é", "label": 3})
    for url in ("http://me:hunter2@host/", "http://host/?api_key=hunter2"):
        with pytest.raises(ValueError, match="must hold no key"):
            RewardConfig("remote_rm", url=url)


SLIME_STYLE = """
import numpy, threading

async def reward_func(args, sample, **kwargs):
    assert (args.rollout_max_response_len, args.n_samples_per_prompt, args.rm_url, args.max_turns) == (99, 8, None, [3])
    assert sample.status == sample.Status.TRUNCATED and sample.status.value == "truncated"
    sample.metadata["seen"], sample.lock = (1, 2), threading.Lock()
    return {"score": numpy.float32(0.5), "pred": None}

async def ranked(args, samples, **kwargs):
    return numpy.argsort([len(sample.response) for sample in samples])

class Output:
    keep, reason = numpy.False_, "short"

def rule(args, samples, **kwargs):
    return Output if samples[0].get_reward_value(args) < 1 else True
"""


def test_functions_with_slimes_signatures_run_unchanged(tmp_path):
    (path := tmp_path / "recipe.py").write_text(SLIME_STYLE)
    host = scorer(**{"rollout.max_response_len": 99, "plugin_args": {"max_turns": [3]}, "reward.key": "score"})
    ((reward, stored),) = host.score(RewardConfig(path=f"{path}:reward_func", key="score"), [one := sample("a")])
    assert (reward, attributes.unpack(stored)) == (
        0.5,
        {"metadata": {"seen": (1, 2)}, "reward": {"score": 0.5, "pred": None}},
    )
    scores = host.score(RewardConfig(path=f"{path}:ranked", group=True), [sample("aa"), sample("a")])
    assert [score.reward for score in scores] == [1, 0]
    one.reward = {"score": 0.5}
    assert host.filter(f"{path}:rule", [one]) == (False, "short", False)
    with pytest.raises(ValueError, match=r"Set reward\.key to one of: 'score', 'pred'"):
        host.score(RewardConfig(path=f"{path}:reward_func", key="acc"), [sample("a")])


KEYS = st.one_of(st.text(max_size=3), st.just("__is__"), st.integers(), st.binary(max_size=3), st.tuples(st.integers()))
VALUES = st.recursive(
    st.one_of(KEYS, st.none(), st.booleans(), st.floats(allow_nan=False), st.sets(KEYS), st.frozensets(KEYS)),
    lambda inner: st.one_of(st.lists(inner), st.tuples(inner, inner), st.dictionaries(KEYS, inner)),
    max_leaves=8,
)


@given(VALUES)
def test_an_attribute_comes_back_from_storage_as_it_was(value):
    back = attributes.unpack(msgspec.json.decode(msgspec.json.encode(attributes.pack(value))))
    assert (back, type(back)) == (value, type(value))


def test_an_attribute_that_cannot_be_stored_is_named():
    (one := sample("")).counts = numpy.arange(2)
    assert attributes.of(one)["counts"] == [0, 1]
    one.session = {"lock": threading.Lock()}
    with pytest.raises(TypeError, match=r"sample\.session cannot be stored: it holds a lock"):
        attributes.of(one)
