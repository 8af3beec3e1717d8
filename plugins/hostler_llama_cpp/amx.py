"""Keeps llama.cpp from its AMX kernels where GCC has miscompiled them.

Older releases of GCC drop most of the stores that set up the matrix units (GCC bug 114098). Those
then run with whatever was on the stack: the process crashes, or computes something else.
"""

import ctypes
import functools
import re
from pathlib import Path

import llama_cpp

NOTE = (
    "this processor's AMX units are not used, since the GCC that built llama.cpp miscompiles them. "
    "Long prompts may be faster with a build by GCC 14 or Clang"
)
_FIRST_RIGHT_MINOR = {11: 5, 12: 4, 13: 3}  # by GCC's major version


class _Vector(ctypes.Structure):
    """A std::vector of pointers, as GCC's library lays it out."""

    _fields_ = (("begin", ctypes.c_void_p), ("end", ctypes.c_void_p))


def is_built_in() -> bool:
    return b"AMX" in llama_cpp.llama_print_system_info()


def has_faulty_compiler(library: bytes) -> bool:
    """A compiler signs what it builds. Clang's libraries have GCC's start-up code, and both."""
    versions = re.findall(rb"GCC: \([^)\0]*\) (\d+)\.(\d+)", library)
    is_faulty = any(int(minor) < _FIRST_RIGHT_MINOR.get(int(major), 0) for major, minor in versions)
    return is_faulty and b"clang version" not in library


@functools.cache
def disable_if_miscompiled() -> bool:
    """Call it before the first model is loaded. The other repacked layouts stay."""
    path = Path(llama_cpp.llama_cpp._base_path, "libggml-cpu.so")
    if not is_built_in() or not path.exists() or not has_faulty_compiler(path.read_bytes()):
        return False
    # ggml has no call for this, so AMX is taken from its list of layouts for the weights.
    library = llama_cpp.llama_cpp._lib
    amx_type = library._Z28ggml_backend_amx_buffer_typev
    extra_types = library._Z39ggml_backend_cpu_get_extra_buffer_typesv
    amx_type.restype, extra_types.restype = ctypes.c_void_p, ctypes.POINTER(_Vector)
    vector, width = extra_types().contents, ctypes.sizeof(ctypes.c_void_p)
    types = (ctypes.c_void_p * ((vector.end - vector.begin) // width)).from_address(vector.begin)
    kept = [each for each in types if each != amx_type()]
    types[: len(kept)] = kept
    vector.end = vector.begin + len(kept) * width
    return True


def is_used() -> bool:
    return is_built_in() and not disable_if_miscompiled()
