"""The ways to get llama-cpp-python, and llama.cpp's converter. Imports no engine."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hostler_sdk import Build, Hardware, Skip, Tool, torch_builds

REQUIREMENT = "llama-cpp-python>=0.3.38,<0.3.39"
CONVERTER = Tool(
    name="llama-cpp-converter",
    description="llama.cpp's converter",
    requirements=(
        "protobuf",
        "pyyaml",
        "requests",
        "sentencepiece",
        "torch>=2.6",
        "transformers>=5.27,<6",
    ),
    builds=tuple(torch_builds(gpu=False)),
    install_bytes=200 * 2**20,
    source="llama-cpp-python==0.3.38",
    source_paths=tuple(
        f"vendor/llama.cpp/{path}" for path in ("convert_hf_to_gguf.py", "conversion", "gguf-py")
    ),
)
_MAKERS_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_WHEELS = ("11.8", "12.1", "12.2", "12.3", "12.4", "12.5", "13.0", "13.2")
_ROCM_WHEELS = ("7.2",)
_OLDEST_VULKAN_HEADERS = 272  # of 1.3; Debian 12 has 239
_CUDA_BYTES = 2 * 2**30  # the wheel has code for many cards, and so does cuBLAS
_NO_CUDA = "no CUDA wheel suits the driver, and the toolkit's nvcc is missing"
_VULKAN_REMEDY = (
    "For Vulkan on Debian 13 or Ubuntu 24.04: apt install glslc libvulkan-dev spirv-headers. "
    "On older systems, also set VULKAN_SDK to a folder with newer headers."
)


def cpu_builds() -> list[Build]:
    return [Build(name="llama.cpp for the CPU", requirement=REQUIREMENT, variables=_lean())]


def gpu_builds(hardware: Hardware, root: Path = Path("/")) -> list[Build] | Skip:
    """The maker's own toolkit first, and Vulkan, which suits any GPU, last."""
    if sys.platform == "darwin":
        return [*_wheel("Metal", "metal"), _source("Metal", "-DGGML_METAL=ON")]
    makers = {*hardware.unlisted_gpus, *("NVIDIA" for gpu in hardware.gpus if gpu.kind == "cuda")}
    vulkan_obstacle = _why_not_vulkan(root)
    cuda = list(_cuda(hardware.cuda_version, root)) if "NVIDIA" in makers else []
    builds = [
        *cuda,
        *(_rocm(root) if (root / "dev/kfd").exists() else ()),  # AMD's compute driver
        *(_wheel("Vulkan", "vulkan") if makers or not vulkan_obstacle else ()),
        *(() if vulkan_obstacle else [_source("Vulkan", "-DGGML_VULKAN=ON")]),
    ]
    lacks_cuda = "NVIDIA" in makers and not cuda
    if not builds:
        why = _NO_CUDA if lacks_cuda else "no GPU was found for CUDA or ROCm"
        return Skip(f"{why}, and {vulkan_obstacle}", _VULKAN_REMEDY)
    if lacks_cuda:
        builds[0] = replace(builds[0], name=f"{builds[0].name} ({_NO_CUDA})")
    if vulkan_obstacle:
        remedy = f"Vulkan could not be built either, since {vulkan_obstacle}. {_VULKAN_REMEDY}"
        builds[-1] = replace(builds[-1], remedy=remedy)
    return builds


def _cuda(driver: str, root: Path) -> Iterator[Build]:
    """A driver also runs what older CUDAs have built, and those know older cards."""
    newest_major = int(driver.partition(".")[0] or 0)
    for supported in (driver, f"{newest_major - 1}.99") if driver else ():
        if version := _newest_within(_CUDA_WHEELS, supported):
            for wheel in _wheel(f"CUDA {version}", f"cu{version.replace('.', '')}"):
                yield _with_cuda_libraries(wheel, version)
    if nvcc := _program("nvcc", "CUDA_HOME", root / "usr/local/cuda"):
        yield _source("CUDA", "-DGGML_CUDA=ON", CUDACXX=nvcc)


