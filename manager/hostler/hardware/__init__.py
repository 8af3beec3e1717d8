"""What this process may use of the machine: cgroup and affinity limits count."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from hostler.hardware import gpus
from hostler.hardware.cpu import cpu_description, cpu_features, usable_cores
from hostler_sdk import Gpu, Hardware
from hostler_sdk.shared import cgroups

__all__ = ["cpu_description", "probe"]


def probe(root: Path = Path("/"), listed: Mapping[str, Sequence[Gpu]] | None = None) -> Hardware:
    """`listed` has each backend's own list of devices."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for limit, used in cgroups.memory_limits(root):
        total = min(total, limit)
        free = min(free, max(0, limit - used))
    found = gpus.merged(gpus.known_to_drivers(total, free), listed or {})
    return Hardware(
        threads=usable_cores(root),
        total_ram_bytes=total,
        free_ram_bytes=free,
        cpu_features=cpu_features(),
        gpus=tuple(gpus.with_dedicated_memory(gpu, total, root) for gpu in found),
        cuda_version=gpus.cuda_version() if any(gpu.kind == "cuda" for gpu in found) else "",
        unlisted_gpus=() if found else gpus.makers_in_kernel(root),
    )
