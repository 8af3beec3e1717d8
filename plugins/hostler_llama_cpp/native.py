"""Loading a llama.cpp model, and passing it a batch."""

import ctypes
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from hostler_llama_cpp import amx, sizes
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.query_process import gpus
from hostler_sdk import LoadError, LoadSpec

# By mmap and mlock.
_LOAD_MODES = {(False, False): 0, (True, False): 1, (False, True): 2, (True, True): 3}
_SPLIT_MODES = {"layer": 1, "tensor": 3}
POOL_FULL = 1
_MAX_LAYERS = 512  # as in llama.cpp


class _Override(ctypes.Structure):
    """A llama_model_tensor_buft_override."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_on_cpu(layers: int, tensors: Sequence[str]) -> ctypes.Array[_Override]:
    """Those of the first `layers` layers, and these. An empty entry ends the list."""
    patterns = [f"^{re.escape(name)}$" for name in tensors]
    if numbers := "|".join(map(str, range(min(layers, _MAX_LAYERS)))):
        patterns.append(rf"^blk\.({numbers})\.ffn_\w+_(ch)?exps\.")
    cpu_buffer_type = llama_cpp.llama_cpp._lib.ggml_backend_cpu_buffer_type
    cpu_buffer_type.restype = ctypes.c_void_p
    overrides = [_Override(pattern.encode(), cpu_buffer_type()) for pattern in patterns]
    return (_Override * (len(overrides) + 1))(*overrides)


def _shares_of_gpus(settings: Mapping[str, Any]) -> list[tuple[ctypes.c_void_p, float]]:
    """Only the GPUs that get layers, since llama.cpp takes memory on each that it is given.

    Even with no layers offloaded it would prefill on a GPU, which may be full or broken.
    """
    if not settings.get("gpu_layers"):
        return []
    shares = settings.get("tensor_split", ())
    if chosen := [(gpu, share) for gpu, share in zip(gpus(), shares, strict=False) if share > 0]:
        return chosen
    main = settings.get("main_gpu")
    # With no share above 0, llama.cpp goes by free memory.
    return [(gpu, 0) for number, gpu in enumerate(gpus()) if main in (None, number)]


def load_model(
    path: Path,
    settings: Mapping[str, Any],
    progress: Callable[[float], None],
    *,
    vocab_only: bool = False,
    repack: bool = True,
) -> llama_cpp.llama_model_p:
    def report(fraction: float, _: object) -> bool:
        progress(fraction)
        return True

    llama_cpp.llama_backend_init()
    amx.disable_if_miscompiled()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = vocab_only
    params.use_extra_bufts = repack
    used = _shares_of_gpus(settings)
    params.n_gpu_layers = settings["gpu_layers"] if used else 0
    params.split_mode = _SPLIT_MODES[settings.get("split_mode", "layer") if used else "layer"]
    devices = (ctypes.c_void_p * (len(used) + 1))(*(gpu for gpu, _ in used))
    params.devices = ctypes.addressof(devices)
    params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*(n for _, n in used))
    overrides = _experts_on_cpu(settings.get("cpu_moe_layers", 0), settings.get("cpu_tensors", ()))
    if len(overrides) > 1:
        params.tensor_buft_overrides = ctypes.addressof(overrides)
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
    if not offloaded:
        if amx.disable_if_miscompiled():
            spec.note(amx.NOTE)
        return "CPU"
    experts = min(layers - 1, spec.settings.get("cpu_moe_layers", 0))
    and_a_part = " and a part" * bool(spec.settings.get("cpu_tensors"))
    but = f", with the experts of {experts}{and_a_part} on CPU" * bool(experts > 0 or and_a_part)
    return f"{offloaded} of {layers} layers on GPU{but}"


def file_type(model: llama_cpp.llama_model_p) -> int:
    return int(llama_cpp.llama_model_ftype(model) & ~llama_cpp.LLAMA_FTYPE_GUESSED)


def active_parameters(model: llama_cpp.llama_model_p) -> int:
    """Roughly those that one token uses. About a tenth of a mixture lies outside its experts."""
    parameters: int = llama_cpp.llama_model_n_params(model)
    architecture = header_text(model, "general.architecture")
    experts = header_text(model, f"{architecture}.expert_count")
    used = header_text(model, f"{architecture}.expert_used_count")
    if not (experts.isdigit() and used.isdigit() and int(experts)):
        return parameters
    return int(parameters * (0.1 + 0.9 * int(used) / int(experts)))


def header_text(model: llama_cpp.llama_model_p, key: str) -> str:
    text = ctypes.create_string_buffer(128)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), text, len(text))
    return text.value.decode(errors="replace")


def is_k_quantized(model: llama_cpp.llama_model_p) -> bool:
    kind = file_type(model)
    named_so = llama_cpp.LLAMA_FTYPE_MOSTLY_Q2_K <= kind <= llama_cpp.LLAMA_FTYPE_MOSTLY_Q6_K
    return named_so and fills_k_quant_blocks(model)


def fills_k_quant_blocks(model: llama_cpp.llama_model_p) -> bool:
    return not llama_cpp.llama_model_n_embd(model) % sizes.K_QUANT_BLOCK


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
        if result not in (0, POOL_FULL):
            raise RuntimeError(f"llama_decode returned {result}: {LOG.failure()}")
        return not result
