"""What a tier holds, and how its entries add up to the start of a prompt.

A sequence is stored as spans of KV cells, each under the digest of the tokens before it. So a
growing chat adds one span a turn, and chats with one system prompt share its spans.
"""

import enum
import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hostler_sdk._engine import common_length

_ITEM = array("q").itemsize


class Kind(enum.StrEnum):
    CELLS = "cells"  # the KV cells of `tokens`, which begin at `start`
    CHECKPOINT = "checkpoint"  # the state that cannot be rewound, after `start` tokens
    LOGITS = "logits"  # those that follow `start` tokens


@dataclass(frozen=True)
class Key:
    kind: Kind
    start: int
    prefix: str  # the digest of the model's identity and of the tokens before `start`
    tokens: bytes = b""


class Chain:
    """A sequence's tokens, as keys are made of them."""

    def __init__(self, identity: bytes, tokens: list[int]) -> None:
        self._identity = identity
        self._packed = array("q", tokens).tobytes()

    def digests(self, lengths: Iterable[int]) -> dict[int, str]:
        """The digest of each prefix that the sequence is long enough for, in one sweep."""
        running, hashed, found = hashlib.sha256(self._identity), 0, {}
        for length in sorted(set(lengths)):
            if length * _ITEM > len(self._packed):
                break
            running.update(self._between(hashed, length))
            hashed, found[length] = length, running.hexdigest()[:32]
        return found

    def key(self, kind: Kind, start: int, end: int = 0) -> Key:
        return Key(kind, start, self.digests([start])[start], self._between(start, end))

    def reach(self, key: Key) -> int:
        """Where a span parts from this sequence, given that they agree up to its start."""
        own = self._between(key.start, key.start + len(key.tokens) // _ITEM)
        if own == key.tokens:
            return key.start + len(own) // _ITEM
        # Two byte strings are compared as two lists are, and need no unpacking for it.
        return key.start + common_length(own, key.tokens) // _ITEM  # type: ignore[arg-type]

    def _between(self, start: int, end: int) -> bytes:
        return self._packed[start * _ITEM : end * _ITEM]


class Tier(Protocol):
    capacity: int  # in bytes

    def find(self, chain: Chain) -> list["Entry"]:
        """The entries whose prefix is one of `chain`'s."""

    def read(self, key: Key) -> memoryview | None:
        """None if the entry has gone or is damaged."""

    def put(self, key: Key, state: memoryview) -> bool:
        """False if the tier cannot take it now."""

    def touch(self, keys: list[Key]) -> None:
        """Mark as just used. The last is dropped first: a span needs those before it."""


class Entry(NamedTuple):
    tier: Tier
    key: Key
    size: int


class Piece(NamedTuple):
    """The positions for which a span is used."""

    entry: Entry
    start: int
    end: int


def cover(entries: Iterable[Entry], chain: Chain, start: int, limit: int) -> list[Piece]:
    """The fewest spans that go on from `start` without a gap, as far as they can up to `limit`.

    Of two that reach as far, the earlier in `entries` is taken.
    """
    spans = [each for each in entries if each.key.kind is Kind.CELLS]
    unused = [Piece(each, each.key.start, min(limit, chain.reach(each.key))) for each in spans]
    unused.sort(key=lambda piece: piece.start)
    unused.reverse()  # so that the next is popped from the end
    pieces: list[Piece] = []
    position = start
    while True:
        adjoining = []
        while unused and unused[-1].start <= position:
            adjoining.append(unused.pop())
        best = max(adjoining, key=lambda piece: piece.end, default=None)
        if best is None or best.end <= position:
            return pieces
        pieces.append(best._replace(start=position))
        position = best.end
