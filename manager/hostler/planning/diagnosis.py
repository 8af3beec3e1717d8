"""Reads a failure: would smaller settings help, and what should the user do?"""

import contextlib
import re
from collections.abc import Mapping

from hostler.backends.registry import Plugins, describe_exception
from hostler_sdk import Backend, Hardware
from hostler_sdk.v1 import manager_pb2 as pb

_RESOURCES = re.compile(
    r"out of (device |host )?memory|OutOf(Device)?Memory|(failed|unable) to allocate"
    r"|can(no|')t allocate|bad_alloc|MemoryError|insufficient VRAM|(CUDA|ROCm|HIP) error"
    r"|cuda(Malloc|Error)|CUBLAS_STATUS|DeviceLost|no kernel image|NVIDIA driver"
    r"|no available memory|available KV cache memory \(|less than desired GPU memory",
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


def remedy_for(backend: Backend, evidence: str) -> str:
    """The plugin's own, or else one for a failure that any engine can have."""
    with contextlib.suppress(Exception):  # its fault must not hide the failure
        if own := backend.remedy_for(evidence):
            return str(own)
    for pattern, remedy in _REMEDIES:
        if found := re.search(pattern, evidence, re.IGNORECASE):
            return remedy.format(*found.groups(), backend=backend.name)
    return ""


def backend_statuses(
    plugins: Plugins, hardware: Hardware, start_failures: Mapping[str, str]
) -> pb.ListBackendsResponse:
    statuses = [
        pb.BackendStatus(
            name=name, state="broken", reason=why, remedy="Mend, reinstall or remove it."
        )
        for name, why in plugins.broken.items()
    ]
    for backend in plugins.backends:
        status = pb.BackendStatus(name=backend.name, state="ready", description=backend.description)
        if environment := plugins.environments.get(backend.name):
            status.environment = str(environment.folder)
        try:
            if skip := backend.check(hardware):
                status.state = "unavailable"
                status.reason = skip.reason
                status.remedy = skip.remedy
            elif why := start_failures.get(backend.name):
                status.state = "broken"
                status.reason = why
                status.remedy = remedy_for(backend, why)
            elif staleness := plugins.staleness(backend.name):
                status.remedy = staleness
            else:
                status.remedy = plugins.with_its_pip(backend.name, backend.advice(hardware))
        except Exception as error:
            status.state = "broken"
            status.reason = describe_exception(error)
        statuses.append(status)
    return pb.ListBackendsResponse(backends=sorted(statuses, key=lambda status: status.name))
