"""A llama.cpp model and context, behind the few operations that the engine needs."""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hostler_llama_cpp import growth, sizes
from hostler_llama_cpp.batching import PAD_TOKEN, Work
from hostler_llama_cpp.native_log import LOG
from hostler_sdk import LoadError, LoadSpec

_CACHE_TYPES = {  # enum ggml_type
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
}
# By mmap and mlock.
_LOAD_MODES = {(False, False): 0, (True, False): 1, (False, True): 2, (True, True): 3}
_FLASH_ATTENTION = {"auto": -1, False: 0, True: 1}
_POOL_FULL = 1
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # the recurrent state and the window


def load_model(
    path: Path,
    settings: Mapping[str, Any],
    progress: Callable[[float], None],
    *,
    vocab_only: bool = False,
) -> llama_cpp.llama_model_p:
    def report(fraction: float, _: object) -> bool:
        progress(fraction)
        return True

    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = vocab_only
    params.n_gpu_layers = settings.get("gpu_layers", 0)
    params.main_gpu = settings.get("main_gpu", 0)
    no_devices = ctypes.c_void_p(None)
    if params.n_gpu_layers == 0:
        # With no layers offloaded llama.cpp would still prefill on the GPU, which may be broken.
        params.devices = ctypes.addressof(no_devices)
    if split := settings.get("tensor_split"):
        devices = max(len(split), llama_cpp.llama_max_devices())
        params.tensor_split = (ctypes.c_float * devices)(*split)
    if "mmap" in settings or "mmlock" in settings:
        params.load_mode = _LOAD_MODES[settings.get("mmap", True), settings.get("mmlock", False)]
    params.progress_callback = llama_cpp.llama_progress_callback(report)
    model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(
        bytes(path), params
    )
    if model is None:
        raise LoadError(LOG.failure())
    return model


def placement(spec: LoadSpec) -> str:
    """Where the layers of the model that was just loaded really are."""
    offloaded, layers = LOG.gpu_layers
    if not offloaded and spec.settings.get("gpu_layers"):
        spec.warn(
            "llama.cpp found no GPU that it can use, so the model runs at CPU speed. "
            "Check the driver."
        )
    return f"{offloaded} of {layers} layers on GPU" if offloaded else "CPU"


def is_k_quantized(model: llama_cpp.llama_model_p) -> bool:
    kind: int = llama_cpp.llama_model_ftype(model) & ~llama_cpp.LLAMA_FTYPE_GUESSED
    named_so = llama_cpp.LLAMA_FTYPE_MOSTLY_Q2_K <= kind <= llama_cpp.LLAMA_FTYPE_MOSTLY_Q6_K
    return named_so and not llama_cpp.llama_model_n_embd(model) % sizes.K_QUANT_BLOCK


class Span(NamedTuple):
    """Consecutive tokens of one slot."""

    slot: int
    start: int
    tokens: list[int]
    outputs: int  # how many of the last tokens have an output


class Batch:
    def __init__(self, capacity: int) -> None:
        self._native: Any = llama_cpp.llama_batch_init(capacity, 0, 1)

    def decode(self, context: Any, spans: list[Span]) -> bool:
        """False means that the pool is full."""
        native, row = self._native, 0
        for slot, start, tokens, outputs in spans:
            for offset, token in enumerate(tokens):
                native.token[row] = token
                native.pos[row] = start + offset
                native.n_seq_id[row] = 1
                native.seq_id[row][0] = slot
                native.logits[row] = offset >= len(tokens) - outputs
                row += 1
        native.n_tokens = row
        result = llama_cpp.llama_decode(context, native)
        if result not in (0, _POOL_FULL):
            raise RuntimeError(f"llama_decode returned {result}: {LOG.failure()}")
        return not result


def _context_params(spec: LoadSpec, slots: int) -> llama_cpp.llama_context_params:
    settings = spec.settings
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_batch = params.n_ubatch = sizes.BATCH_TOKENS
    params.n_seq_max = slots
    params.n_outputs_max = sizes.MAX_OUTPUTS
    params.n_threads = params.n_threads_batch = spec.threads
    params.kv_unified = True  # lets sequences share a prefix's cells
    params.swa_full = True  # keeps cells that have left a sliding window, until they are needed
    params.type_k = _CACHE_TYPES[settings.get("cache_type_k", "f16")]
    params.type_v = _CACHE_TYPES[settings.get("cache_type_v", "f16")]
    params.flash_attn_type = _FLASH_ATTENTION[settings.get("flash_attention", "auto")]
    params.rope_freq_base = settings.get("rope_freq_base", 0)
    params.rope_freq_scale = settings.get("rope_freq_scale", 0)
    return params


def _as_array(data: bytearray) -> Any:
    return (ctypes.c_uint8 * len(data)).from_buffer(data)


