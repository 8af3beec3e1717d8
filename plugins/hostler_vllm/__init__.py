"""What vLLM would try for a model. Imports no engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from hostler_sdk import Attempt, Backend, Gpu, Hardware, PlanRequest, Skip, hookimpl

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_PROCESS_BYTES = 3 * 2**30  # its server and its engine, each with torch
_GPU_RUNTIME_BYTES = 2 * 2**30  # the CUDA context, activations and captured graphs, on each GPU
# Its context cannot grow, so it starts with enough for a coding agent where that fits.
_ROOMY_CONTEXT = 32768
_MAX_CONTEXTS = 8
_CACHE_SHARE = 0.5  # of the VRAM that the weights leave, beyond one context
_CACHE_MARGIN = 1.05  # it works in whole blocks, and keeps some back
_CONCURRENCY = 32


@dataclass(frozen=True, kw_only=True)
class Planned:
    max_num_seqs: int
    architecture: str
    sees: bool
    gpus: Sequence[str]  # their names


class VllmBackend(Backend):
    name = "vllm"
    description = "safetensors, AWQ, GPTQ and FP8 on NVIDIA GPUs, with vLLM"
    engine = "hostler_vllm.engine:Vllm"
    formats = ("safetensors", "AWQ", "GPTQ")
    # vLLM pins llguidance, which the relay does not use.
    requirements = ("httpx2>=2.12", "llguidance", "psutil>=6", "vllm>=0.36,<0.37")
    install_bytes = 12 * 2**30
    options: ClassVar[Mapping[str, Any]] = {
        "dtype": Literal["float32", "float16", "bfloat16"],
        "tensor_parallel_size": int,
        "gpu_memory_utilization": float,
        "enforce_eager": bool,
        "tool_call_parser": str,
        "reasoning_parser": str,
        "trust_remote_code": bool,
    }

    def check(self, hardware: Hardware) -> Skip | None:
        if not _cuda_gpus(hardware):
            return Skip("no CUDA device")
        if not self.find_module("vllm"):
            return Skip("vLLM is not installed", "hostler backends install vllm", installable=True)
        return None

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        classes = request.model.metadata.get("architectures") or _GENERATORS
        if not any(str(name).endswith(_GENERATORS) for name in classes):
            return Skip(f"{classes[0]} is not a causal language model")
        gpus = _cuda_gpus(request.hardware)
        count = request.options.get("tensor_parallel_size", 1)
        if not 1 <= count <= len(gpus):
            return Skip(f"tensor_parallel_size is {count}", f"Set it from 1 to {len(gpus)}.")
        if not 0 < request.options.get("gpu_memory_utilization", 1) <= 1:
            return Skip("gpu_memory_utilization is a share", "Set it above 0, and at most to 1.")
        roomy = min(_ROOMY_CONTEXT, request.max_context_size)
        contexts = filter(None, (roomy, *request.context_sizes))
        return [_attempt(request, gpus[:count], context) for context in contexts]


def _cuda_gpus(hardware: Hardware) -> list[Gpu]:
    return [gpu for gpu in hardware.gpus if gpu.kind == "cuda"]


def _attempt(request: PlanRequest, gpus: list[Gpu], context_size: int) -> Attempt:
    """Left to itself vLLM takes nearly all of a GPU, and no other model could stay."""
    model, options = request.model, request.options
    width = 4 if options.get("dtype") == "float32" else 2
    is_unquantised = model.quantization in ("F16", "BF16", "F32")
    weights = width * model.parameters if is_unquantised else model.size_bytes
    fixed = weights + _GPU_RUNTIME_BYTES * len(gpus)
    one_context = int(width * model.shape.kv_values_per_token * context_size * _CACHE_MARGIN)
    # Each GPU takes an equal part, so the smallest decides.
    free = min(gpu.free_bytes for gpu in gpus) * len(gpus)
    total = min(gpu.total_bytes for gpu in gpus) * len(gpus)
    more = max(0, int((free - fixed - one_context) * _CACHE_SHARE))
    vram = fixed + min(one_context + more, _MAX_CONTEXTS * one_context)
    if share := options.get("gpu_memory_utilization"):
        vram = max(int(share * total), fixed + one_context)
    used = [any(gpu is each for each in gpus) for gpu in request.hardware.gpus]
    return Attempt(
        context_size=context_size,
        settings={"gpu_memory_utilization": round(min(1, vram / total), 3), **options},
        planned=Planned(
            max_num_seqs=_CONCURRENCY,
            architecture=model.architecture,
            sees="vision_config" in model.metadata,
            gpus=[gpu.name for gpu in gpus],
        ),
        weights="native",
        relayed=True,
        ram_bytes=_PROCESS_BYTES + (vram if gpus[0].shares_ram else 0),
        vram_bytes=vram,
        vram_by_gpu=tuple(vram // len(gpus) * is_used for is_used in used),
        kv_cache_bytes=vram - fixed,
    )


@hookimpl
def hostler_backends() -> list[Backend]:
    return [VllmBackend()]
