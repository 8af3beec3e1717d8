"""What llama.cpp would try for a model. Imports no engine."""

import platform
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from hostler_llama_cpp import growth, sizes
from hostler_llama_cpp.convert.support import (
    sliding_window_of,
    text_config_of,
    why_not_an_encoder,
    why_not_convertible,
)
from hostler_sdk import Attempt, Backend, Hardware, ModelFacts, PlanRequest, Skip

_REQUIREMENT = "llama-cpp-python>=0.3.38,<0.3.39"
_GPU_BUILD = (
    "CMAKE_ARGS=-DGGML_CUDA=on "
    f"pip install --force-reinstall --no-cache-dir --no-deps '{_REQUIREMENT}'"
)
_GPU_LIBRARIES = ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan")
_GPU_RUNTIME_BYTES = 512 * sizes.MIB  # the driver's own context, on each device
_REPACKED = ("Q2_K", "Q3_K", "Q4_0", "Q4_K", "IQ4_NL", "MXFP4")
_GROWTH_SHARE = 0.9  # of free memory; the rest allows for error in the estimate
_FIRST_POOL = 1024  # tokens
ALL_LAYERS = -1


class LlamaCppBackend(Backend):
    name = "llama-cpp"
    aliases = ("llama", "llama.cpp", "llamacpp", "llama-cpp-python")
    description = "GGUF, and safetensors by conversion, on CPU or GPU"
    engine = "hostler_llama_cpp.engine:open_engine"
    tasks = ("generate", "embed", "rerank")
    formats = ("GGUF", "safetensors")
    adapter_formats = ("GGUF",)
    requirements = (_REQUIREMENT, "gguf>=0.19,<0.20", "pillow>=11", "tokenizers>=0.22,<0.24")
    options: ClassVar[Mapping[str, Any]] = {
        "gpu_layers": int,
        "tensor_split": list[float],
        "main_gpu": int,
        "cache_type_k": Literal[*sizes.CACHE_BITS],
        "cache_type_v": Literal[*sizes.CACHE_BITS],
        "flash_attention": Literal["auto"] | bool,
        "mmap": bool,
        "mmlock": bool,
        "rope_freq_base": float,
        "rope_freq_scale": float,
        "image_max_tokens": int,
        "quantization": Literal[*sizes.BITS_PER_WEIGHT],
    }

    def check(self, hardware: Hardware) -> Skip | None:
        if not self.find_module("llama_cpp"):
            return Skip("llama-cpp-python is not installed", "hostler backends install llama-cpp")
        return None

    def advice(self, hardware: Hardware) -> str:
        if hardware.gpus and not has_gpu_build(self.find_module("llama_cpp")):
            gpu = hardware.gpus[0].name
            return f"This llama.cpp build cannot use the {gpu}. Rebuild it: {_GPU_BUILD}"
        return ""

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        model = request.model
        if model.format != "GGUF":
            encodes = model.task != "generate"
            if encodes:
                reason = why_not_an_encoder(model.metadata, model.head, model.task)
            else:
                reason = why_not_convertible(model.metadata)
            if reason:
                return Skip(f"cannot convert it to GGUF: {reason}")
            if encodes:  # they are small, and a vector shows rounding that a chosen token does not
                request = replace(request, options={"quantization": "none", **request.options})
        return plan_attempts(request, gpu_build=has_gpu_build(self.find_module("llama_cpp")))


def has_gpu_build(package: Path | None) -> bool:
    return package is not None and any(
        any(package.glob(f"lib/libggml-{kind}*")) for kind in _GPU_LIBRARIES
    )


