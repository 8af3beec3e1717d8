"""Builds llama.cpp for this machine's GPU, and compares each GPU path with the CPU.

It runs in the folder that pack.py has made, and needs no network. A step that was interrupted
goes on where it stopped.
"""

import argparse
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

HERE = Path(__file__).parent.resolve()
SITE, BUILD, PYTHON = HERE / "site", HERE / "build", HERE / "venv/bin/python"
_CMAKE = SITE / "cmake/data/bin/cmake"
_DEVICE_FLAGS = {
    "cuda": ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"],
    "vulkan": ["-DGGML_VULKAN=ON"],
    "pretend": [],
}
_FAILED = "FAILED, for the reason above"
_OFF = (
    *("GGML_CUDA", "GGML_VULKAN", "LLAMA_OPENSSL", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI"),
    *("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_CONNECT"),
)


def _run(*command: object, **variables: object) -> None:
    added = {name: str(value) for name, value in variables.items()}
    subprocess.run(list(map(str, command)), cwd=HERE, env=os.environ | added, check=True)


def _make_environment() -> None:
    """The packed packages come first, and then the machine's own, for exllamav2 and its torch."""
    venv.create(PYTHON.parents[1], symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(PYTHON.parents[1])})
    Path(packages, "proof.pth").write_text("\n".join([str(SITE), *site.getsitepackages()]))


def _compile(device: str, *targets: str) -> None:
    flags = [f"-D{name}=OFF" for name in _OFF] + _DEVICE_FLAGS[device]
    flags += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
    flags += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={SITE / 'bin/ninja'}"]
    _run(_CMAKE, "-S", "llama.cpp", "-B", BUILD, *flags, *os.environ.get("CMAKE_ARGS", "").split())
    _run(_CMAKE, "--build", BUILD, "--parallel", len(os.sched_getaffinity(0)), "--target", *targets)


def build(device: str) -> None:
    if device == "cuda" and not shutil.which("nvcc"):
        sys.exit("nvcc is not on the PATH. Add the CUDA toolkit's bin folder.")
    _compile(device, "llama", "mtmd")
    (libraries := SITE / "llama_cpp/lib").mkdir(exist_ok=True)
    for pattern in ("libggml*", "libllama.*", "libmtmd.*"):
        for library in BUILD.glob(f"bin/{pattern}"):
            shutil.copy(library, libraries)
    _run(PYTHON, "-m", "hostler_llama_cpp.self_test", "--gpu")


def paths(device: str) -> None:
    _test(device, "tests/gpu/test_paths.py")


def exllamav2(device: str) -> None:
    if not importlib.util.find_spec("exllamav2"):
        raise ModuleNotFoundError("exllamav2 is not installed")
    _test(device, "tests/gpu/test_exllamav2.py")


def _test(device: str, file: str) -> None:
    pytest = PYTHON, "-m", "pytest", "-q", "-m", "devices", "--failed-first", file
    kind = device if device == "pretend" else "built"
    _run(
        *pytest,
        GPU_DEVICE=kind,
        LLAMA_SOURCE=HERE / "llama.cpp",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        PYTEST_PLUGINS="pytest_timeout",
        XDG_CACHE_HOME=HERE / "cache",
    )


def speed(device: str) -> None:
    """A random model repeats itself when it is greedy, which would favour drafts. So it samples."""
    _compile(device, "llama-server")
    if not (model := HERE / "random-1b.gguf").exists():
        write = "from tests.support import popular; popular.write_random('part', popular.LLAMA_1B)"
        _run(PYTHON, "-c", write)
        (HERE / "part").rename(model)
    peer = "--llama-server", BUILD / "bin/llama-server", "--no-tuned"
    work = "--workloads", "sampled", "--rounds", 5
    _run(
        PYTHON,
        "-m",
        "tests.benchmarks.speed",
        "--gguf",
        model,
        *peer,
        *work,
        HOSTLER_BACKENDS=HERE / "backends",
    )


STEPS = {step.__name__: step for step in (build, paths, exllamav2, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; by default, those left")
    parser.add_argument(
        "--device", choices=_DEVICE_FLAGS, default="cuda", help="with pretend, the CPU plays it"
    )
    options = parser.parse_args()
    if unknown := set(options.steps) - STEPS.keys():
        parser.error(f"there is no step {unknown.pop()}. Choose from {', '.join(STEPS)}")
    packed_for = (HERE / "python-version").read_text()
    if not sys.version.startswith(f"{packed_for}."):
        sys.exit(f"This was packed for Python {packed_for}. Use that, or pack with --python.")
    _make_environment()
    records = {name: HERE / f"{name}-on-{options.device}.passed" for name in STEPS}
    unfinished = {}
    for name in options.steps or [name for name in STEPS if not records[name].exists()]:
        started = time.monotonic()
        records[name].unlink(missing_ok=True)
        try:
            STEPS[name](options.device)
            records[name].write_text(f"passed in {time.monotonic() - started:.0f} s")
        except ModuleNotFoundError as error:
            unfinished[name] = f"skipped: {error}"
        except subprocess.CalledProcessError:
            unfinished[name] = _FAILED
            if name == "build":
                break
    print()
    for name, record in records.items():
        result = record.read_text() if record.exists() else unfinished.get(name, "not run")
        print(f"{name:<10} {result}")
    sys.exit(_FAILED in unfinished.values())


if __name__ == "__main__":
    main()
