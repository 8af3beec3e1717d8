"""What this process may use of the machine: cgroup and affinity limits count."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from hostler_sdk import Gpu, Hardware

_FEATURES = (
    "avx",
    "avx2",
    "fma",
    "f16c",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_int8",
)
_ARM_FEATURES = ("asimd", "asimddp", "i8mm", "sve")
# The files of cgroup v2 and v1: the limit, the use, and the key for file cache in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def probe(root: Path = Path("/")) -> Hardware:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for limit, used in _memory_limits(root):
        total, free = min(total, limit), min(free, max(0, limit - used))
    # Rounded down: a thread that the kernel throttles makes all the others wait for it.
    threads = min([_cores(root), *(max(1, int(quota)) for quota in _cpu_quotas(root))])
    return Hardware(
        threads=threads, total_ram_bytes=total, free_ram_bytes=free, gpus=_gpus(total, free)
    )


def cpu_description() -> str:
    lines = dict(_pairs(_read(Path("/proc/cpuinfo")).splitlines()))
    flags = (lines.get("flags") or lines.get("Features", "")).split()
    features = " ".join(feature for feature in (*_FEATURES, *_ARM_FEATURES) if feature in flags)
    return lines.get("model name", platform.machine()) + (f" ({features})" if features else "")


def _pairs(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        key, _, value = line.partition(":")
        yield key.strip(), value.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cores(root: Path) -> int:
    """Physical cores only: a second thread on a core adds no memory bandwidth."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    folder = root / "sys/devices/system/cpu"
    return len(
        {
            _read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu
            for cpu in os.sched_getaffinity(0)
        }
    )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, since the tightest limit may be on any of them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            yield int(words[0]) / int(words[1])


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    for group in _cgroups(root, "memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            if (limit := _read(group / limit_file)).isdigit():
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                # The kernel drops file cache to make room, so it is not use.
                cache = sum(
                    int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("inactive", "active")
                )
                yield int(limit), int(_read(group / use_file) or 0) - cache


def _gpus(total_ram: int, free_ram: int) -> tuple[Gpu, ...]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return (Gpu(name="Apple GPU", kind="metal", total_bytes=total_ram, free_bytes=free_ram),)
    import pynvml

    found: dict[str, Gpu] = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                memory = pynvml.nvmlDeviceGetMemoryInfo(device)
                found[pynvml.nvmlDeviceGetUUID(device)] = Gpu(
                    name=pynvml.nvmlDeviceGetName(device),
                    kind="cuda",
                    total_bytes=memory.total,
                    free_bytes=memory.free,
                )
        finally:
            pynvml.nvmlShutdown()
    return visible_gpus(found, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(by_uuid: dict[str, Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """NVML lists every device, but CUDA sees only those in CUDA_VISIBLE_DEVICES, up to the first unknown."""
    if setting is None:
        return tuple(by_uuid.values())
    visible = []
    for word in map(str.strip, setting.split(",")):
        named = (
            gpu
            for n, (uuid, gpu) in enumerate(by_uuid.items())
            if word == str(n) or uuid.startswith(word)
        )
        if not word or (gpu := next(named, None)) is None:
            break
        visible.append(gpu)
    return tuple(visible)
