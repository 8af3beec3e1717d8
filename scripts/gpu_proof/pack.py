"""Packs all that prove.py needs, for a Linux machine on x86 that has no network."""

import argparse
import fnmatch
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
LARGEST_BYTES = 60 * 2**20
_ENGINE = "llama-cpp-python"
_TOOLS = ("cmake", "diskcache", "ninja")  # diskcache is the engine's
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 32)))
# Patterns for paths in the archive.
_LEFT_OUT = (
    "*/__pycache__",
    "*/site/hf_xet*",
    "*/site/numpy/*/tests",
    "*/site/cmake/data/bin/c[cpt]*",
    "*/site/cmake/data/*/Help",
    "*/site/cmake/data/doc",
    *(f"*/llama.cpp/{name}" for name in ("benches", "docs", "examples", "media", "models")),
    *(f"*/llama.cpp/{name}" for name in ("tests", "ui/lib", "ui/apps/*/src", "ui/apps/*/tests")),
    *(f"*/ggml/src/ggml-{name}" for name in ("hexagon", "metal", "opencl", "sycl", "webgpu")),
)


def _pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def _gather(folder: Path, scratch: Path, python: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = [*project["project"]["dependencies"], *project["dependency-groups"]["pytest"]]
    (engine,) = (each for each in needs if each.startswith(_ENGINE))
    needs.remove(engine)
    install = "install", "--no-compile", "--no-warn-conflicts", f"--target={folder / 'site'}"
    platforms = (f"--platform={each}" for each in _PLATFORMS)
    _pip(*install, "--only-binary=:all:", f"--python-version={python}", *platforms, *needs, *_TOOLS)
    _pip(*install, "--no-deps", ROOT)
    _pip("download", "--no-deps", f"--no-binary={_ENGINE}", f"--dest={scratch}", engine)
    shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch)
    source = next(scratch.glob("*/llama_cpp")).parent
    (source / "llama_cpp").rename(folder / "site/llama_cpp")
    (source / "vendor/llama.cpp").rename(folder / "llama.cpp")
    for name in ("benchmarks", "gpu", "support"):
        shutil.copytree(ROOT / "tests" / name, folder / "tests" / name)
    for name in ("pyproject.toml", "tests/__init__.py", "tests/conftest.py"):
        shutil.copy(ROOT / name, folder / name)
    shutil.copy(Path(__file__).with_name("prove.py"), folder)
    (folder / "python-version").write_text(python)


def _unless_left_out(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if any(fnmatch.fnmatch(member.name, each) for each in _LEFT_OUT) else member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    own = f"{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument("--python", default=own, help="that machine's version, such as 3.12")
    parser.add_argument("--output", type=Path, default=Path("gpu-proof.tar.xz"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _gather(folder := Path(scratch, "gpu-proof"), Path(scratch), options.python)
        except subprocess.CalledProcessError:
            sys.exit("pip could not get the packages, for the reason above.")
        with tarfile.open(options.output, "w:xz") as archive:
            archive.add(folder, folder.name, filter=_unless_left_out)
    size = options.output.stat().st_size
    print(f"Wrote {options.output} ({size / 2**20:.1f} MiB). On the other machine, run:")
    print(f"  tar xf {options.output.name} && python{options.python} gpu-proof/prove.py")
    if size > LARGEST_BYTES:
        sys.exit(f"It is over {LARGEST_BYTES >> 20} MiB. Add what has grown to _LEFT_OUT.")


if __name__ == "__main__":
    main()