def plan_attempts(request: PlanRequest, *, gpu_build: bool) -> list[Attempt]:
    """All layers on the GPU, then fewer, then a smaller context, then the CPU.

    The config's values stay.
    """
    contexts, asked = request.context_sizes, request.options.get("gpu_layers")
    if not gpu_build:
        choices = [(0, context) for context in contexts]
    elif asked is not None:
        choices = [(asked, context) for context in contexts]
    else:
        fitting = _layers_that_fit(request, contexts[0])
        fewer = [
            (layers, contexts[0])
            for layers in (fitting, fitting // 2)
            if 0 < layers < _layers(request)
        ]
        smaller = [(fitting // 2, context) for context in contexts[1:2] if fitting > 1]
        choices = [
            (ALL_LAYERS, contexts[0]),
            *fewer,
            *smaller,
            *((0, context) for context in contexts),
        ]
    return [_attempt(request, layers, context, gpu_build) for layers, context in choices]


def _layers(request: PlanRequest) -> int:
    return request.model.shape.layers + 1  # llama.cpp counts the output as a layer


def _layers_that_fit(request: PlanRequest, context_size: int) -> int:
    free = sum(gpu.free_bytes for gpu in request.hardware.gpus)
    if not request.hardware.gpus:  # a kind of GPU whose memory hostler cannot read
        return _layers(request)
    return max(
        n for n in range(_layers(request) + 1) if _memory(request, n, context_size)[1] <= free
    )


def _memory(request: PlanRequest, gpu_layers: int, context_size: int) -> tuple[int, int]:
    """RAM and VRAM."""
    model, total = request.model, _layers(request)
    layered = sizes.weight_bytes(model, request.options)
    layered += model.adapter.path.stat().st_size if model.adapter else 0
    layered += sizes.kv_cache_bytes(model, context_size, request.options)
    layered += (sizes.RECURRENT_SLOTS + 1) * sizes.recurrent_state_bytes(model)
    compute = sizes.compute_bytes(model, context_size, request.options)
    compute += sizes.projector_bytes(model)
    process = sizes.process_bytes(model)
    gpus = request.hardware.gpus
    if gpu_layers == 0 or any(gpu.kind == "metal" for gpu in gpus):  # Apple's GPUs share the RAM
        return layered + compute + process, 0
    on_gpu = layered if gpu_layers < 0 else layered * min(gpu_layers, total) // total
    ram = layered - on_gpu + process
    if not gpus:  # a kind of GPU whose memory hostler cannot read
        return ram, 0
    overhead_per_gpu = compute + _GPU_RUNTIME_BYTES
    return ram, on_gpu + overhead_per_gpu * len(gpus)


def _attempt(request: PlanRequest, gpu_layers: int, context_size: int, gpu_build: bool) -> Attempt:
    ram, vram = _memory(request, gpu_layers, context_size)
    settings = {
        **_mapping(request, gpu_layers, ram),
        **request.options,
        "gpu_layers": gpu_layers,
        **_head(request.model),
    }
    if adapter := request.model.adapter:
        settings |= {
            "lora_adapter": str(adapter.path),
            "lora_scale": adapter.scale,
            "lora_base": adapter.base,
        }
    if sizes.sees(request.model):
        settings["mmproj"] = str(request.model.projector or "converted")
    checkpoint = sizes.checkpoint_bytes(request.model, request.options)
    checkpoints = 0
    if checkpoint and request.model.task == "generate":
        checkpoints = _checkpoint_budget(checkpoint, request.hardware.free_ram_bytes - ram)
        settings["checkpoint_bytes"] = checkpoints
    limit = _growth_limit(request, gpu_layers, context_size, checkpoints)
    if limit:
        more_ram = _memory(request, gpu_layers, limit)[0] - ram
        settings["ram_per_token"] = more_ram // (limit - context_size)
    parked = 0
    if request.model.task == "generate":
        settings["span_tokens"] = sizes.span_tokens(request.model, request.options)
        settings |= _quick_start(request, gpu_layers, context_size)
        if settings.get("mmap") is False and _gains_from_a_prompt_layout(request):
            settings["prompt_layout"] = True
        parked = sizes.parked_bytes(request.model, limit or context_size, request.options)
    return Attempt(
        context_size=context_size,
        prompt_cache_bytes=parked,
        max_context_size=limit,
        settings=settings,
        priority=_priority(request, gpu_build),
        ram_bytes=ram + checkpoints,
        vram_bytes=vram,
        kv_cache_bytes=sizes.kv_cache_bytes(request.model, context_size, request.options),
        warnings=tuple(_warnings(request, gpu_layers, gpu_build)),
    )


def _quick_start(request: PlanRequest, gpu_layers: int, context_size: int) -> dict[str, int]:
    """Clearing the KV pool is half of a load, so it starts small where that risks nothing.

    A GPU's memory must be taken while it is free, and a config's context_size promises its own.
    """
    is_ours_to_choose = len(request.context_sizes) > 1
    keeps_its_rope = _growth_ceiling(request.model, _FIRST_POOL, context_size) == context_size
    quick = gpu_layers == 0 and is_ours_to_choose and keeps_its_rope
    return {"first_pool": _FIRST_POOL} if quick else {}


def _gains_from_a_prompt_layout(request: PlanRequest) -> bool:
    """Only where that was measured, and the config has no word on how weights are held."""
    is_dense = not sizes.header_number(request.model, "expert_count")
    is_free = not {"mmap", "mmlock"} & request.options.keys() and not request.model.adapter
    on_x86 = platform.machine() == "x86_64"
    return _quantization(request).startswith("Q4_K") and is_dense and is_free and on_x86


def _checkpoint_budget(checkpoint: int, spare_ram: int) -> int:
    """The RAM for all checkpoints. Where it is short a model gets fewer, and still loads."""
    most = max(sizes.MAX_CHECKPOINT_BYTES, 2 * checkpoint)
    return max(0, min(sizes.MAX_CHECKPOINTS * checkpoint, most, spare_ram // 2))


def _growth_limit(request: PlanRequest, gpu_layers: int, initial: int, checkpoints: int) -> int:
    """The largest pool that fits, even while it is grown. 0 if that is the initial one."""
    if initial != request.context_sizes[0]:  # a smaller one is for when memory has run out
        return 0
    hardware = request.hardware
    free_vram = sum(gpu.free_bytes for gpu in hardware.gpus)

    def fits(limit: int) -> bool:
        ram, vram = _memory(request, gpu_layers, limit)
        copied = growth.largest_copy(initial, limit)
        ram += checkpoints + sizes.kv_cache_bytes(request.model, copied, request.options)
        return ram <= hardware.free_ram_bytes * _GROWTH_SHARE and vram <= free_vram * _GROWTH_SHARE

    return growth.largest_limit(
        initial, _growth_ceiling(request.model, initial, request.max_context_size), fits
    )


def _growth_ceiling(model: ModelFacts, initial: int, ceiling: int) -> int:
    """Past some lengths llama.cpp would compute the model wrongly."""
    if model.format != "GGUF":  # a conversion leaves the window out
        return min(ceiling, sliding_window_of(text_config_of(model.metadata)) or ceiling)
    # LongRoPE's factors are chosen by the pool's size, so growing past this would spoil its keys.
    original = sizes.header_number(model, "rope.scaling.original_context_length")
    is_yarn = model.metadata.get(f"{model.architecture}.rope.scaling.type") == "yarn"
    return min(ceiling, original) if original >= initial and not is_yarn else ceiling


def _priority(request: PlanRequest, gpu_build: bool) -> int:
    if request.model.format == "GGUF":
        return 80  # other engines must unpack it to many times its size
    leaves_gpu_idle = bool(request.hardware.gpus) and not gpu_build
    return 30 if leaves_gpu_idle else 60  # any engine on the GPU beats this one on the CPU


def _quantization(request: PlanRequest) -> str:
    if request.model.format == "GGUF":
        return request.model.quantization.upper()
    return str(request.options.get("quantization", "")).upper()


def _mapping(request: PlanRequest, gpu_layers: int, ram: int) -> dict[str, bool]:
    """llama.cpp repacks some types for the CPU. A mapped file would then be in memory twice."""
    repacked = _quantization(request).startswith(_REPACKED) or platform.machine() == "aarch64"
    if repacked and gpu_layers == 0 and ram <= request.hardware.free_ram_bytes:
        return {"mmap": False}
    return {}


def _head(model: ModelFacts) -> dict[str, Any]:
    if model.task == "generate":
        return {}
    if model.task == "rerank":
        is_a_probability = model.architecture.startswith("qwen3")  # llama.cpp makes it one
        head = {"sigmoid": not is_a_probability, **model.head, "pooling": ["rank"]}
        if model.format != "GGUF":
            head["second_segment"] = model.shape.vocab_size
        return {"head": head}
    pooling_type = model.metadata.get(f"{model.architecture}.pooling_type", 0)
    pooling = {2: "cls", 3: "lasttoken"}.get(pooling_type, "mean")
    return {"head": model.head or {"pooling": [pooling], "normalize": True}}


def _warnings(request: PlanRequest, gpu_layers: int, gpu_build: bool) -> list[str]:
    asked, total = request.options.get("gpu_layers"), _layers(request)
    warnings = []
    if request.model.format == "GGUF" and "quantization" in request.options:
        warnings.append("quantization has no effect on a GGUF file, which is used as it is.")
    if not gpu_build and (asked or (asked is None and request.hardware.gpus)):
        subject = f"gpu_layers: {asked} has no effect" if asked else "The GPU is not used"
        warnings.append(
            f"{subject}: this llama.cpp build is CPU-only, so the model runs at CPU speed. "
            f"To use an NVIDIA GPU, leave gpu_layers unset and run: {_GPU_BUILD}"
        )
    elif 0 < gpu_layers < total // 2:
        remedy = (
            "Remove gpu_layers to offload all that fit."
            if asked
            else "A smaller quantisation would fit."
        )
        warnings.append(
            f"Only {gpu_layers} of {total} layers are on the GPU (gpu_layers: {gpu_layers}), "
            f"so the model runs at about CPU speed. {remedy}"
        )
    elif gpu_build and gpu_layers == 0 and asked is None:
        warnings.append("The GPU could not take the model, so it runs at CPU speed.")
    return warnings
