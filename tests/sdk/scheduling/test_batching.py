"""The batch policy alone: no engine, and no cache."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_llama_cpp.passes import gpu_pass_sizes, pass_sizes
from hostler_llama_cpp.sizes import ACTIVE_SEQUENCES, BATCH_TOKENS, MAX_OUTPUTS
from hostler_sdk import PassSizes, Sequence
from hostler_sdk._runtime.scheduling.batching import BatchPolicy

DRAFT = 7


class Request(Sequence):
    """Drafts as much as it may, up to `draft` tokens. `forced` of them are certain."""

    def __init__(self, length, *, draft=0, forced=0, scored=False):
        self.tokens = list(range(length))
        self.wants_prompt_logits = scored
        self.drafted, self.forced = draft, forced

    def draft(self, limit, *, forced_only=False, cost=1, model=None):
        return [DRAFT] * min(limit, self.forced if forced_only else self.drafted)

    def advance(self, logits):
        raise AssertionError("the policy samples nothing")


def decoding(count, **options):
    return {Request(5, **options): 4 for _ in range(count)}


def policy(**sizes):
    return BatchPolicy(PassSizes(**{"prefill_only": 32, "mixed": 8} | sizes))


def shapes(computed, *, speculate=True, **sizes):
    """The start, rows and outputs of each work."""
    batch = policy(**sizes).schedule(computed, speculate=speculate)
    return [(work.start, len(work.rows), work.outputs) for work in batch]


def test_only_a_prompts_last_chunk_has_an_output():
    assert shapes({Request(50): 0}) == [(0, 32, 0)]
    assert shapes({Request(50): 32}) == [(32, 18, 1)]


def test_decoding_goes_first_and_makes_the_pass_small():
    assert shapes({Request(50): 0} | decoding(1)) == [(4, 1, 1), (0, 7, 0)]


def test_prefill_keeps_half_a_pass_however_many_decode():
    assert shapes(decoding(10) | {Request(50): 0})[-1] == (0, 4, 0)


def test_the_prompt_with_the_least_left_goes_first():
    assert shapes({Request(40): 0, Request(100): 90}) == [(90, 10, 1), (0, 22, 0)]


def test_a_scored_prompt_is_cut_to_the_rows_of_logits():
    scored = {Request(200, scored=True): 0}
    assert shapes(scored, prefill_only=128) == [(0, MAX_OUTPUTS, MAX_OUTPUTS)]


def test_a_draft_follows_the_last_token():
    (work,) = policy().schedule(decoding(1, draft=2), speculate=True)
    assert (work.start, work.tokens, work.outputs) == (4, [4, DRAFT, DRAFT], 3)


def test_many_sequences_draft_only_forced_tokens():
    assert shapes(decoding(2, draft=5, forced=1)) == [(4, 6, 6)] * 2
    assert shapes(decoding(3, draft=5, forced=1)) == [(4, 2, 2)] * 3


def test_without_speculation_there_are_no_drafts_and_no_padding():
    computed = decoding(1, draft=2) | {Request(10): 0}
    sizes = {"mixed": 32, "pad_to_even": True}
    assert shapes(computed, **sizes) == [(4, 3, 3), (0, 11, 1)]
    assert shapes(computed, speculate=False, **sizes) == [(4, 1, 1), (0, 10, 1)]


def test_groups_go_round_the_decoding_sequences():
    computed, grouping = decoding(3), policy(slow_decode_sizes=range(3, 4), decode_group=2)
    batches = [grouping.schedule(computed, speculate=True) for _ in range(3)]
    assert [work.sequence for batch in batches for work in batch] == [*computed, *computed]


@given(
    st.lists(
        st.tuples(st.just(1) | st.integers(2, 900), st.booleans()),
        min_size=1,
        max_size=ACTIVE_SEQUENCES,
    ),
    st.sampled_from([10**7, 10**8, 10**10]),
    st.booleans(),
)
def test_a_batch_fits_the_engines_buffers(prompts, parameters, on_gpu):
    sizes = pass_sizes(
        parameters=parameters,
        heads=9,
        threads=2,
        batch=BATCH_TOKENS,
        k_quantized=False,
        cpu_features="",
    )
    sizes = gpu_pass_sizes(BATCH_TOKENS) if on_gpu else sizes
    computed = {
        Request(3 + left, draft=99, forced=99, scored=scored): 3 for left, scored in prompts
    }
    batch = BatchPolicy(sizes).schedule(computed, speculate=True)
    assert 0 < sum(len(work.rows) for work in batch) <= BATCH_TOKENS
    assert sum(work.outputs for work in batch) <= MAX_OUTPUTS


@pytest.mark.parametrize(
    ("change", "takes_turns"),
    [
        ({}, True),
        ({"k_quantized": False}, False),
        ({"cpu_features": "AVX2 = 1 | AVX512 = 1"}, False),
        ({"cpu_features": "NEON = 1"}, False),
    ],
)
def test_streams_take_turns_only_where_that_was_measured_to_pay(change, takes_turns):
    facts = {
        "parameters": 10**9,
        "heads": 32,
        "threads": 2,
        "batch": BATCH_TOKENS,
        "k_quantized": True,
        "cpu_features": "AVX2 = 1",
    }
    assert (8 in pass_sizes(**facts | change).slow_decode_sizes) == takes_turns


@pytest.mark.parametrize(
    ("parameters", "heads", "rows"), [(135e6, 9, 512), (1.7e9, 32, 64), (135e6, 0, 512)]
)
def test_a_pass_of_a_prompt_is_cut_into_whole_tiles_of_attention(parameters, heads, rows):
    facts = {"threads": 2, "batch": BATCH_TOKENS, "k_quantized": False, "cpu_features": ""}
    assert pass_sizes(parameters=parameters, heads=heads, **facts).prefill_only == rows
