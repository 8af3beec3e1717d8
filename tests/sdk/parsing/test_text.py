"""Stop strings, partial characters and the sampler, as pure functions."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_sdk import HostlerError, HuggingFaceTokenizer, Sampling
from hostler_sdk._runtime.decoding.sampler import Sampler
from hostler_sdk._runtime.parsing.text import Detokenizer, StopFilter
from tests.support import models

words = st.text("abc", max_size=4)


def filtered(stops, pieces):
    stop_filter = StopFilter(stops)
    return "".join(map(stop_filter.feed, pieces)) + stop_filter.flush(), stop_filter.matched


@given(st.lists(words, max_size=3), st.lists(words, max_size=8))
def test_stops_do_not_depend_on_how_the_text_is_split(stops, pieces):
    whole = "".join(pieces)
    text, matched = filtered(stops, pieces)
    assert (text, matched) == filtered(stops, [whole]) == filtered(stops, whole)
    assert not any(stop in text for stop in stops if stop)
    assert whole.startswith(text + matched) if matched else text == whole


def test_text_that_cannot_become_a_stop_is_not_held_back():
    assert StopFilter(["END"]).feed("THE EN") == "THE "


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizers(request, smol, tmp_path_factory):
    from tokenizers import Tokenizer

    folder = smol
    if request.param == "byte-fallback":
        models.write_sentencepiece_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return HuggingFaceTokenizer(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))


@given(st.text(st.sampled_from("ab the\n  안녕좋은세계😀é"), max_size=20))
def test_decoding_token_by_token_equals_the_whole_decode(tokenizers, text):
    ours, reference = tokenizers
    tokens = ours.encode(text, control=True)
    detokenizer = Detokenizer(ours, starts_text=True)
    assert "".join(map(detokenizer.feed, tokens)) + detokenizer.flush() == reference.decode(tokens)


PROBABILITIES = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [1, 0, 0, 0, 0]),
        ({"top_k": 2}, [0.4, 0.3, 0, 0, 0]),
        ({"top_p": 0.8}, [0.4, 0.3, 0.15, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.2}, [0.4, 0.3, 0.15, 0.1, 0]),
        ({"logit_bias": {0: -100, 4: np.log(4)}}, [0, 0.3, 0.15, 0.1, 0.2]),
    ],
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(settings, weights, varying):
    def draw(n):
        seed, tokens = (n, []) if varying == "seed" else (7, [0] * n)
        sampling = Sampling(**{"temperature": 1, "top_k": 0, "top_p": 1, "seed": seed} | settings)
        return Sampler(sampling, 0).choose(LOGITS, tokens)

    counts = Counter(map(draw, range(3000)))
    expected = np.array(weights) / sum(weights)
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx(expected, abs=0.03)
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.parametrize("top_k", [0, 6, 2000])
@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.6, 0), (0.9, 0.3)])
@pytest.mark.parametrize("rest", [-14, -np.inf])
def test_so_do_draws_from_a_large_vocabulary(top_k, top_p, min_p, rest):
    logits = np.random.default_rng(0).normal(size=9000).astype(np.float32) + rest
    likely = [
        8999,
        5,
        5 + 1024,
        5 + 2048,
        8192,
        0,
        77,
        4000,
    ]  # three in one block, two past the rows
    logits[likely] = -np.arange(8) / 4
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order].astype(np.float64) / 0.8)
    is_kept = (weights.cumsum() - weights < top_p * weights.sum()) & (weights >= min_p)
    expected = dict(zip(order, weights * is_kept / weights[is_kept].sum(), strict=True))

    sampler = Sampler(Sampling(temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p, seed=1), 0)
    counts = Counter(sampler.predict(logits, position) for position in range(3000))
    shares = [counts[token] / 3000 for token in likely]
    assert shares == pytest.approx([expected.get(token, 0) for token in likely], abs=0.03)
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.parametrize(
    ("settings", "prompt", "answer", "expected"),
    [
        ({"repeat_penalty": 2}, [0], [], 1),
        ({"repeat_penalty": 2}, [0] + [2] * 64, [], 0),
        ({"presence_penalty": 1.5}, [0], [], 0),
        ({"presence_penalty": 1.5}, [], [0], 1),
        ({"presence_penalty": 0.6}, [], [0, 0], 0),
        ({"frequency_penalty": 0.6}, [], [0, 0], 1),
    ],
)
def test_penalties(settings, prompt, answer, expected):
    logits = np.array([4, 3, 0], np.float32)
    assert (
        Sampler(Sampling(temperature=0, **settings), len(prompt)).choose(logits, prompt + answer)
        == expected
    )
    assert logits.tolist() == [4, 3, 0]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(HostlerError, match="no usable next token"):
        Sampler(Sampling(), 0).choose(np.array([1, np.nan], np.float32), [])
