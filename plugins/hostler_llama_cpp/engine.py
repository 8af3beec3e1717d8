"""Continuous batching on llama.cpp: all sequences share each decode."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import llama_cpp

from hostler_llama_cpp import kernels, sizes
from hostler_llama_cpp.context import Context
from hostler_llama_cpp.convert.cache import load_converted, load_converted_projector
from hostler_llama_cpp.drafting import open_draft_model
from hostler_llama_cpp.encoder import LlamaCppEmbedder, LlamaCppReranker
from hostler_llama_cpp.identity import Identity
from hostler_llama_cpp.native import active_parameters, file_type, is_k_quantized, placement
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.passes import gpu_pass_sizes, own_pass_sizes, pass_sizes
from hostler_llama_cpp.settings import Planned
from hostler_llama_cpp.tokenizer import GgufTokenizer
from hostler_llama_cpp.weights import Layouts
from hostler_sdk import (
    HuggingFaceTokenizer,
    LoadError,
    LoadSpec,
    PassSizes,
    Picture,
    ScheduledEngine,
)

if TYPE_CHECKING:
    from hostler_llama_cpp.projector import Projector


def open_engine(spec: LoadSpec) -> "LlamaCppEmbedder | LlamaCppEngine":
    engine_class: type[LlamaCppEmbedder | LlamaCppEngine] = LlamaCppEngine
    if head := spec.planned(Planned).head:
        engine_class = LlamaCppReranker if head["pooling"] == ["rank"] else LlamaCppEmbedder
    if not spec.path.is_dir():
        return engine_class(spec, spec.path, None)
    if not head:
        kernels.start_building(spec)
    # The folder's own tokenizer and template, so that prompts are the same on every backend.
    tokenizer = HuggingFaceTokenizer(spec.path)
    return load_converted(spec, tokenizer, lambda path: engine_class(spec, path, tokenizer))


class LlamaCppEngine(ScheduledEngine):
    no_pictures_reason = (
        "This model has no projector, so it takes text only. If it has one, put that "
        "mmproj file beside its GGUF, or name it as mmproj in its config."
    )

    def __init__(self, spec: LoadSpec, path: Path, tokenizer: HuggingFaceTokenizer | None) -> None:
        super().__init__(spec)
        adapters = [Path(each["path"]) for each in spec.planned(Planned).adapters]
        LOG.buffers.clear()  # a conversion loads models too
        files = [path, *adapters, *_projector_sources(spec)]
        own_kernels = kernels.activate(spec)
        identity = Identity(spec, files, own_kernels)
        layouts = Layouts(spec, path, identity.is_current, own_kernels=bool(own_kernels))
        model = layouts.repacked
        if not llama_cpp.llama_model_has_decoder(model) or llama_cpp.llama_model_has_encoder(model):
            raise LoadError("it is an encoder-decoder model, and only decoder models are supported")
        self.placement = placement(spec)
        # Clearing the KV cache and reading the vocabulary each take a while.
        with ThreadPoolExecutor(1) as beside:
            vocabulary = beside.submit(lambda: tokenizer or GgufTokenizer(model))
            self._context = Context(layouts, spec)
        self.tokenizer = vocabulary.result()
        # Past the pool's own limit, the supervisor loads the model again.
        self.context_size = max(self._context.limit, spec.max_context_size)
        if spec.max_context_size:
            limit = self._context.limit
            by_loading = f", past {limit} by a new load" * (limit < self.context_size)
            spec.note(
                f"the context starts at {spec.context_size} tokens and grows on demand to "
                f"{self.context_size}{by_loading} (set context_size to fix it)"
            )
        taken = (f"{size / sizes.MIB:.0f} MiB of {place}" for place, size in LOG.buffers.items())
        spec.note(f"llama.cpp has allocated {' and '.join(taken)}")
        if layouts.has_two:
            spec.note(
                "long prompts are read with the weights as the file has them, and answers are "
                "written with a repacked copy (setting mmap keeps to the copy)"
            )
        self.concurrency = min(sizes.ACTIVE_SEQUENCES, self._context.slots)
        passes = _passes(spec, model, own_kernels=bool(own_kernels))
        self._projector = self._open_projector(spec, model)
        self.schedule(
            spec,
            self._context,
            passes,
            identity=identity.digest,
            is_current=identity.is_current,
            vision_encoder=self._projector,
            draft_model=open_draft_model(spec, model),
        )

    def _open_projector(self, spec: LoadSpec, model: llama_cpp.llama_model_p) -> "Projector | None":
        if (mmproj := spec.planned(Planned).mmproj) is None:
            if spec.path.is_dir():
                self.no_pictures_reason = "This model takes text only. Use a vision model."
            return None
        from hostler_llama_cpp.projector import Projector

        def load(path: Path) -> Projector:
            projector = Projector(spec, path, model, self._context)
            spec.note(f"vision encoder: {path}")
            return projector

        if spec.path.is_dir():  # if this fails, another backend may see with it
            return load_converted_projector(spec, load)
        path = Path(mmproj)
        try:
            return load(path)
        except LoadError as error:
            self.no_pictures_reason = (
                f"The model takes text only, since its projector {path.name} did not load: "
                f"{str(error).rstrip('.')}. Download the one that was made for this model."
            )
            spec.warn(self.no_pictures_reason)
            return None

    def picture_tokens(self, picture: Picture) -> list[int]:
        assert self._projector is not None
        return self._projector.tokens_of(picture)


def _passes(spec: LoadSpec, model: llama_cpp.llama_model_p, *, own_kernels: bool) -> PassSizes:
    offloaded, _ = LOG.gpu_layers
    batch = sizes.batch_tokens(spec.settings)
    if offloaded:
        return gpu_pass_sizes(batch)
    if own_kernels and kernels.multiply_most_of(model):
        return own_pass_sizes(
            batch=batch,
            instruction_set=kernels.instruction_set(),
            active_parameters=active_parameters(model),
            threads=spec.threads,
            eight_bit=file_type(model) == llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
        )
    return pass_sizes(
        batch=batch,
        parameters=llama_cpp.llama_model_n_params(model),
        heads=llama_cpp.llama_model_n_head(model),
        threads=spec.threads,
        k_quantized=is_k_quantized(model),
        cpu_features=llama_cpp.llama_print_system_info().decode(),
    )


def _projector_sources(spec: LoadSpec) -> list[Path]:
    """The files that decide a picture's embeddings. A folder's weights are in its conversion."""
    if (mmproj := spec.planned(Planned).mmproj) is None:
        return []
    return [spec.path / "preprocessor_config.json" if spec.path.is_dir() else Path(mmproj)]
