"""Reads a failure: would smaller settings help, and what should the user do?"""

import re

_RESOURCES = re.compile(
    r"out of (device |host )?memory|OutOf(Device)?Memory|(failed|unable) to allocate"
    r"|can(no|')t allocate|bad_alloc|MemoryError|insufficient VRAM|(CUDA|ROCm|HIP) error"
    r"|cuda(Malloc|Error)|CUBLAS_STATUS|DeviceLost|no kernel image|NVIDIA driver",
    re.IGNORECASE,
)
_GPU_MEMORY = re.compile(
    r"(CUDA|HIP|ROCm|MPS).*out of memory|OutOfDeviceMemory|CUBLAS_STATUS_ALLOC_FAILED"
)
_REMEDIES = (
    (
        r"undefined symbol",
        "A native extension was built for another version of torch or CUDA. Reinstall {backend}.",
    ),
    (
        r"SIGILL",
        "The engine was built for a CPU with instructions that this one lacks. "
        "Rebuild it on this machine.",
    ),
    (
        r"No module named '(\w+)",
        "The Python module {0} is missing. Run hostler doctor for the command that installs it.",
    ),
    (
        r"(lib[\w.+-]+): cannot open shared object",
        "The system library {0} is missing. Install it, or rebuild the engine.",
    ),
    (
        r"unknown model architecture",
        "This llama.cpp does not know that architecture. "
        "A newer llama-server may: put one on the PATH, and hostler tries it.",
    ),
    (
        r"SIGKILL",
        "The kernel probably killed it for lack of memory. "
        "Lower context_size or use a smaller quantisation.",
    ),
    (
        _RESOURCES.pattern,
        "Memory or the GPU gave out. "
        "Lower context_size or gpu_layers, or use a smaller quantisation.",
    ),
)


def lacked_resources(evidence: str) -> bool:
    return "SIGKILL" in evidence or _RESOURCES.search(evidence) is not None


def gpu_ran_out(evidence: str) -> bool:
    """If so, a smaller attempt can serve the request that crashed this one."""
    return _GPU_MEMORY.search(evidence) is not None


def remedy_for(backend: str, evidence: str) -> str:
    for pattern, remedy in _REMEDIES:
        if found := re.search(pattern, evidence, re.IGNORECASE):
            return remedy.format(*found.groups(), backend=backend)
    return ""
