"""Moves sequences between the KV pool and the tiers below it.

A sequence goes to the disk as soon as it is computed, so that it outlives the process. It must be
in RAM only when it leaves the pool. Either tier is given just the part that it lacks.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hostler_sdk._kv_model import KvModel
from hostler_sdk._runtime.scheduling.prefix_cache import PrefixCache, Slot
from hostler_sdk._runtime.scheduling.tiers.disk import DiskTier
from hostler_sdk._runtime.scheduling.tiers.entries import (
    Chain,
    Entry,
    Key,
    Kind,
    Piece,
    Tier,
    cover,
)
from hostler_sdk._runtime.scheduling.tiers.ram import RamTier

# In tokens. Less than this is computed again in about the time that moving it takes.
_MIN_PARKED, _MIN_GAIN = 32, 8
# Short chats are quick to compute, and not worth the wear on a disk.
_MIN_ON_DISK, _MIN_DISK_SPAN = 256, 32
STEP_BYTES = 64 * 2**20  # restored in one step, so that other answers go on meanwhile


@dataclass
class Arrival:
    """A cached prefix on its way into a slot."""

    pieces: deque[Piece]
    checkpoint: Entry | None = None  # which must follow them
    logits: Entry | None = None
    from_ram: int = 0  # the tokens that have come so far
    from_disk: int = 0
    keys: list[Key] = field(default_factory=list)


class Parking:
    def __init__(self, pool: KvModel, identity: bytes, ram: RamTier, disk: DiskTier | None) -> None:
        self.ram, self.disk = ram, disk
        self._pool, self._identity = pool, identity

    # Out of the pool.

    def park(self, slot: Slot) -> None:
        """The slot is about to lose its tokens."""
        if self.ram.capacity and len(slot.tokens) >= _MIN_PARKED:
            self._store(slot, self.ram, min_span=1)
        self.persist(slot)  # in case the writer had no room for it before

    def persist(self, slot: Slot) -> None:
        if self.disk is not None and len(slot.tokens) >= _MIN_ON_DISK:
            self._store(slot, self.disk, _MIN_DISK_SPAN)

    def _store(self, slot: Slot, tier: Tier, min_span: int) -> None:
        length = len(slot.tokens)
        if self._pool.needs_checkpoints:  # what follows the last one could not be restored
            length = max((each.length for each in slot.checkpoints), default=0)
            min_span = 1
        chain = Chain(self._identity, slot.tokens)
        found = tier.find(chain)
        pieces = cover(found, chain, 0, length)
        keys = [piece.entry.key for piece in pieces]
        tier.touch(keys)
        stored = pieces[-1].end if pieces else 0
        if length - stored < min_span:
            length = stored
        # A sequence that is larger than the tier must not push out its own start.
        room = tier.capacity - sum(piece.entry.size for piece in pieces)
        present = {entry.key for entry in found}
        for key, state in self._contents(slot, chain, stored, length):
            room -= len(state)
            if room < 0 or not (key in present or tier.put(key, state)):
                break
            keys.append(key)
            # Exporting it again would hold up the request that pushes it out of the pool.
            if tier is self.disk and self.ram.used + len(state) <= self.ram.capacity:
                self.ram.put(key, state)
        tier.touch(keys)

    def _contents(
        self, slot: Slot, chain: Chain, stored: int, length: int
    ) -> Iterator[tuple[Key, memoryview]]:
        """The entries for the first `length` tokens, of which a tier has the cells of `stored`."""
        for start in range(stored, length, self._pool.span_tokens):
            end = min(length, start + self._pool.span_tokens)
            yield chain.key(Kind.CELLS, start, end), self._pool.export_cells(slot.id, start, end)
        for checkpoint in reversed(slot.checkpoints):  # the next turn needs the last
            yield chain.key(Kind.CHECKPOINT, checkpoint.length), checkpoint.state
        if 0 < slot.prompt_length <= length and not self._pool.needs_checkpoints:
            yield chain.key(Kind.LOGITS, slot.prompt_length), slot.prompt_logits.data.cast("B")

    # Into the pool.

    def find(self, prompt: list[int], held: int) -> Arrival | None:
        """What the tiers can add to the first `held` tokens of a prompt, if that is worthwhile."""
        if len(prompt) < _MIN_PARKED or len(prompt) - held < _MIN_GAIN:
            return None
        chain = Chain(self._identity, prompt)
        found = self.ram.find(chain)
        in_ram = self._arrival(found, chain, held, len(prompt))
        if self.disk is not None and len(prompt) >= _MIN_ON_DISK - _MIN_DISK_SPAN:
            anywhere = self._arrival([*found, *self.disk.find(chain)], chain, held, len(prompt))
            if _end_of(anywhere) - _end_of(in_ram) >= _MIN_GAIN:
                in_ram = anywhere
        return in_ram if _end_of(in_ram) - held >= _MIN_GAIN else None

    def _arrival(self, found: list[Entry], chain: Chain, held: int, length: int) -> Arrival:
        logits = next((each for each in found if _is_at(each, Kind.LOGITS, length)), None)
        # Without the logits that follow a prompt, its last token is computed to give them.
        pieces = cover(found, chain, held, length if logits else length - 1)
        if not self._pool.needs_checkpoints:
            whole = bool(pieces) and pieces[-1].end == length
            return Arrival(deque(pieces), logits=logits if whole else None)
        end = pieces[-1].end if pieces else held
        usable = [
            each for each in found if each.key.kind is Kind.CHECKPOINT and each.key.start <= end
        ]
        if (checkpoint := max(usable, key=lambda each: each.key.start, default=None)) is None:
            return Arrival(deque())
        return Arrival(deque(cover(found, chain, held, checkpoint.key.start)), checkpoint)

    def advance(self, arrival: Arrival, slot: Slot, prompt: list[int], cache: PrefixCache) -> bool:
        """Restore a part. Returns whether more is to come. What fails is left to be computed."""
        moved = 0
        # Without its checkpoint the slot holds no valid state, so such a model takes all at once.
        while arrival.pieces and (moved < STEP_BYTES or arrival.checkpoint):
            piece = arrival.pieces.popleft()
            if not self._import(piece, slot, cache):
                if arrival.checkpoint:
                    cache.truncate(slot, 0)
                return False
            cache.extend(slot, prompt[piece.start : piece.end])
            arrival.keys.append(piece.entry.key)
            moved += piece.entry.size
            if piece.entry.tier is self.ram:
                arrival.from_ram += piece.end - piece.start
            else:
                arrival.from_disk += piece.end - piece.start
        if arrival.pieces:
            return True
        self._conclude(arrival, slot, cache)
        return False

    def _import(self, piece: Piece, slot: Slot, cache: PrefixCache) -> bool:
        if (state := _read(piece.entry)) is None:
            return False
        while not self._pool.import_cells(slot.id, state, piece.start, piece.end):
            if not cache.evict():
                return False
        return True

    def _conclude(self, arrival: Arrival, slot: Slot, cache: PrefixCache) -> None:
        self.ram.touch(arrival.keys)
        if arrival.checkpoint:
            if (state := _read(arrival.checkpoint)) is None:
                cache.truncate(slot, 0)
            else:
                cache.adopt_checkpoint(slot, state)
        elif arrival.logits and (state := _read(arrival.logits)) is not None:
            cache.keep_prompt_logits(slot, len(slot.tokens), np.frombuffer(state, np.float32))
        elif arrival.logits:
            cache.truncate(slot, len(slot.tokens) - 1)


def _read(entry: Entry) -> memoryview | None:
    return entry.tier.read(entry.key)


def _is_at(entry: Entry, kind: Kind, start: int) -> bool:
    return entry.key.kind is kind and entry.key.start == start


def _end_of(arrival: Arrival) -> int:
    return arrival.pieces[-1].end if arrival.pieces else 0
