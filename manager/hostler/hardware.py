"""What this process may use of the machine: cgroup and affinity limits count."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from hostler_sdk import Gpu, Hardware
from hostler_sdk._shared import cgroups
from hostler_sdk._shared.cgroups import read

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


def probe(root: Path = Path("/")) -> Hardware:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for limit, used in cgroups.memory_limits(root):
        total = min(total, limit)
        free = min(free, max(0, limit - used))
    threads = _cores(root)
    for quota in _cpu_quotas(root):
        # Rounded down: a thread that the kernel throttles makes all the others wait for it.
        threads = min(threads, max(1, int(quota)))
    return Hardware(
        threads=threads, total_ram_bytes=total, free_ram_bytes=free, gpus=_gpus(total, free)
    )


def cpu_description() -> str:
    info = dict(_pairs(read(Path("/proc/cpuinfo")).splitlines()))
    name = info.get("model name", platform.machine())
    flags = (info.get("flags") or info.get("Features", "")).split()
    features = " ".join(feature for feature in (*_FEATURES, *_ARM_FEATURES) if feature in flags)
    return f"{name} ({features})" if features else name


def _pairs(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        key, _, value = line.partition(":")
        yield key.strip(), value.strip()


def _cores(root: Path) -> int:
    """Physical cores only: a second thread on a core adds no memory bandwidth."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        # The logical CPUs of one core list the same siblings, so that list identifies the core.
        siblings = read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or str(cpu))  # where the topology is hidden, each CPU counts as a core
    return len(cores)


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Each cgroup's CPU limit, in cores."""
    for group in cgroups.groups(root, "cpu"):
        words = read(group / "cpu.max").split()
        if not words:  # cgroup v1
            words = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        # With no limit, the quota is "max" or -1.
        if len(words) == 2 and all(word.isdigit() for word in words):
            quota, period = words
            yield int(quota) / int(period)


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
