"""A llama.cpp context and its KV pool, behind the few operations that the scheduler needs."""

import ctypes
import itertools
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hostler_llama_cpp import sizes
from hostler_llama_cpp.native import Batch, Span
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.settings import Planned, context_params
from hostler_llama_cpp.tiles import position_of
from hostler_llama_cpp.weights import Layouts, Lora
from hostler_sdk import BatchEntry, KvModel, LoadError, LoadSpec, Tile

_WHOLE = 0
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # the recurrent state and the window


def _context_params(spec: LoadSpec, slots: int) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    for name, value in context_params(spec.settings).items():
        setattr(params, name, value)
    params.n_seq_max = slots
    params.n_threads = params.n_threads_batch = spec.threads
    return params


def _buffer(size: int) -> memoryview:
    """Unlike a bytearray it is not cleared first, which would hold up every other thread."""
    return np.empty(size, np.uint8).data


def _as_array(data: memoryview) -> Any:
    # A pointer, since ctypes would keep an array type for each length for ever.
    return np.frombuffer(data, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


class Context(KvModel):
    """One KV pool that all sequences share."""

    native: llama_cpp.llama_context_p  # replaced whenever the pool moves

    def __init__(self, layouts: Layouts, spec: LoadSpec) -> None:
        model = self._model = layouts.repacked
        self._layouts, self._spec = layouts, spec
        self._lora = Lora(spec, model)
        only_recurrent = llama_cpp.llama_model_is_recurrent(model)
        self.recurrent = only_recurrent or llama_cpp.llama_model_is_hybrid(model)
        self._window = llama_cpp.llama_model_n_swa(model)
        self.needs_checkpoints = self.recurrent or bool(self._window)
        self.slots = sizes.CHECKPOINTED_SLOTS if self.needs_checkpoints else sizes.SLOTS
        self._scratch = self.slots  # one more sequence, through which blocks come and go
        self.tiles: dict[int, list[Tile]] = {}  # by slot
        planned = self._planned = spec.planned(Planned)
        if self.needs_checkpoints:
            budget = planned.checkpoint_bytes
            self.checkpoint_bytes = sizes.MAX_CHECKPOINT_BYTES if budget is None else budget
        self.limit = max(spec.context_size, planned.growth_limit)
        self.planned_size = spec.context_size
        first_size = min(spec.context_size, planned.first_pool or spec.context_size)
        batch = sizes.batch_tokens(spec.settings)
        # llama.cpp caps the batch at the pool's size.
        if not self._open(model, max(first_size, batch)):
            raise LoadError(LOG.failure())
        if only_recurrent:  # its state is as large after any number of tokens
            self.size = self.limit = max(self.limit, spec.max_context_size)
        vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        # A view of llama.cpp's buffer, once there is one. Only the latest run's rows may be read.
        self._logits: NDArray[np.float32] = np.empty((sizes.MAX_OUTPUTS, vocab_size), np.float32)
        self._logits_address = 0
        self._batch = Batch(batch)
        self._empty_checkpoint = self.save(self._scratch)

    def _open(self, model: llama_cpp.llama_model_p, size: int) -> bool:
        params = _context_params(self._spec, self.slots + 1)
        params.n_ctx = size
        context = llama_cpp.llama_init_from_model(model, params)
        if context is None:
            return False
        self._lora.apply_to(context)
        self._model, self.native = model, context
        self._memory: Any = llama_cpp.llama_get_memory(context)
        self.size = llama_cpp.llama_n_ctx(context)
        return True

    def grow(self, needed: int) -> bool:
        if needed > self.limit:
            return False
        if needed <= self.planned_size:  # the plan has reserved this much
            return self._move(self._model, [self.planned_size])
        spare = self._spec.free_ram_bytes() - llama_cpp.llama_state_get_size(self.native)
        per_token = self._planned.ram_per_token
        choices = sizes.next_sizes(needed, self.limit)
        affordable = [size for size in choices if (size - self.size) * per_token <= spare]
        return bool(affordable) and self._move(self._model, affordable)

    @property
    def in_prompt_layout(self) -> bool:
        return self._model is not self._layouts.repacked

    def enter_prompt_layout(self) -> None:
        """If the model has one, and there is RAM to spare."""
        if not self._layouts.has_two:
            return
        spare = self._spec.free_ram_bytes() - llama_cpp.llama_state_get_size(self.native)
        if (mapped := self._layouts.map(spare)) and not self._move(mapped, [self.size]):
            llama_cpp.llama_model_free(mapped)

    def leave_prompt_layout(self) -> None:
        mapped = self._model
        if self._move(self._layouts.repacked, [self.size]):
            llama_cpp.llama_model_free(mapped)

    def _move(self, model: llama_cpp.llama_model_p, choices: list[int]) -> bool:
        """A context's size and weights are fixed, so its pool moves to a new one by way of a copy.

        That has the first of the sizes that can be allocated. If none can, all is as before.
        """
        try:
            state = _buffer(llama_cpp.llama_state_get_size(self.native))
        except MemoryError:
            return False
        if not llama_cpp.llama_state_get_data(self.native, _as_array(state), len(state)):
            raise RuntimeError(f"The KV cache could not be copied: {LOG.failure()}")
        llama_cpp.llama_free(self.native)  # first, or a GPU would have to hold both pools
        moved = any(self._open(model, size) for size in choices)
        reopened = moved or self._open(self._model, self.size)
        LOG.errors.clear()  # or a refused size would be named as the cause of a later failure
        if not reopened:
            raise MemoryError("The KV cache could not be allocated again.")
        if not llama_cpp.llama_state_set_data(self.native, _as_array(state), len(state)):
            raise RuntimeError(f"The KV cache could not be moved: {LOG.failure()}")
        return moved

    def position(self, slot: int, index: int) -> int:
        """The scheduler counts tokens, and llama.cpp positions. Pictures make them differ."""
        tiles = self.tiles.get(slot)
        return position_of(tiles, index) if tiles else index

    def _lend(self, source: int, target: int, slot: int, start: int, end: int) -> None:
        """Give `target` the cells that are `slot`'s tokens from `start` to `end`."""
        positions = self.position(slot, start), self.position(slot, end)
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, *positions)

    def can_rewind(self, slot: int, length: int) -> bool:
        if self.recurrent:
            return False
        if not self._window:
            return True
        # Any sequence may take a cell that has left the window. Truncating would still succeed,
        # and the next token would attend to a window with a hole in it.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, self.position(slot, length) - self._window)

    def save(self, slot: int) -> memoryview:
        return self._get_state(slot, _PARTIAL)

    def restore(self, slot: int, state: memoryview) -> bool:
        return self._set_state(slot, state, _PARTIAL)

    def export_cells(self, slot: int, start: int, end: int) -> memoryview:
        """llama.cpp saves whole sequences only, so the block is lent to one of its own."""
        self._lend(slot, self._scratch, slot, start, end)
        if self.needs_checkpoints:
            # The recurrent state comes with any block. It is large, and tells of later tokens.
            self.restore(self._scratch, self._empty_checkpoint)
        state = self._get_state(self._scratch, _WHOLE)
        self.truncate(self._scratch, 0)
        return state

    def import_cells(self, slot: int, state: memoryview, start: int, end: int) -> bool:
        if fits := self._set_state(self._scratch, state, _WHOLE):
            self._lend(self._scratch, slot, slot, start, end)
        self.truncate(self._scratch, 0)
        return fits

    def _get_state(self, slot: int, flags: int) -> memoryview:
        state = _buffer(llama_cpp.llama_state_seq_get_size_ext(self.native, slot, flags))
        arguments = _as_array(state), len(state), slot, flags
        if not llama_cpp.llama_state_seq_get_data_ext(self.native, *arguments):
            raise RuntimeError(f"A sequence could not be saved: {LOG.failure()}")
        return state

    def _set_state(self, slot: int, state: memoryview, flags: int) -> bool:
        arguments = _as_array(state), len(state), slot, flags
        with LOG.muted():  # a full pool is no fault
            return bool(llama_cpp.llama_state_seq_set_data_ext(self.native, *arguments))

    def truncate(self, slot: int, length: int) -> bool:
        return bool(
            llama_cpp.llama_memory_seq_rm(self._memory, slot, self.position(slot, length), -1)
        )

    def share(self, source: int, target: int, length: int) -> None:
        self._lend(source, target, source, 0, length)
        self.tiles[target] = self.tiles.get(source, [])

    def run(self, batch: list[BatchEntry], slots: list[int]) -> list[NDArray[np.float32]] | None:
        """Each work's rows of logits, valid until the next run; or None if the pool is full."""
        spans = []
        for entry, slot in zip(batch, slots, strict=True):
            spans.append(Span(slot, self.position(slot, entry.start), entry.tokens, entry.outputs))
            if entry.padded:
                spans.append(Span(slot, self.position(slot, entry.end), entry.rows[-1:], outputs=0))
        if not self._batch.decode(self.native, spans):
            return None
        if any(entry.outputs for entry in batch):
            self._view_logits()
        ends = itertools.accumulate(entry.outputs for entry in batch)
        return [
            self._logits[end - entry.outputs : end] for entry, end in zip(batch, ends, strict=True)
        ]

    def _view_logits(self) -> None:
        pointer = llama_cpp.llama_get_logits(self.native)
        address = ctypes.addressof(pointer.contents)
        if address != self._logits_address:  # wrapping it is slow, and it seldom moves
            self._logits_address = address
            self._logits = np.ctypeslib.as_array(pointer, self._logits.shape)
