"""Continuous batching on llama.cpp: all sequences share each decode."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp

from hostler_llama_cpp import sizes
from hostler_llama_cpp.batching import pass_sizes
from hostler_llama_cpp.context import Context
from hostler_llama_cpp.convert.cache import load_converted
from hostler_llama_cpp.embedder import LlamaCppEmbedder
from hostler_llama_cpp.identity import Identity
from hostler_llama_cpp.layouts import Layouts
from hostler_llama_cpp.native import is_k_quantized, placement
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.parking import STEP_BYTES, Parking
from hostler_llama_cpp.scheduler import Scheduler
from hostler_llama_cpp.tiers.disk import DiskTier
from hostler_llama_cpp.tiers.ram import RamTier
from hostler_llama_cpp.tokenizer import GgufTokenizer
from hostler_sdk import (
    BatchEngine,
    HuggingFaceTokenizer,
    LoadError,
    LoadSpec,
    PromptCache,
    Sequence,
)


def open_engine(spec: LoadSpec) -> "LlamaCppEmbedder | LlamaCppEngine":
    engine_class = LlamaCppEmbedder if "head" in spec.settings else LlamaCppEngine
    if not spec.path.is_dir():
        return engine_class(spec, spec.path, None)
    # The folder's own tokenizer and template, so that prompts are the same on every backend.
    tokenizer = HuggingFaceTokenizer(spec.path)
    return load_converted(spec, tokenizer, lambda path: engine_class(spec, path, tokenizer))


class LlamaCppEngine(BatchEngine):
    scores_prompts = True

    def __init__(self, spec: LoadSpec, path: Path, tokenizer: HuggingFaceTokenizer | None) -> None:
        super().__init__(spec)
        identity = Identity(spec, [path])
        layouts = Layouts(spec, path, identity.is_current)
        model = layouts.repacked
        if not llama_cpp.llama_model_has_decoder(model) or llama_cpp.llama_model_has_encoder(model):
            raise LoadError("it is an encoder-decoder model, and only decoder models are supported")
        self.placement = placement(spec)
        # Clearing the KV cache and reading the vocabulary each take a while.
        with ThreadPoolExecutor(1) as beside:
            vocabulary = beside.submit(lambda: tokenizer or GgufTokenizer(model))
            self._context = Context(layouts, spec)
        self.tokenizer = vocabulary.result()
        self.context_size = self._context.limit
        if spec.max_context_size:
            spec.note(
                f"the context starts at {spec.context_size} tokens and grows on demand to "
                f"{self.context_size} (set context_size to fix it)"
            )
        if layouts.has_two:
            spec.note(
                "long prompts are read with the weights as the file has them, and answers are "
                "written with a repacked copy (setting mmap keeps to the copy)"
            )
        self.concurrency = min(sizes.ACTIVE_SEQUENCES, self._context.slots)
        offloaded, layers = LOG.gpu_layers
        passes = pass_sizes(
            parameters=llama_cpp.llama_model_n_params(model),
            threads=spec.threads,
            on_gpu=0 < offloaded == layers,
            k_quantized=is_k_quantized(model),
            cpu_features=llama_cpp.llama_print_system_info().decode(),
        )
        self._ram = RamTier(spec.prompt_cache.ram_bytes)
        self._disk = self._open_disk_tier(spec.prompt_cache, identity)
        parking = Parking(self._context, identity.digest, self._ram, self._disk)
        self._scheduler = Scheduler(self._context, passes, parking)

    def _open_disk_tier(self, cache: PromptCache, identity: Identity) -> DiskTier | None:
        if cache.folder is None:
            return None
        return DiskTier(
            cache.folder,
            cache.disk_bytes,
            backlog_limit=lambda: max(self._ram.capacity - self._ram.used, 4 * STEP_BYTES),
            is_current=identity.is_current,
        )

    @property
    def prompt_cache_bytes(self) -> int:
        return self._ram.used

    def resize_prompt_cache(self, ram_bytes: int) -> None:
        self._ram.resize(ram_bytes)

    def close(self) -> None:
        if self._disk is not None:
            self._disk.flush()
            self._scheduler.persist_all()  # whatever the writer had no room for
            self._disk.flush()

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self._scheduler.cancel(sequence)

    def step(self) -> None:
        self._scheduler.step()
