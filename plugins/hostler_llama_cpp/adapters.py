"""A LoRA adapter. It belongs to a model, and each of that model's contexts must be given it."""

import ctypes
import os

import llama_cpp

from hostler_llama_cpp.native_log import LOG
from hostler_sdk import LoadError, LoadSpec


class Lora:
    def __init__(self, spec: LoadSpec, model: llama_cpp.llama_model_p) -> None:
        self._native = None
        if "lora_adapter" not in spec.settings:
            return
        path, self._scale = spec.settings["lora_adapter"], spec.settings["lora_scale"]
        self._native = llama_cpp.llama_adapter_lora_init(model, os.fsencode(path))
        if not self._native:
            base = spec.settings["lora_base"] or "another model"
            problem = f"the adapter {path}, made for {base}, does not fit {spec.path.name}"
            raise LoadError(f"{problem}: {LOG.failure()}")
        spec.note(f"applies the adapter {path} at scale {self._scale:g}")

    def apply_to(self, context: llama_cpp.llama_context_p) -> None:
        if self._native:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(self._native)
            if llama_cpp.llama_set_adapters_lora(
                context, adapters, 1, (ctypes.c_float * 1)(self._scale)
            ):
                raise LoadError(f"the adapter could not be applied: {LOG.failure()}")