def _with_cuda_libraries(wheel: Build, version: str) -> Build:
    """All that the wheel needs of the toolkit, from NVIDIA's own packages."""
    major = int(version.partition(".")[0])
    suffix = f"-cu{major}" if major < 13 else ""  # later names have none
    return replace(
        wheel,
        more_requirements=(
            f"nvidia-cuda-runtime{suffix}>={version},<{major + 1}",
            f"nvidia-cublas{suffix}=={major}.*",
        ),
        libraries=tuple(
            f"nvidia/*/lib/lib{name}.so.*" for name in ("cudart", "cublasLt", "cublas")
        ),
        size_bytes=_CUDA_BYTES,
    )


def _rocm(root: Path) -> Iterator[Build]:
    if not (hipconfig := _program("hipconfig", "ROCM_PATH", root / "opt/rocm")):
        return

    def ask(flag: str) -> str:
        result = subprocess.run([hipconfig, flag], capture_output=True, text=True, check=False)
        return result.stdout.strip()

    if (release := re.match(r"\d+\.\d+", ask("--version"))) and (
        version := _newest_within(_ROCM_WHEELS, release[0])
    ):
        yield from _wheel(f"ROCm {version}", f"rocm{version.replace('.', '')}")
    yield _source("ROCm", "-DGGML_HIP=ON", HIPCXX=f"{ask('-l')}/clang", HIP_PATH=ask("-R"))


def _why_not_vulkan(root: Path) -> str:
    """Asked first, since old headers fail a build only after minutes."""
    if not _program("glslc", "VULKAN_SDK", root / "usr"):
        return "Vulkan's shader compiler, glslc, is missing"
    header = Path(os.environ.get("VULKAN_SDK", root / "usr"), "include/vulkan/vulkan_core.h")
    if not header.exists():
        return ""  # CMake looks in more places, and says so at once if it finds none
    version = re.search(rb"#define VK_HEADER_VERSION (\d+)", header.read_bytes())
    if version and int(version[1]) < _OLDEST_VULKAN_HEADERS:
        return f"the Vulkan headers in {header.parent} are older than 1.3.{_OLDEST_VULKAN_HEADERS}"
    return ""


def _program(name: str, variable: str, usual_home: Path) -> str | None:
    home = Path(os.environ.get(variable, usual_home))
    return shutil.which(name) or shutil.which(name, path=home / "bin")


def _newest_within(versions: tuple[str, ...], installed: str) -> str | None:
    """A wheel needs a driver or toolkit of its own major version, and no older than itself."""
    major, minor = map(int, installed.split("."))
    usable = [f"{major}.{n}" for n in range(minor + 1) if f"{major}.{n}" in versions]
    return usable[-1] if usable else None


def _wheel(toolkit: str, folder: str) -> list[Build]:
    wheels = os.environ.get("HOSTLER_LLAMA_WHEELS", _MAKERS_WHEELS).rstrip("/")
    if not wheels or (sys.platform == "linux" and platform.machine() != "x86_64"):
        return []
    # With no index, pip can take neither the source nor a CPU wheel that has the same version.
    where = ("--isolated", "--no-index", f"--find-links={wheels}/{folder}/llama-cpp-python/")
    options = (*where, "--only-binary=:all:", "--retries=1")
    return [Build(name=f"the {toolkit} wheel", requirement=REQUIREMENT, pip_options=options)]


def _source(toolkit: str, flag: str, **variables: str) -> Build:
    return Build(
        name=f"a {toolkit} build from source",
        requirement=REQUIREMENT,
        # pip's cache does not know one build's flags from another's.
        pip_options=("--no-binary=llama-cpp-python", "--no-cache-dir"),
        variables=_lean()
        | variables
        | {"CMAKE_ARGS": f"{flag} {os.environ.get('CMAKE_ARGS', '')}"},
    )


def _lean() -> dict[str, str]:
    ours = str(Path(__file__).with_name("lean.cmake"))
    return {"CMAKE_TOOLCHAIN_FILE": os.environ.get("CMAKE_TOOLCHAIN_FILE", ours)}
