"""hostler's own CPU kernels: whether a model gets them, and putting them inside llama.cpp."""

import ctypes
import functools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import llama_cpp

from hostler_llama_cpp import amx
from hostler_llama_cpp.kernels.building import (
    HEADERS,
    UnusableError,
    checked_library,
    usable_instruction_sets,
)
from hostler_llama_cpp.native import file_type, fills_k_quant_blocks
from hostler_sdk import LoadSpec

_PINNED = "0.3.38"  # ggml_private.h describes this one
installed: list[ctypes.CDLL] = []


def start_building(spec: LoadSpec) -> None:
    """So that the few seconds of a first build pass during a conversion."""
    if not _obstacle(spec.settings):
        _build()


def activate(spec: LoadSpec) -> str:
    """Call it before a model computes. Returns the kernels' name, or nothing for llama.cpp's."""
    for library in installed:  # a process may load more than once
        library.hostler_enable(False)
    try:
        if reason := _obstacle(spec.settings):
            raise UnusableError(reason)
        while wait([_build()], timeout=0.5).not_done:
            spec.progress("compiling kernels", None)
        install(path := _build().result()).hostler_enable(True)
    except UnusableError as error:
        spec.note(f"uses llama.cpp's own kernels, since {error}")
        return ""
    remark = "where they apply (kernels: false turns them off)"
    spec.note(f"uses hostler's kernels for {instruction_set()} {remark}")
    return path.stem


def instruction_set() -> str:
    return usable_instruction_sets()[0]


def multiply_most_of(model: llama_cpp.llama_model_p) -> bool:
    kind = file_type(model)
    is_low_bit = kind == llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0 or (
        llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_S <= kind <= llama_cpp.LLAMA_FTYPE_MOSTLY_Q6_K
    )
    return kind == llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0 or (is_low_bit and fills_k_quant_blocks(model))


@functools.cache
def _build() -> Future[Path]:
    return ThreadPoolExecutor(1).submit(checked_library, instruction_set())


def _obstacle(settings: Mapping[str, Any]) -> str:
    if settings.get("kernels") is False:
        return "the config sets kernels: false"
    has_experts_on_cpu = settings.get("cpu_moe_layers") or settings.get("cpu_tensors")
    if settings.get("gpu_layers") == -1 and not has_experts_on_cpu:
        return "the whole model is on the GPU"
    if not (usable := usable_instruction_sets()):
        return "hostler's need Linux and AVX2"
    if amx.is_used():
        return "hostler's have not been measured against its AMX"
    if b"AVX512" in llama_cpp.llama_print_system_info() and "AVX-512" not in usable:
        return "hostler's have not been measured against its AVX-512 without VNNI"
    if llama_cpp.__version__ != _PINNED or not (HEADERS / "ggml.h").exists():
        return f"hostler's are made for llama-cpp-python {_PINNED}, with its headers"
    return ""


@functools.cache
def install(path: Path) -> ctypes.CDLL:
    """They stay off until `hostler_enable`."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnusableError(f"hostler's do not load: {error}") from None
    library.hostler_install(bytes(path.with_suffix(".crashed")))
    installed.append(library)
    return library