class Context:
    """One KV pool that all sequences share."""

    size: int  # in tokens; it may grow to `limit`

    def __init__(self, model: llama_cpp.llama_model_p, spec: LoadSpec) -> None:
        self._model, self._spec = model, spec
        only_recurrent = llama_cpp.llama_model_is_recurrent(model)
        self.recurrent = only_recurrent or llama_cpp.llama_model_is_hybrid(model)
        self.slots = sizes.RECURRENT_SLOTS if self.recurrent else sizes.SLOTS
        self._window = llama_cpp.llama_model_n_swa(model)
        self.checkpoint_bytes = 0
        if self.recurrent or self._window:
            self.checkpoint_bytes = spec.settings.get(
                "checkpoint_bytes", sizes.MAX_CHECKPOINT_BYTES
            )
        self.limit = max(spec.context_size, spec.max_context_size)
        # llama.cpp caps the batch at the pool's size.
        if not self._open(max(spec.context_size, sizes.BATCH_TOKENS)):
            raise LoadError(LOG.failure())
        if only_recurrent:  # its state is as large after any number of tokens
            self.size = self.limit
        vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        # A view of llama.cpp's buffer, once there is one. Only the latest run's rows may be read.
        self._logits: NDArray[np.float32] = np.empty((sizes.MAX_OUTPUTS, vocab_size), np.float32)
        self._logits_address = 0
        self._batch = Batch(sizes.BATCH_TOKENS)

    def _open(self, size: int) -> bool:
        params = _context_params(self._spec, self.slots)
        params.n_ctx = size
        context = llama_cpp.llama_init_from_model(self._model, params)
        if context is None:
            return False
        self._context = context
        self._memory: Any = llama_cpp.llama_get_memory(context)
        self.size = llama_cpp.llama_n_ctx(context)
        return True

    def grow(self, needed: int) -> bool:
        """llama.cpp cannot resize a pool, so its contents move to a new one by way of a copy."""
        if needed > self.limit:
            return False
        copy_bytes = llama_cpp.llama_state_get_size(self._context)
        spare = self._spec.free_ram_bytes() - copy_bytes
        per_token = self._spec.settings.get("ram_per_token", 0)
        choices = growth.next_sizes(needed, self.limit)
        affordable = [size for size in choices if (size - self.size) * per_token <= spare]
        if not affordable:
            return False
        try:
            state = bytearray(copy_bytes)
        except MemoryError:
            return False
        if not llama_cpp.llama_state_get_data(self._context, _as_array(state), len(state)):
            raise RuntimeError(f"The KV cache could not be copied: {LOG.failure()}")
        llama_cpp.llama_free(self._context)  # first, or a GPU would have to hold both pools
        grown = any(self._open(size) for size in affordable)
        reopened = grown or self._open(self.size)
        LOG.errors.clear()  # or a refused size would be named as the cause of a later failure
        if not reopened:
            raise MemoryError("The KV cache could not be allocated again.")
        if not llama_cpp.llama_state_set_data(self._context, _as_array(state), len(state)):
            raise RuntimeError(f"The KV cache could not be moved: {LOG.failure()}")
        return grown

    def can_rewind(self, slot: int, length: int) -> bool:
        if self.recurrent:
            return False
        if not self._window:
            return True
        # Any sequence may take a cell that has left the window, even with `swa_full`. Truncating
        # would still succeed, and the next token would attend to a window with a hole in it.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, length - self._window)

    def save(self, slot: int) -> bytearray:
        state = bytearray(llama_cpp.llama_state_seq_get_size_ext(self._context, slot, _PARTIAL))
        arguments = _as_array(state), len(state), slot, _PARTIAL
        if not llama_cpp.llama_state_seq_get_data_ext(self._context, *arguments):
            raise RuntimeError(f"A checkpoint could not be saved: {LOG.failure()}")
        return state

    def restore(self, slot: int, state: bytearray) -> bool:
        arguments = _as_array(state), len(state), slot, _PARTIAL
        restored = llama_cpp.llama_state_seq_set_data_ext(self._context, *arguments)
        LOG.errors.clear()
        return bool(restored)

    def truncate(self, slot: int, length: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1))

    def share(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def run(self, batch: list[Work], slots: list[int]) -> list[NDArray[np.float32]] | None:
        """Each work's rows of logits, valid until the next run; or None if the pool is full."""
        spans = []
        for work, slot in zip(batch, slots, strict=True):
            spans.append(Span(slot, work.start, work.tokens, work.outputs))
            if work.padded:
                spans.append(Span(slot, work.end, [PAD_TOKEN], outputs=0))
        if not self._batch.decode(self._context, spans):
            return None
        if any(work.outputs for work in batch):
            self._view_logits()
        ends = itertools.accumulate(work.outputs for work in batch)
        return [
            self._logits[end - work.outputs : end] for work, end in zip(batch, ends, strict=True)
        ]

    def _view_logits(self) -> None:
        pointer = llama_cpp.llama_get_logits(self._context)
        address = ctypes.addressof(pointer.contents)
        if address != self._logits_address:  # wrapping it is slow, and it seldom moves
            self._logits_address = address
            self._logits = np.ctypeslib.as_array(pointer, self._logits.shape)
