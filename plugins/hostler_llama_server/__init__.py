"""What the user's own llama-server would try for a model."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from hostler_llama_cpp import offloading, queries, sizes
from hostler_llama_cpp.offloading import Placement
from hostler_sdk import Attempt, Backend, Build, Gpu, Hardware, PlanRequest, Skip, hookimpl

_DEVICE = re.compile(r"^ +(\w+): (.+) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
_LISTING_SECONDS = 60
# Its context cannot grow, so it starts with enough for a coding agent where that costs little.
_ROOMY_SHARE = 0.25  # of the memory that is free


@dataclass(frozen=True, kw_only=True)
class Planned:
    program: str
    gpus: Sequence[str]  # their names
    mmproj: str | None = None
    adapters: Sequence[Mapping[str, Any]] = ()  # each with its path and scale


class LlamaServerBackend(Backend):
    name = "llama-server"
    description = "GGUF, with your own llama-server: a newer llama.cpp, or a GPU build"
    engine = "hostler_llama_server.engine:LlamaServer"
    formats = ("GGUF",)
    adapter_formats = ("GGUF",)
    options: ClassVar[Mapping[str, Any]] = {
        "gpu_layers": int,
        "cpu_moe_layers": int,
        "split_mode": Literal["layer", "row", "tensor"],
        "batch": int,
        "cache_type_k": Literal[*sizes.CACHE_BITS],
        "cache_type_v": Literal[*sizes.CACHE_BITS],
        "flash_attention": Literal["auto"] | bool,
    }

    def check(self, hardware: Hardware) -> Skip | None:
        if _program():
            return None
        if named := os.environ.get("HOSTLER_LLAMA_SERVER"):
            return Skip(f"{named} is not a program", "Mend HOSTLER_LLAMA_SERVER.")
        return Skip("llama-server is not on the PATH")

    def builds(self, hardware: Hardware, *, gpu: bool) -> list[Build] | Skip:
        return Skip("it is a program of llama.cpp's", "Install that, and put it on the PATH.")

    def remedy_for(self, output: str) -> str:
        is_too_old = "unknown model architecture" in output
        return "This llama-server does not know that architecture. A newer may." * is_too_old

    def devices(self) -> list[Gpu]:
        if not (program := _program()):
            return []
        listing = subprocess.run(
            [program, "--list-devices"],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_LISTING_SECONDS,
            check=False,
        )
        return [
            queries.gpu_of(label, name, int(total) * sizes.MIB, int(free) * sizes.MIB)
            for label, name, total, free in _DEVICE.findall(listing.stdout)
            if int(total)  # BLAS is listed too
        ]

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        """As much on the GPU as llama-server itself finds to fit, and then the CPU."""
        machine = request.hardware
        used = offloading.gpus_of(self.name, machine)
        gpus = tuple(machine.gpus[number] for number in used)
        if mistake := offloading.mistake_in(request.options, gpus):
            return mistake
        request = replace(request, hardware=replace(machine, gpus=gpus))
        attempts = []
        for context in _contexts(request):
            placement = offloading.best_placement(request, context)
            vram = offloading.among_all(placement, used, machine)
            attempts.append(replace(_attempt(request, placement, context), vram_by_gpu=vram))
        if attempts[-1].vram_bytes and "gpu_layers" not in request.options:
            warning = "The GPU could not take the model, so it runs at CPU speed."
            for context in request.context_sizes:
                on_cpu = _attempt(request, offloading.on_cpu(request, context), context)
                attempts.append(replace(on_cpu, warnings=(warning,)))
        return attempts


def _program() -> str | None:
    path = shutil.which(os.environ.get("HOSTLER_LLAMA_SERVER") or "llama-server")
    return path and os.path.abspath(path)  # noqa: PTH100 - a link's own name may matter


def _contexts(request: PlanRequest) -> tuple[int, ...]:
    hardware, roomy = request.hardware, min(sizes.AGENT_CONTEXT, request.max_context_size)
    free = sum(gpu.free_bytes for gpu in hardware.gpus) or hardware.free_ram_bytes
    spare = free - request.model.size_bytes
    is_longer = roomy > request.context_sizes[0]
    if is_longer and sizes.pool_bytes(request, roomy) <= spare * _ROOMY_SHARE:
        return roomy, *request.context_sizes
    return request.context_sizes


def _attempt(request: PlanRequest, placement: Placement, context_size: int) -> Attempt:
    model, hardware = request.model, request.hardware
    planned = Planned(
        program=_program() or "",
        gpus=[gpu.name for gpu in hardware.gpus] if placement.offload.layers else [],
        mmproj=str(model.projector) if model.projector else None,
        adapters=[{"path": str(each.path), "scale": each.scale} for each in model.adapters],
    )
    return Attempt(
        context_size=context_size,
        settings=request.options,
        planned=planned,
        ram_bytes=placement.ram,
        vram_bytes=sum(placement.vram),
        kv_cache_bytes=sizes.pool_bytes(request, context_size),
        weights="native",
        gpu_share=placement.gpu_share,
        on_cpu_by_config=request.options.get("gpu_layers") == 0,
        relayed=True,
    )


@hookimpl
def hostler_backends() -> list[Backend]:
    return [LlamaServerBackend()]
