"""The install for an NVIDIA card, with a stand-in driver and stand-in wheels on local indexes."""

import importlib.metadata
import shutil
import zipfile

import pytest

from tests.support import cards, random_gguf
from tests.support.gpu import PRETEND_GPU
from tests.support.programs import run
from tests.support.server import run_cli

pytestmark = [pytest.mark.families, pytest.mark.timeout(900)]


def write_wheel(folder, name, version, contents):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file in contents.rglob("*"):
            wheel.write(file, file.relative_to(contents))
        needs = "Requires-Dist: diskcache\n" * name.startswith("llama")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def publish(folder, cuda, *flags):
    """A wheel that loads only if the loader finds NVIDIA's two libraries."""
    major, needed = int(cuda[:2]), []
    for package, library in (("cuda-runtime", "cudart"), ("cublas", "cublas")):
        contents = folder / f"{package}{major}"
        (file := contents / f"nvidia/{library}/lib/lib{library}.so.{major}").parent.mkdir(
            parents=True
        )
        run("cc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{file.name}", "-o", file)
        name = f"nvidia-{package}{'-cu12' * (major == 12)}"
        write_wheel(folder / "nvidia", name, f"{major}.99", contents)
        needed.append(file)
    site = cards.install(folder / f"site{cuda}", "-Wl,--no-as-needed", *needed, *flags)
    version = importlib.metadata.version("llama-cpp-python")
    write_wheel(folder / f"cu{cuda}/llama-cpp-python", "llama-cpp-python", version, site)


def test_the_first_run_gets_cuda_with_the_driver_alone_and_keeps_only_what_computes(tmp_path):
    index = tmp_path / ".index"
    publish(index, "130", "-DHAS_NO_KERNELS")
    publish(index, "125")
    (driver := tmp_path / ".driver").mkdir()
    shutil.copy(PRETEND_GPU / "pynvml.py", driver)
    random_gguf.write(tmp_path / "tiny.gguf", "plain")

    def hostler(*arguments, **more):
        variables = {"HOSTLER_LLAMA_WHEELS": index, "PIP_FIND_LINKS": index / "nvidia", **more}
        no_toolkit = {"PATH": "/usr/bin:/bin", "CUDA_HOME": tmp_path, "VULKAN_SDK": tmp_path}
        return run_cli(tmp_path, *arguments, PYTHONPATH=[driver], **no_toolkit, **variables)

    asking = "run", "tiny", "Hi", "--max-tokens", 2
    unasked = hostler(*asking)
    assert ("(CPU)" in unasked.stderr, "llama-cpp --gpu" in unasked.stderr) == (True, True)

    first = hostler(*asking, "--yes")
    assert first.returncode == 0, first.stderr
    assert "To use the Pretend GPU" in first.stderr
    assert "computes wrongly on GPU 0" in first.stderr
    assert "With the CUDA 13.0 wheel, the engine fails its self-test" in first.stderr
    assert "(2 of 2 layers on GPU)" in first.stderr
    assert len(list(tmp_path.glob(".backends/.environments/llama-cpp@*"))) == 1

    # With no card listed it builds anew, and no wheel can be reached.
    lost = {"HOSTLER_LLAMA_WHEELS": tmp_path / "nowhere", "PRETEND_CARDS": ""}
    failed = hostler("backends", "install", "llama-cpp", "--gpu", **lost)
    assert (failed.returncode, "Nothing was changed" in failed.stderr) == (1, True)
    again = hostler(*asking, "--yes").stderr
    assert ("layers on GPU" in again, "To use the" in again) == (True, False)
