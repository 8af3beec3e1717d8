"""The prefix cache: which tokens each slot of the KV pool holds, and which of them to reuse.

A slot is leased to a sequence while that runs. Afterwards it is idle, and keeps its tokens for a
later prompt that starts with them.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

from hostler_sdk import common_length


class KvPool(Protocol):
    """What the cache needs of an engine."""

    slots: int
    recurrent: bool  # such a model cannot drop a tail or share a part of its state

    def truncate(self, slot: int, length: int) -> bool:
        """Keep only the first `length` tokens. False if it cannot; 0 always works."""

    def share(self, source: int, target: int, length: int) -> None:
        """Give the empty slot `target` the first `length` tokens of `source`."""


@dataclass(eq=False)
class Slot:
    id: int
    tokens: list[int] = field(default_factory=list)  # what the pool holds for it
    # The logits after the first `prompt_length` tokens. Computed again in another batch they would
    # round differently, and the same request would not repeat its answer.
    prompt_length: int = 0
    prompt_logits: Any = None


@dataclass(frozen=True)
class Match:
    """A slot that holds the first `length` tokens of a prompt."""

    slot: Slot
    length: int


class PrefixCache:
    def __init__(self, pool: KvPool) -> None:
        self._pool = pool
        self._idle = [Slot(number) for number in range(pool.slots)]  # least recently used first
        self._leased: list[Slot] = []

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def match(self, prompt: list[int]) -> Match:
        """The longest prefix of `prompt` that can be reused. There must be an idle slot."""
        if self._pool.recurrent:
            return self._match_whole_state(prompt)

        def merit(match: Match) -> tuple[int, bool]:
            has_logits = match.slot.prompt_length == len(prompt)
            return match.length, has_logits

        slots = (*self._idle, *self._leased)
        return max((Match(slot, common_length(slot.tokens, prompt)) for slot in slots), key=merit)

    def _match_whole_state(self, prompt: list[int]) -> Match:
        """A recurrent state can only be continued: all of it, by one sequence."""
        matches = [
            Match(slot, len(slot.tokens))
            for slot in self._idle
            if len(slot.tokens) < len(prompt) and prompt[: len(slot.tokens)] == slot.tokens
        ]
        return max(matches, key=lambda match: match.length, default=Match(self._idle[0], 0))

    def acquire(self, prompt: list[int], match: Match) -> Slot:
        """Lease a slot that holds what `match` found.

        It holds the whole prompt only together with `prompt_logits`. Otherwise at least the last
        token is left to compute, since that gives the logits.
        """
        source = match.slot
        repeated = match.length == len(prompt) == source.prompt_length
        logits = source.prompt_logits if repeated else None
        length = match.length if repeated else min(match.length, len(prompt) - 1)

        slot = self._slot_for(source, length)
        self._idle.remove(slot)
        self._leased.append(slot)
        if slot is source:
            self.truncate(slot, length)
        else:
            self.truncate(slot, 0)
            if length:
                self._pool.share(source.id, slot.id, length)
                slot.tokens = source.tokens[:length]

        if repeated and len(slot.tokens) == length:  # a failed truncation has emptied the slot
            slot.prompt_length, slot.prompt_logits = length, logits
        else:
            slot.prompt_length, slot.prompt_logits = 0, None
        return slot

    def _slot_for(self, source: Slot, length: int) -> Slot:
        """A follow-up takes over its conversation's slot. Any other prompt leaves that cached."""
        earlier_prompt_length = source.prompt_length or len(source.tokens)
        if source in self._idle and length >= earlier_prompt_length:
            return source
        least_recently_used = self._idle[0]
        return next((slot for slot in self._idle if not slot.tokens), least_recently_used)

    def extend(self, slot: Slot, tokens: list[int]) -> None:
        """Record tokens that the engine has written to the slot."""
        slot.tokens += tokens

    def keep_prompt_logits(self, slot: Slot, length: int, logits: Any) -> None:
        """Keep a lease's first logits, which follow the first `length` tokens of its slot."""
        if slot.prompt_logits is None and slot.tokens:  # a failed truncation leaves no tokens
            slot.prompt_length, slot.prompt_logits = length, logits.copy()

    def truncate(self, slot: Slot, length: int) -> None:
        """Drop the tokens after the first `length`, or all where the pool cannot drop a tail."""
        if length < len(slot.tokens) and not self._pool.truncate(slot.id, length):
            length = 0
            self._pool.truncate(slot.id, 0)
        del slot.tokens[length:]
        if length < slot.prompt_length:
            slot.prompt_length, slot.prompt_logits = 0, None

    def release(self, slot: Slot) -> None:
        """End a lease. The tokens stay cached."""
        self._leased.remove(slot)
        self._idle.append(slot)

    def discard(self, slot: Slot) -> None:
        """End a lease, and free its tokens."""
        self.truncate(slot, 0)
        self._leased.remove(slot)
        self._idle.insert(0, slot)

    def evict(self) -> bool:
        """Free the idle prefix that was used least recently. False if there is none."""
        for slot in self._idle:
            if slot.tokens:
                self.truncate(slot, 0)
                return True
        return False
