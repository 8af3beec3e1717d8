"""Embeddings on llama.cpp: many inputs share one pass."""

import ctypes
from pathlib import Path

import llama_cpp
import numpy as np

from hostler_llama_cpp import sizes
from hostler_llama_cpp.adapters import Lora
from hostler_llama_cpp.native import Batch, Span, load_model, placement
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.tokenizer import GgufTokenizer
from hostler_sdk import EncoderEngine, EncoderInput, HuggingFaceTokenizer, LoadError, LoadSpec

POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3, "rank": 4}  # enum llama_pooling_type


class LlamaCppEmbedder(EncoderEngine):
    def __init__(self, spec: LoadSpec, path: Path, tokenizer: HuggingFaceTokenizer | None) -> None:
        super().__init__(spec)
        self._head = spec.settings["head"]
        model = self._model = load_model(
            path, spec.settings, lambda fraction: spec.progress("loading weights", fraction)
        )
        self.placement = placement(spec)
        self._tokenizer = tokenizer or GgufTokenizer(model)
        embeddings = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._tokenizer.vocab_size = min(self._tokenizer.vocab_size, embeddings)
        self._size = 1 if self.reranks else llama_cpp.llama_model_n_embd_out(model)
        # An input must go through whole, since each of its tokens attends to all the others.
        self._capacity = max(spec.context_size, sizes.BATCH_TOKENS)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self._capacity
        params.n_seq_max = sizes.SLOTS
        params.n_threads = params.n_threads_batch = spec.threads
        params.embeddings = params.kv_unified = True
        params.rope_freq_base = spec.settings.get("rope_freq_base", 0)
        params.rope_freq_scale = spec.settings.get("rope_freq_scale", 0)
        params.pooling_type = POOLING_TYPES[self._head["pooling"][0]]
        context = llama_cpp.llama_init_from_model(model, params)
        if context is None:
            raise LoadError(LOG.failure())
        Lora(spec, model).apply_to(context)
        self._context = context
        self._batch = Batch(self._capacity)

    def tokenize(self, text: str, second: str | None, limit: int | None) -> EncoderInput:
        text = self._head.get("prefix", "") + text
        return self._tokenizer.encoder_input(
            text.lower() if self._head.get("lower_case") else text, None, limit
        )

    def compute(self, batch: list[EncoderInput]) -> list[list[float]]:
        # The inputs of one pass share an attention matrix, so a larger pass would only be slower.
        longest = max(len(each.tokens) for each in batch)
        together = max(1, min(sizes.SLOTS, sizes.BATCH_TOKENS // longest))
        return [
            vector
            for start in range(0, len(batch), together)
            for vector in self._pass(batch[start : start + together])
        ]

    def _pass(self, inputs: list[EncoderInput]) -> list[list[float]]:
        if memory := llama_cpp.llama_get_memory(self._context):
            llama_cpp.llama_memory_clear(memory, False)
        spans = [Span(slot, 0, each.tokens, len(each.tokens)) for slot, each in enumerate(inputs)]
        if not self._batch.decode(self._context, spans):
            raise RuntimeError("llama.cpp's KV cache is too small for one batch of inputs")
        rows = (
            llama_cpp.llama_get_embeddings_seq(self._context, slot) for slot in range(len(inputs))
        )
        vectors = np.array(
            [np.frombuffer(ctypes.string_at(row, 4 * self._size), np.float32) for row in rows]
        )
        if self._head.get("normalize"):
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return list(vectors.tolist())
