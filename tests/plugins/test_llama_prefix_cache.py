"""The prefix cache alone: no engine, and no batches."""

import pytest

from hostler_llama_cpp.prefix_cache import PrefixCache

LOGITS = [0.25, 0.75]


class Pool:
    def __init__(self, slots=3, *, recurrent=False, drops_tails=True):
        self.slots, self.recurrent = slots, recurrent
        self.drops_tails = drops_tails and not recurrent
        self.held = [[] for _ in range(slots)]

    def truncate(self, slot, length):
        if length and not self.drops_tails:
            return False
        del self.held[slot][length:]
        return True

    def share(self, source, target, length):
        assert not self.recurrent
        assert not self.held[target]
        self.held[target] = self.held[source][:length]


class Cache(PrefixCache):
    """Takes text, one character to a token, and checks each lease against the pool."""

    def __init__(self, *arguments, **options):
        self.pool = Pool(*arguments, **options)
        super().__init__(self.pool)

    def lease(self, prompt):
        slot = self.acquire(list(prompt), self.match(list(prompt)))
        assert slot.tokens == self.pool.held[slot.id]
        return slot

    def compute(self, prompt, answer=""):
        slot = self.lease(prompt)
        new = list(prompt + answer)[len(slot.tokens) :]
        self.pool.held[slot.id] += new
        self.extend(slot, new)
        self.keep_prompt_logits(slot, len(prompt), LOGITS)
        return slot

    def serve(self, prompt, answer=""):
        self.release(self.compute(prompt, answer))

    @property
    def contents(self):
        return sorted("".join(tokens) for tokens in self.pool.held if tokens)


def test_a_follow_up_takes_over_its_conversations_slot():
    cache = Cache()
    cache.serve("abc", "de")
    assert cache.lease("abcdXY").tokens == list("abcd")
    assert cache.contents == ["abcd"]


def test_another_prompt_shares_the_prefix_and_leaves_the_conversation_cached():
    cache = Cache()
    cache.serve("abc", "de")
    assert cache.lease("abXY").tokens == list("ab")
    assert cache.contents == ["ab", "abcde"]


def test_a_leased_slot_is_shared_but_never_taken():
    cache = Cache()
    running = cache.compute("abc", "de")
    slot = cache.lease("abcdeX")
    assert slot is not running
    assert slot.tokens == running.tokens


def test_only_a_repeated_prompt_is_cached_whole_and_it_comes_with_its_logits():
    cache = Cache()
    cache.serve("abc", "de")
    shorter, repeated = cache.lease("ab"), cache.lease("abc")
    assert (shorter.tokens, shorter.prompt_logits) == (["a"], None)
    assert (repeated.tokens, repeated.prompt_logits) == (list("abc"), LOGITS)
    assert repeated.prompt_logits is not LOGITS  # the engine writes over its own buffer


def test_with_no_empty_slot_the_least_recently_used_is_taken():
    cache = Cache(2)
    for prompt in ("aa", "bb", "aa", "cc"):
        cache.serve(prompt)
    assert cache.contents == ["aa", "cc"]


def test_eviction_goes_by_last_use_and_spares_leases():
    cache = Cache()
    first, second, _ = (cache.compute(prompt) for prompt in ("aa", "bb", "cc"))
    cache.release(second)
    cache.release(first)
    assert (cache.evict(), cache.contents) == (True, ["aa", "cc"])
    assert (cache.evict(), cache.contents) == (True, ["cc"])
    assert (cache.evict(), cache.contents) == (False, ["cc"])


def test_a_discarded_slot_is_idle_and_empty():
    cache = Cache(1)
    slot = cache.compute("abc")
    assert not cache.has_idle_slot
    cache.discard(slot)
    assert cache.has_idle_slot
    assert (cache.contents, cache.lease("abc").prompt_logits) == ([], None)


@pytest.mark.parametrize(("prompt", "reused"), [("abcdeX", "abcde"), ("abcde", ""), ("abcX", "")])
def test_a_recurrent_state_is_reused_whole_or_not_at_all(prompt, reused):
    cache = Cache(recurrent=True)
    cache.serve("abc", "de")
    assert cache.lease(prompt).tokens == list(reused)


def test_a_tail_that_cannot_be_dropped_empties_the_slot():
    cache = Cache(drops_tails=False)
    cache.serve("abc", "de")
    slot = cache.lease("abc")
    assert (slot.tokens, slot.prompt_logits) == ([], None)
