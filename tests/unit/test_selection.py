"""Dynamic sampling, pass@k, and what shapes a response."""

import itertools
import random

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import figures
from orchestrator.selection import tally
from workers.engines.embedded.sampling import truncated
from workers.engines.stops import Stops
from workers.rollout.messages import Verdict

OUTCOMES = st.lists(st.sampled_from(["kept", "set aside", "spare", "filtered", "too long"]), max_size=30)


def play(outcomes, start, wanted, at_a_time, choose):
    verdicts, drawn = {}, start
    while not (now := tally(verdicts, start, wanted, at_a_time)).full:
        assert now.drawn >= drawn
        drawn = now.drawn
        position = choose([p for p in range(start, drawn) if p not in verdicts])
        verdicts[position] = Verdict(dict(enumerate(outcomes, start)).get(position, "kept"))
    assert now.drawn >= drawn, "an index would be used twice"
    return now


@given(OUTCOMES, st.integers(0, 9), st.integers(1, 5), st.none() | st.integers(0, 4), st.integers())
def test_a_batch_does_not_depend_on_the_order_in_which_groups_finish(outcomes, start, wanted, extra, seed):
    size = None if extra is None else wanted + extra
    result = play(outcomes, start, wanted, size, min)
    assert (
        result
        == play(outcomes, start, wanted, size, max)
        == play(outcomes, start, wanted, size, random.Random(seed).choice)
    )
    assert result.settled - start - len(result.dropped) == wanted and result.settled - 1 not in result.dropped
    for position, outcome in enumerate(outcomes[: result.settled - start], start):
        assert outcome == "spare" or (position in result.dropped) == (outcome in ("filtered", "too long"))
    assert 0 <= result.drawn - result.settled < (size or 1)


def test_a_spare_is_kept_only_where_another_round_would_be_needed():
    assert play(["spare"] * 4 + ["kept"], 0, 3, 5, min) == (5, 5, [0, 1], True)


@given(st.lists(st.sampled_from([-1.0, 0.5, 1.0]), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer(rewards, data):
    subsets = list(itertools.combinations(rewards, k := data.draw(st.integers(1, len(rewards)))))
    assert figures.pass_at(k, rewards) == pytest.approx(sum(1.0 in subset for subset in subsets) / len(subsets))


@given(st.integers(0, 999), st.sampled_from([-1, 1, 5, 200, 5000]), st.sampled_from([0.01, 0.5, 0.95, 1.0]))
def test_top_k_and_top_p_keep_what_transformers_keeps(seed, top_k, top_p):
    logits = kept = torch.randn(1, 1000, generator=torch.Generator().manual_seed(seed))
    kept = transformers.TopKLogitsWarper(top_k)(None, kept.double()) if top_k > 0 else kept.double()
    kept = transformers.TopPLogitsWarper(top_p)(None, kept)
    assert torch.equal(truncated(logits[0].softmax(0), top_k, top_p) > 0, kept[0].isfinite())


@given(
    st.text("ab<>é😀", max_size=12), st.lists(st.text("a>é😀", min_size=1, max_size=3), min_size=1), st.integers(1, 5)
)
def test_a_stop_string_ends_a_response_at_the_same_token_however_it_is_streamed(text, strings, size):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(False),
        tokenizers.decoders.ByteLevel(),
    )
    tokens, stops = tokenizer.encode(text).ids, Stops(tokenizer, strings)
    ends = [n for n in range(len(tokens) + 1) if any(string in tokenizer.decode(tokens[:n]) for string in strings)]
    found = (stops.find(tokens[:end]) for end in range(size, len(tokens) + size, size))
    assert next(filter(None, found), None) == min(ends, default=None)
