"""GPUs and cores, from described drivers and kernels; and the ways to build for them."""

import os
import sys
from types import SimpleNamespace

import pytest

from hostler import hardware
from hostler.hardware import gpus
from hostler_llama_cpp import builds
from hostler_sdk import Gpu, Hardware

GIB = 2**30


def card(name, kind, size=8):
    return Gpu(name=name, kind=kind, total_bytes=size * GIB, free_bytes=size * GIB)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    return root


@pytest.mark.parametrize(
    ("known", "listed", "expected"),
    [
        ([], {"a": [card("Radeon", "rocm")]}, [("Radeon", "rocm", "a")]),
        ([card("A100", "cuda")], {"a": [card("A100 MIG", "cuda")]}, [("A100 MIG", "cuda", "a")]),
        ([card("RTX", "cuda")] * 2, {"a": [card("RTX", "vulkan")] * 2}, [("RTX", "cuda", "a")] * 2),
        (
            [card("RTX", "cuda")],
            {"a": [card("Arc", "vulkan")], "b": [card("Arc", "sycl")]},
            [("Arc", "vulkan", "ab"), ("RTX", "cuda", "")],
        ),
    ],
)
def test_an_engines_list_decides_and_no_gpu_counts_twice(known, listed, expected):
    merged = gpus.merged(known, listed)
    assert [(gpu.name, gpu.kind, "".join(gpu.listed_by)) for gpu in merged] == expected


def test_cuda_visible_devices():
    found = {"GPU-aa": "first", "GPU-bb": "second"}
    settings = (None, "1", "GPU-b,0", "", "-1", "0,7,1")
    expected = [("first", "second"), ("second",), ("second", "first"), (), (), ("first",)]
    assert [gpus.visible_gpus(found, setting) for setting in settings] == expected


@pytest.mark.parametrize(("setting", "shares_ram"), [("0", True), ("MIG-7", False)])
def test_nvml_shows_a_mig_slice_and_a_gpu_without_memory_of_its_own(
    monkeypatch, setting, shares_ram
):
    import pynvml

    def memory(device):
        if device != "MIG-7":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=5 * GIB, free=4 * GIB)

    for name in ("Init", "Shutdown", "DeviceGetCount"):
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda: 1)
    for name in ("HandleByIndex", "HandleByUUID", "UUID", "Name"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    (gpu,) = gpus.known_to_drivers(128 * GIB, 100 * GIB)
    assert (gpu.shares_ram, gpu.free_bytes) == (shares_ram, (100 if shares_ram else 4) * GIB)


def test_the_kernel_shows_a_gpu_that_no_engine_lists(tmp_path):
    vendors = {128: "0x1002", 129: "0x1af4"}  # the second is a virtual machine's display
    write(tmp_path, {f"sys/class/drm/renderD{n}/device/vendor": id_ for n, id_ in vendors.items()})
    assert gpus.makers_in_kernel(tmp_path) == ("AMD",)
    assert not hardware.probe(tmp_path, {"a": [card("Radeon", "vulkan")]}).unlisted_gpus


def capacities(*values):
    return {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": str(v) for n, v in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({"sys/devices/cpu_core/cpus": "0-2,5"}, range(8), 4),
        ({"sys/devices/cpu_core/cpus": "0-3"}, range(4, 7), 3),
        (capacities(400, 400, 400, 870, 870, 1024), range(6), 3),
        (capacities(1024, 1024), range(2), 2),
    ],
)
def test_efficiency_cores_get_no_threads(tmp_path, monkeypatch, files, allowed, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert hardware.probe(write(tmp_path, files)).threads == threads


def says(text):
    return f"#!/bin/sh\necho '{text}'"


@pytest.mark.skipif(sys.platform != "linux", reason="macOS always builds for Metal")
@pytest.mark.parametrize(
    ("maker", "files", "expected"),
    [
        (
            "NVIDIA 12.8",
            {"usr/local/cuda/bin/nvcc": says("tools, release 13.0")},
            [
                "the CUDA 12.5 wheel",
                "the CUDA 11.8 wheel",
                "a CUDA build from source",
                "the Vulkan wheel",
            ],
        ),
        (
            "AMD",
            {"dev/kfd": "", "opt/rocm/bin/hipconfig": says("6.4.43482")},
            ["a ROCm build from source", "the Vulkan wheel"],
        ),
        (
            "Intel",
            {"bin/glslc": "", "usr/local/cuda/bin/nvcc": says("release 13.0")},
            ["the Vulkan wheel", "a Vulkan build from source"],
        ),
        ("NVIDIA 13.1", {}, ["the CUDA 13.0 wheel", "the CUDA 12.5 wheel", "the Vulkan wheel"]),
        (
            "NVIDIA 11.4",
            {},
            [
                "the Vulkan wheel (no CUDA wheel suits the driver, and the toolkit's nvcc is missing)"
            ],
        ),
        ("", {}, "glslc, is missing"),
        (
            "",
            {"bin/glslc": "", "usr/include/vulkan/vulkan_core.h": "#define VK_HEADER_VERSION 239"},
            "older than 1.3.272",
        ),
    ],
)
def test_the_toolkit_suits_the_gpu_and_a_wheel_goes_first(
    tmp_path, monkeypatch, maker, files, expected
):
    for variable in ("CUDA_HOME", "ROCM_PATH", "VULKAN_SDK", "HOSTLER_LLAMA_WHEELS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    maker, _, driver = maker.partition(" ")
    machine = Hardware(
        threads=1,
        total_ram_bytes=1,
        free_ram_bytes=1,
        unlisted_gpus=(maker,) * bool(maker),
        cuda_version=driver,
    )
    found = builds.gpu_builds(machine, write(tmp_path, files))
    assert [each.name for each in found] == expected if maker else expected in found.reason


def test_what_the_firmware_has_set_aside_for_an_integrated_gpu_is_not_ram(tmp_path):
    root = write(tmp_path, {"sys/class/drm/renderD128/device/mem_info_vram_total": "96\n"})
    halo = Gpu(name="Radeon", kind="vulkan", total_bytes=112, free_bytes=112, shares_ram=True)
    assert hardware.probe(root, {"a": [halo]}).gpus[0].dedicated_bytes == 96
