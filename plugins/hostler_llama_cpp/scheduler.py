"""Decides what goes into each batch, and which tokens stay cached. It touches no tensors."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from hostler_llama_cpp.passes import PassSizes
from hostler_llama_cpp.sizes import MAX_OUTPUTS
from hostler_sdk import Sequence, common_length

# A shared prefix shorter than this is cheaper to compute again than to wait a step for.
_WORTH_WAITING = 16
# With more sequences than this, a pass over the weights is well used already and wrong guesses only cost.
_MOST_WHO_GUESS = 2
_MAX_GUESS = 31
_WORTH_PADDING = 8  # tokens of a prompt
FILLER = 0


class Pool(Protocol):
    slots: int
    recurrent: bool  # such a model cannot drop a tail or share a part of its state

    def truncate(self, slot: int, length: int) -> bool: ...
    def share(self, source: int, target: int, length: int) -> None: ...
    def decode(self, batch: "list[Work]") -> list[Any] | None: ...


@dataclass(eq=False)
class Slot:
    id: int
    tokens: list[int] = field(default_factory=list)  # what the pool holds for it
    # The logits after the first `prompt_length` tokens. Computed again in another batch they would round
    # differently, and the same request would not repeat its answer.
    prompt_length: int = 0
    prompt_logits: Any = None


@dataclass
class Work:
    sequence: Sequence
    slot: Slot
    tokens: list[int]
    outputs: int  # how many of the last tokens need logits
    padded: bool = (
        False  # FILLER follows the tokens, without logits; only a batch's last work has it
    )


class Scheduler:
    def __init__(self, pool: Pool, passes: PassSizes) -> None:
        self._pool = pool
        self._passes = passes
        self._turn = 0  # of streams that go in groups
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Slot] = {}  # oldest first
        self._idle = [Slot(number) for number in range(pool.slots)]  # least recently used first
        self._paused: set[Sequence] = set()
        self._following: set[Sequence] = set()
        self._pool_full = False  # no sequence starts until one ends
        self._tight = False  # the next batch goes without guesses

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self._paused.discard(sequence)
        self._following.discard(sequence)
        if sequence in self._running:
            self._idle.append(self._running.pop(sequence))
            self._pool_full = False
        else:
            self._waiting.remove(sequence)

    def step(self) -> None:
        self._admit()
        if not (batch := self._schedule()):
            return
        if (logits := self._pool.decode(batch)) is None:
            self._make_room()
            return
        self._tight = False
        for work, rows in zip(batch, logits, strict=True):
            self._complete(work, rows)

    def _schedule(self) -> list[Work]:
        """Sequences that are answering go first, with their guesses; pieces of prompts fill the rest."""
        live = [
            (sequence, slot) for sequence, slot in self._running.items() if not sequence.finished
        ]
        answering = [pair for pair in live if _unread(pair) == 1]
        reading = [pair for pair in live if pair not in answering]
        if len(answering) in self._passes.awkward and not reading:
            first = self._turn % len(answering)
            answering = (answering[first:] + answering[:first])[: self._passes.group]
            self._turn = first + len(answering)
        # A recurrent model cannot take back a wrong guess, and a full pool has no room for one.
        may_guess = not self._pool.recurrent and not self._tight
        batch = []
        for sequence, slot in answering:
            room = min(_MAX_GUESS, MAX_OUTPUTS // len(live) - 1) if may_guess else 0
            guess = sequence.guess(room, forced_only=len(live) > _MOST_WHO_GUESS)
            batch.append(Work(sequence, slot, sequence.tokens[-1:] + guess, outputs=1 + len(guess)))
        if reading:
            self._add_prompts(batch, reading)
            if may_guess and self._passes.even:
                _pad_to_even(batch)
        return batch

    def _add_prompts(self, batch: list[Work], reading: list[tuple[Sequence, Slot]]) -> None:
        # A burst of short prompts goes in at once: the few streams pause one time, and then all run in step.
        burst = (
            len(reading) > len(batch)
            and _rows(batch) + sum(map(_unread, reading)) <= self._passes.alone
        )
        pass_size = self._passes.alone if burst or not batch else self._passes.beside_streams
        budget = max(pass_size - _rows(batch), pass_size // 2)
        # The shortest first, so that a long prompt does not hold up a question that came after it.
        for sequence, slot in sorted(reading, key=_unread):
            rows = MAX_OUTPUTS - sum(work.outputs for work in batch)
            start, size = (
                len(slot.tokens),
                min(budget, rows) if sequence.wants_prompt_logits else budget,
            )
            if rows and (piece := sequence.tokens[start : start + size]):
                outputs = (
                    len(piece)
                    if sequence.wants_prompt_logits
                    else int(start + len(piece) == len(sequence.tokens))
                )
                batch.append(Work(sequence, slot, piece, outputs))
                budget -= len(piece)

    def _complete(self, work: Work, rows: Any) -> None:
        sequence, slot = work.sequence, work.slot
        slot.tokens += work.tokens
        length = len(slot.tokens)
        if work.padded:
            slot.tokens.append(FILLER)
            self._truncate(slot, length)
        for position, logits in enumerate(rows, length - work.outputs):
            if position < len(sequence.tokens) - 1:
                sequence.score(position, logits)
                continue
            if slot.prompt_logits is None and slot.tokens:  # a failed truncation leaves none
                slot.prompt_length, slot.prompt_logits = position + 1, logits.copy()
            # Each guess is held against the token really chosen, so guessing never changes the distribution.
            if [sequence.advance(logits)] != slot.tokens[
                position + 1 : position + 2
            ] or sequence.finished:
                self._truncate(slot, position + 1)
                return

    def _make_room(self) -> None:
        """The pool is full: drop an idle prefix, else the guesses, else pause the newest sequence."""
        if idle := next((slot for slot in self._idle if slot.tokens), None):
            self._truncate(idle, 0)
            return
        if not self._tight:
            self._tight = True
            return
        if len(self._running) < 2:
            raise RuntimeError("The KV cache has no room for a single sequence.")
        sequence, slot = self._running.popitem()
        self._truncate(slot, 0)
        self._idle.insert(0, slot)
        self._waiting.appendleft(sequence)
        self._paused.add(sequence)
        self._pool_full = True

    def _admit(self) -> None:
        for sequence in list(self._waiting):
            if self._pool_full or not self._idle:
                return
            source, shared = self._best_prefix(
                [] if sequence.wants_prompt_logits else sequence.tokens
            )
            if not sequence.finished and (
                sequence.wants_prompt_logits or not self._waits_for_prefix(sequence, shared)
            ):
                self._waiting.remove(sequence)
                self._start(sequence, source, shared)

    def _best_prefix(self, tokens: list[int]) -> tuple[Slot, int]:
        if self._pool.recurrent:
            whole = [
                s
                for s in self._idle
                if len(s.tokens) < len(tokens) and tokens[: len(s.tokens)] == s.tokens
            ]
            slot = max(whole, key=lambda slot: len(slot.tokens), default=self._idle[0])
            return slot, len(slot.tokens) if whole else 0
        matches = [
            (slot, common_length(slot.tokens, tokens))
            for slot in (*self._idle, *self._running.values())
        ]
        return max(matches, key=lambda match: (match[1], match[0].prompt_length == len(tokens)))

    def _waits_for_prefix(self, sequence: Sequence, shared: int) -> bool:
        """Whether a running sequence is about to compute more of this prompt. Once begun, the wait is seen out."""
        wanted = shared + (1 if sequence in self._following else _WORTH_WAITING)
        if self._pool.recurrent or all(
            common_length(other.tokens, sequence.tokens) < wanted for other in self._running
        ):
            return False
        self._following.add(sequence)
        return True

    def _start(self, sequence: Sequence, source: Slot, shared: int) -> None:
        repeated = shared == len(sequence.tokens) == source.prompt_length
        logits = source.prompt_logits if repeated else None
        if not repeated:
            shared = min(shared, len(sequence.tokens) - 1)  # the last token gives the logits

        # A follow-up takes over its conversation's slot. Anything else leaves that conversation cached.
        follows = source in self._idle and shared >= min(
            source.prompt_length or len(source.tokens), len(source.tokens)
        )
        slot = (
            source
            if follows
            else next((idle for idle in self._idle if not idle.tokens), self._idle[0])
        )
        self._idle.remove(slot)
        if slot is source:
            self._truncate(slot, shared)
        else:
            self._truncate(slot, 0)
            if shared:
                self._pool.share(source.id, slot.id, shared)
                slot.tokens = source.tokens[:shared]
        slot.prompt_length, slot.prompt_logits = 0, None
        self._running[sequence] = slot
        if sequence not in self._paused:
            sequence.cached_tokens = len(slot.tokens)
        if logits is not None and len(slot.tokens) == shared:
            slot.prompt_length, slot.prompt_logits = shared, logits
            sequence.advance(logits)

    def _truncate(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens) and not self._pool.truncate(slot.id, length):
            length = 0
            self._pool.truncate(slot.id, 0)
        del slot.tokens[length:]
        if length < slot.prompt_length:
            slot.prompt_length, slot.prompt_logits = 0, None


def _unread(running: tuple[Sequence, Slot]) -> int:
    sequence, slot = running
    return len(sequence.tokens) - len(slot.tokens)


def _rows(batch: list[Work]) -> int:
    return sum(len(work.tokens) for work in batch)


def _pad_to_even(batch: list[Work]) -> None:
    """The kernels take rows in pairs, and read all the weights once more for one that is left over."""
    last = batch[-1]
    ends_prompt = len(last.slot.tokens) + len(last.tokens) == len(last.sequence.tokens)
    last.padded = ends_prompt and len(last.tokens) >= _WORTH_PADDING and _rows(batch) % 2 == 1
