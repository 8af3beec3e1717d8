"""The GPUs, as their drivers, the engines and the kernel show them."""

import contextlib
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from hostler_sdk import Gpu
from hostler_sdk.shared.cgroups import read

T = TypeVar("T")
_MAKERS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}  # by PCI id
_METAL_SHARE = 2 / 3  # of the RAM: the least that Metal allows. An engine gives the true limit.

# CUDA puts its fastest device first. With this, its numbers are NVML's and nvidia-smi's.
os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def merged(known: Sequence[Gpu], listed: Mapping[str, Sequence[Gpu]]) -> tuple[Gpu, ...]:
    """Each GPU once. Where an engine lists one, its figures and its order stand."""
    gpus: list[Gpu] = []
    for backend, devices in listed.items():
        for device in devices:
            place = _twin_of(device, gpus, not_listed_by=backend)
            if place is None:
                gpus.append(replace(device, listed_by=(backend,)))
            else:
                gpus[place] = replace(gpus[place], listed_by=(*gpus[place].listed_by, backend))
    # An engine that uses the same driver has listed all that can be used of it, such as MIG slices.
    settled = {gpu.kind for gpu in gpus}
    for device in (each for each in known if each.kind not in settled):
        twins = (n for n, gpu in enumerate(gpus) if gpu.name == device.name)
        place = next((n for n in twins if gpus[n].kind != device.kind), None)
        if place is None:
            gpus.append(device)
        else:  # listed through Vulkan, but other engines can reach it through CUDA
            gpus[place] = replace(gpus[place], kind=device.kind)
    return tuple(gpus)


def _twin_of(device: Gpu, gpus: list[Gpu], not_listed_by: str) -> int | None:
    for place, gpu in enumerate(gpus):
        if gpu.name == device.name and not_listed_by not in gpu.listed_by:
            return place
    return None


def with_dedicated_memory(gpu: Gpu, total_ram: int, root: Path | None = None) -> Gpu:
    """What the firmware has given to an integrated GPU is no part of the RAM that Linux shows."""
    if not gpu.shares_ram:
        return gpu
    files = root.glob("sys/class/drm/renderD*/device/mem_info_vram_total") if root else ()
    stated = [int(text) for text in map(read, files) if text.isdigit()]
    return replace(gpu, dedicated_bytes=max(0, gpu.total_bytes - total_ram, *stated))


def makers_in_kernel(root: Path) -> tuple[str, ...]:
    vendors = (read(node / "device/vendor") for node in root.glob("sys/class/drm/renderD*"))
    return tuple(sorted({_MAKERS[vendor] for vendor in vendors if vendor in _MAKERS}))


def known_to_drivers(total_ram: int, free_ram: int) -> tuple[Gpu, ...]:
    """Those that can be found without an engine."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        limit = int(total_ram * _METAL_SHARE)
        return (_sharing_ram("Apple GPU", "metal", limit, min(limit, free_ram)),)
    return _ask_nvidia(lambda nvml: _nvidia_gpus(nvml, total_ram, free_ram)) or ()


def cuda_version() -> str:
    number = _ask_nvidia(lambda nvml: nvml.nvmlSystemGetCudaDriverVersion())
    return f"{number // 1000}.{number % 1000 // 10}" if number else ""


def _ask_nvidia(question: Callable[[Any], T]) -> T | None:
    """None without its driver."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    return None


def _nvidia_gpus(nvml: Any, total_ram: int, free_ram: int) -> tuple[Gpu, ...]:
    def describe(device: Any) -> Gpu:
        name = nvml.nvmlDeviceGetName(device)
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(device)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            return _sharing_ram(name, "cuda", total_ram, free_ram)  # it has no memory of its own
        return Gpu(name=name, kind="cuda", total_bytes=memory.total, free_bytes=memory.free)

    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting and setting.startswith("MIG-"):  # a process can use only one slice
        return (describe(nvml.nvmlDeviceGetHandleByUUID(setting.split(",")[0])),)
    devices = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return visible_gpus({nvml.nvmlDeviceGetUUID(each): describe(each) for each in devices}, setting)


def _sharing_ram(name: str, kind: str, total: int, free: int) -> Gpu:
    return Gpu(name=name, kind=kind, total_bytes=total, free_bytes=free, shares_ram=True)


def visible_gpus(by_uuid: dict[str, Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """NVML lists every device, but CUDA sees only those that CUDA_VISIBLE_DEVICES names."""
    if setting is None:
        return tuple(by_uuid.values())
    visible = []
    for word in setting.split(","):
        gpu = _gpu_named(word.strip(), by_uuid)
        if gpu is None:
            break  # CUDA ignores everything after an entry that names no device
        visible.append(gpu)
    return tuple(visible)


def _gpu_named(word: str, by_uuid: dict[str, Gpu]) -> Gpu | None:
    """A device is named by its index, or by the start of its UUID."""
    if not word:
        return None
    for index, (uuid, gpu) in enumerate(by_uuid.items()):
        if word == str(index) or uuid.startswith(word):
            return gpu
    return None
