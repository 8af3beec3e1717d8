"""The installed llama.cpp with GPUs that the CPU plays. cards.cpp says how to choose them."""

import importlib.util
import shutil
from pathlib import Path

from tests.support import llama_source
from tests.support.programs import run

_HERE = Path(__file__).parent
_INCLUDED = ("include", "ggml/include", "ggml/src", "common", "vendor")
_LIBRARY = "lib/libggml-opencl-pretend.so"  # named as a GPU build's is
_PLUGGING_IN = f"\nimport ctypes; ctypes.CDLL(__path__[0] + '/{_LIBRARY}').plug_in()\n"


def install(site, *flags):
    """Returns `site`, for the PYTHONPATH."""
    package = site / "llama_cpp"
    installed = Path(importlib.util.find_spec("llama_cpp").origin).parent
    shutil.copytree(installed, package, ignore=shutil.ignore_patterns("__pycache__"))
    _compile("cards.cpp", package / _LIBRARY, *flags)
    with (package / "__init__.py").open("a") as file:
        file.write(_PLUGGING_IN)
    return site


def install_fitting(site):
    """Returns the library, for `python -m tests.support.cards.accounts`."""
    library = site / "llama_cpp/lib/fitting.so"
    _compile("fitting.cpp", library, "-Wl,-z,lazy")  # the rest of what it names is never called
    return library


def _compile(name, library, *flags):
    included = [f"-I{llama_source.source() / folder}" for folder in _INCLUDED]
    linked = f"-L{library.parent}", "-lllama", "-lggml", "-lggml-base", "-lggml-cpu"
    output = "-shared", "-fPIC", "-Wl,-rpath,$ORIGIN", "-o", library
    run("c++", "-std=c++17", *included, _HERE / name, *output, *linked, *flags)
