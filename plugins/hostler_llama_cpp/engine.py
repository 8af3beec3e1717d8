"""Continuous batching on llama.cpp: all sequences share each decode."""

from pathlib import Path

import llama_cpp

from hostler_llama_cpp import sizes
from hostler_llama_cpp.embedder import LlamaCppEmbedder
from hostler_llama_cpp.native import Context, load_model, placement
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.scheduler import Scheduler
from hostler_llama_cpp.tokenizer import GgufTokenizer
from hostler_sdk import BatchEngine, HuggingFaceTokenizer, LoadError, LoadSpec, Sequence

# Roughly the weights that one CPU thread multiplies in a second.
_WEIGHTS_PER_THREAD_SECOND = 30e9
_SMALLEST_EFFICIENT_CHUNK = 64


def open_engine(spec: LoadSpec) -> "LlamaCppEmbedder | LlamaCppEngine":
    path, tokenizer = spec.path, None
    if path.is_dir():
        from hostler_llama_cpp.convert.cache import converted

        # The folder's own tokenizer and template, so that prompts are the same on every backend.
        tokenizer = HuggingFaceTokenizer(path)
        path = converted(spec, tokenizer)
    return (LlamaCppEmbedder if "head" in spec.settings else LlamaCppEngine)(spec, path, tokenizer)


class LlamaCppEngine(BatchEngine):
    scores_prompts = True

    def __init__(self, spec: LoadSpec, path: Path, tokenizer: HuggingFaceTokenizer | None) -> None:
        super().__init__(spec)
        model = load_model(path, spec.settings, lambda fraction: spec.progress("loading weights", fraction))
        if not llama_cpp.llama_model_has_decoder(model) or llama_cpp.llama_model_has_encoder(model):
            raise LoadError("it is an encoder-decoder model, and only decoder models are supported")
        self.tokenizer = tokenizer or GgufTokenizer(model)
        self.placement = placement(spec)
        self._context = Context(model, spec)
        self.concurrency = min(sizes.ACTIVE_SEQUENCES, self._context.slots)
        # A step should take about a second at most, since cancellation acts between steps.
        per_second = int(spec.threads * _WEIGHTS_PER_THREAD_SECOND / llama_cpp.llama_model_n_params(model))
        offloaded, layers = LOG.gpu_layers
        if offloaded and offloaded == layers:
            per_second = 4 * sizes.BATCH_TOKENS
        self._scheduler = Scheduler(
            self._context,
            chunk_alone=_chunk(per_second, sizes.BATCH_TOKENS),
            chunk_beside_streams=_chunk(per_second // 4, sizes.BATCH_TOKENS - sizes.MAX_OUTPUTS),
        )

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self._scheduler.cancel(sequence)

    def step(self) -> None:
        self._scheduler.step()


def _chunk(tokens: int, limit: int) -> int:
    return min(limit, max(1, tokens // _SMALLEST_EFFICIENT_CHUNK) * _SMALLEST_EFFICIENT_CHUNK)
