"""LoRA adapters. They belong to a model, and each of that model's contexts must be given them."""

import ctypes
import os

import llama_cpp

from hostler_llama_cpp.native_log import LOG
from hostler_sdk import LoadError, LoadSpec


class Lora:
    def __init__(self, spec: LoadSpec, model: llama_cpp.llama_model_p) -> None:
        self._natives, self._scales = [], []
        for adapter in spec.settings.get("adapters", ()):
            path, scale = adapter["path"], adapter["scale"]
            native = llama_cpp.llama_adapter_lora_init(model, os.fsencode(path))
            if not native:
                base = adapter["base"] or "another model"
                problem = f"the adapter {path}, made for {base}, does not fit {spec.path.name}"
                raise LoadError(f"{problem}: {LOG.failure()}")
            self._natives.append(native)
            self._scales.append(scale)
            spec.note(f"applies the adapter {path} at scale {scale:g}")

    def apply_to(self, context: llama_cpp.llama_context_p) -> None:
        if count := len(self._natives):
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*self._natives)
            scales = (ctypes.c_float * count)(*self._scales)
            if llama_cpp.llama_set_adapters_lora(context, adapters, count, scales):
                raise LoadError(f"the adapters could not be applied: {LOG.failure()}")
