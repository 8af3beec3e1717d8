"""The loop of continuous batching: admit, schedule, run, postprocess. It touches no tensors."""

from collections import deque
from typing import Any

from hostler_sdk._engine import DraftModel, Sequence, common_length
from hostler_sdk._kv_model import BatchEntry, KvModel, PassSizes, VisionEncoder
from hostler_sdk._runtime.scheduling.batching import BatchPolicy
from hostler_sdk._runtime.scheduling.images import ImagePrefill
from hostler_sdk._runtime.scheduling.prefix_cache import Match, PrefixCache, Slot
from hostler_sdk._runtime.scheduling.tiers.offloading import CacheTiers, PendingRestore
from hostler_sdk.shared.errors import HostlerError

# A shared prefix shorter than this is cheaper to compute again than to wait a step for.
_MIN_AWAITED_PREFIX = 16
# So much of a prompt goes to the disk before its answer, which a crash might never let end.
_LONG_PROMPT = 1024
# So many tokens repay the two moves of the pool, to the prompt layout and back.
_MIN_FOR_PROMPT_LAYOUT = 1536


class Scheduler:
    def __init__(
        self,
        model: KvModel,
        sizes: PassSizes,
        tiers: CacheTiers,
        vision_encoder: VisionEncoder | None = None,
        draft_model: DraftModel | None = None,
    ) -> None:
        self._model, self._tiers = model, tiers
        self._cache = PrefixCache(model, tiers.offload)
        self._images = ImagePrefill(vision_encoder, model, self._cache)
        self._policy = BatchPolicy(sizes, draft_model)
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Slot] = {}  # oldest first
        self._restoring: dict[Sequence, PendingRestore] = {}  # running, but still being restored
        self._unsaved: list[Slot] = []  # whose long prompt the last step finished
        self._prompt_lengths: dict[Sequence, int] = {}
        self._preempted: set[Sequence] = set()
        self._awaiting_prefix: set[Sequence] = set()
        # From a preemption until a sequence ends. Otherwise the preempted one would come straight
        # back, and fill the pool again.
        self._admission_closed = False
        self._retry_without_drafts = False
        self._growth_failed = False

    def add(self, sequence: Sequence) -> None:
        self._prompt_lengths[sequence] = len(sequence.tokens)
        self._waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        del self._prompt_lengths[sequence]
        self._preempted.discard(sequence)
        self._awaiting_prefix.discard(sequence)
        self._restoring.pop(sequence, None)
        if slot := self._running.pop(sequence, None):
            self._tiers.persist(slot)
            self._cache.release(slot)
            self._admission_closed = False
        else:
            self._waiting.remove(sequence)

    def persist_all(self) -> None:
        for slot in self._cache.slots:
            self._tiers.persist_the_rest(slot)

    def step(self) -> None:
        while self._unsaved:  # only now, so that the first token did not wait for it
            self._tiers.persist(self._unsaved.pop())
        self._admit()
        self._fit_long_sequences()
        self._restore()
        self._choose_layout()
        if not self._images.compute_next(self._computing()):
            self._relieve_full_pool()
            return
        batch = self._schedule()
        if not batch:
            return
        logits = self._run(batch)
        if logits is None:
            self._relieve_full_pool()  # the next step tries again
            return
        self._retry_without_drafts = False
        for entry, rows in zip(batch, logits, strict=True):
            self._postprocess(entry, rows)
            self._cache.reached(self._running[entry.sequence])

    def _admit(self) -> None:
        """Give waiting sequences a slot each, with as much of their prompt as is cached."""
        for sequence in list(self._waiting):
            if self._admission_closed or not self._cache.has_idle_slot:
                return
            if sequence.finished:
                continue
            # A cached token has no logits, so a prompt that is to be scored reuses nothing.
            reuses = not sequence.wants_prompt_logits
            match = self._cache.match(sequence.tokens if reuses else [], sequence.cache_salt)
            if reuses and self._await_prefix(sequence, match.length):
                self._awaiting_prefix.add(sequence)
                continue
            # One that has no room for its prefix takes over that slot when it is idle.
            if self._make_room(match):
                self._waiting.remove(sequence)
                self._start(sequence, match)

    def _make_room(self, match: Match) -> bool:
        while not self._cache.make_room(match):
            if self._growth_failed or not self._grow(self._model.size + 1):
                return False
        return True

    def _await_prefix(self, sequence: Sequence, cached: int) -> bool:
        """Whether a running sequence is about to compute enough more of this prompt to wait for."""
        # A wait that has begun is seen out, to the last shared token.
        least_gain = 1 if sequence in self._awaiting_prefix else _MIN_AWAITED_PREFIX
        for other, slot in self._running.items():
            if other.cache_salt != sequence.cache_salt:
                continue
            shared = common_length(other.tokens, sequence.tokens)
            length = self._cache.shareable_length(len(sequence.tokens), shared)
            # A slot that has passed that length without a checkpoint will never be of use.
            if length >= cached + least_gain and len(slot.tokens) < length:
                self._cache.request_checkpoint(slot, length)
                return True
        return False

    def _start(self, sequence: Sequence, match: Match) -> None:
        salt, may_be_kept = sequence.cache_salt, sequence.cache_prompt
        slot = self._cache.acquire(sequence.tokens, match, salt, may_be_kept=may_be_kept)
        self._running[sequence] = slot
        self._cache.plan_checkpoints(slot, self._prompt_lengths[sequence], match)
        self._images.start(sequence, slot)
        reusable = [] if sequence.wants_prompt_logits else sequence.tokens
        if restore := self._tiers.find(reusable, salt, len(slot.tokens)):
            self._restoring[sequence] = restore
        else:
            self._begin_computing(sequence, slot)

    def _restore(self) -> None:
        """Bring the next part of each offloaded prefix into its slot."""
        for sequence, restore in list(self._restoring.items()):
            slot = self._running[sequence]
            if sequence.finished:
                continue
            if self._model.size < self._model.planned_size and not self._growth_failed:
                self._grow(self._model.size + 1)  # or restoring might evict for no reason
            if self._tiers.advance(restore, slot, sequence.tokens, self._cache):
                sequence.note_prefill(len(slot.tokens))
                continue
            del self._restoring[sequence]
            self._cache.reached(slot)
            if slot.tokens and sequence not in self._preempted:
                sequence.tokens_from_ram = restore.from_ram
                sequence.tokens_from_disk = restore.from_disk
            self._begin_computing(sequence, slot)

    def _begin_computing(self, sequence: Sequence, slot: Slot) -> None:
        self._images.complete_tile(sequence, slot)
        if sequence not in self._preempted:  # usage tells of the first admission
            sequence.cached_tokens = len(slot.tokens)
        if slot.prompt_logits is not None:  # a repeated prompt needs no pass for its first token
            sequence.advance(slot.prompt_logits)

    def _fit_long_sequences(self) -> None:
        """Grow the pool for a sequence that it could not hold even alone, or else fail that one."""
        for sequence in self._running:
            length = len(sequence.tokens)
            if length > self._model.size and not sequence.finished and not self._grow(length):
                sequence.fail(_out_of_memory(length, self._model.size))

    def _grow(self, needed: int) -> bool:
        grown = self._model.grow(needed)
        if not grown and needed <= self._model.limit and self._tiers.ram.clear():
            grown = self._model.grow(needed)
        self._growth_failed = not grown
        return grown

    def _computing(self) -> dict[Sequence, Slot]:
        return {
            sequence: slot
            for sequence, slot in self._running.items()
            if not sequence.finished and sequence not in self._restoring
        }

    def _choose_layout(self) -> None:
        uncomputed = [
            len(each.tokens) - len(slot.tokens) for each, slot in self._computing().items()
        ]
        if not uncomputed:
            return
        if not self._model.in_prompt_layout:
            is_decoding = min(uncomputed) == 1  # such an answer would pause for the move
            if max(uncomputed) >= _MIN_FOR_PROMPT_LAYOUT and not is_decoding:
                self._model.enter_prompt_layout()
        elif max(uncomputed) == 1:
            self._model.leave_prompt_layout()

    def _schedule(self) -> list[BatchEntry]:
        computed, stops = {}, {}
        for sequence, slot in self._computing().items():
            tile_start = self._images.next_start(slot)
            if tile_start != len(slot.tokens):
                computed[sequence] = len(slot.tokens)
            if lengths := slot.planned if tile_start is None else {tile_start, *slot.planned}:
                stops[sequence] = min(lengths)
        # A recurrent model cannot take back a rejected draft, and a full pool cannot hold one.
        speculate = not self._model.recurrent and not self._retry_without_drafts
        return self._policy.schedule(
            computed, speculate=speculate, stops=stops, large=self._model.in_prompt_layout
        )

    def _run(self, batch: list[BatchEntry]) -> list[Any] | None:
        slots = [self._running[entry.sequence].id for entry in batch]
        return self._model.run(batch, slots)

    def _postprocess(self, entry: BatchEntry, rows: Any) -> None:
        """Record what the pass wrote, then sample from its logits and verify the draft."""
        sequence = entry.sequence
        slot = self._running[sequence]
        self._cache.extend(slot, entry.rows)
        if entry.padded:
            self._cache.truncate(slot, entry.end)
        prompt_length = self._prompt_lengths[sequence]
        if entry.end < prompt_length:
            sequence.note_prefill(entry.end)
        elif entry.start < prompt_length and prompt_length - sequence.cached_tokens >= _LONG_PROMPT:
            self._unsaved.append(slot)
        for position, logits in enumerate(rows, entry.end - entry.outputs):
            following = position + 1
            if following < len(sequence.tokens):  # still inside the prompt
                sequence.score(position, logits)
                continue
            self._cache.keep_prompt_logits(slot, following, logits)
            sampled = sequence.advance(logits)
            # A draft token stands only if it is the one sampled, so drafts never change the
            # distribution.
            draft_accepted = following < len(slot.tokens) and slot.tokens[following] == sampled
            if sequence.finished or not draft_accepted:
                self._cache.truncate(slot, following)
                return

    def _relieve_full_pool(self) -> None:
        """Take the cheapest measure that is left: evict, drop the drafts, grow, or preempt."""
        is_small = self._model.size < self._model.planned_size
        if is_small and not self._growth_failed and self._grow(self._model.size + 1):
            return
        if self._cache.evict():
            return
        if not self._retry_without_drafts:
            self._retry_without_drafts = True
            return
        # A failed growth can be slow, so only a sequence that has no other way tries again.
        if not self._growth_failed and self._grow(self._model.size + 1):
            return
        self._preempt_newest()

    def _preempt_newest(self) -> None:
        """It goes to the head of the queue, and its tokens are restored or prefilled later."""
        if len(self._running) < 2:
            raise RuntimeError("The KV cache is too small for a single sequence.")
        sequence, slot = self._running.popitem()
        self._restoring.pop(sequence, None)
        self._cache.discard(slot)
        self._waiting.appendleft(sequence)
        self._preempted.add(sequence)
        self._admission_closed = True


def _out_of_memory(needed: int, size: int) -> HostlerError:
    # Clients retry "overloaded" as it is. This code, and the first sentence's wording, make an
    # agent shorten its conversation.
    return HostlerError(
        "context_length_exceeded",
        "The prompt is too long: it is longer than the model's context length. "
        f"The request needs a context of {needed} tokens, but there is not enough free memory now "
        f"to grow it from {size}. Shorten the request, or unload another model. A context_size "
        "in the model's config reserves the memory when it loads.",
        needed_context=needed,
    )
