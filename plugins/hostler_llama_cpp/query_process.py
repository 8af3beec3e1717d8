"""Asks llama.cpp about devices and memory: a JSON question on stdin, and the answer on stdout.

It is run as a file, by the engine's Python, and imports nothing of hostler's. So it also works in a
private environment that has an older copy of this plugin.
"""

import ctypes
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import llama_cpp

_DISCRETE, _INTEGRATED = 1, 2  # enum ggml_backend_dev_type
_CACHE = re.compile(r": size = +([\d.]+) MiB")
_CACHED_LAYER = re.compile(r"layer +(\d+): dev = ")
_COMPUTE = re.compile(r"compute buffer size = +([\d.]+) MiB")


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def _call(name: str, result: Any, *arguments: Any) -> Any:
    function = llama_cpp.llama_cpp._lib[name]
    function.restype = result
    return function(*arguments)


def gpus() -> list[ctypes.c_void_p]:
    """Those that a model would use: integrated GPUs count only where there is no other."""
    count = _call("ggml_backend_dev_count", ctypes.c_size_t)
    found = [
        ctypes.c_void_p(_call("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t(index)))
        for index in range(count)
    ]
    discrete = [device for device in found if _kind_of(device) == _DISCRETE]
    return discrete or [device for device in found if _kind_of(device) == _INTEGRATED]


def _kind_of(device: ctypes.c_void_p) -> int:
    return int(_call("ggml_backend_dev_type", ctypes.c_int, device))


def _describe(device: ctypes.c_void_p) -> dict[str, Any]:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("ggml_backend_dev_memory", None, device, ctypes.byref(free), ctypes.byref(total))
    name = _call("ggml_backend_dev_description", ctypes.c_char_p, device)
    return {
        "label": _call("ggml_backend_dev_name", ctypes.c_char_p, device).decode(),
        "name": name.decode(errors="replace"),
        "total": total.value,
        "free": free.value,
        "integrated": _kind_of(device) == _INTEGRATED,
    }


def memory(question: dict[str, Any], log: list[str]) -> dict[str, Any]:
    """Loads the model without allocating anything. Only its log says what that would have taken."""
    params = llama_cpp.llama_model_default_params()
    no_devices = ctypes.c_void_p(None)
    params.no_alloc, params.load_mode, params.devices = True, 0, ctypes.addressof(no_devices)
    model = llama_cpp.llama_model_load_from_file(os.fsencode(question["paths"][0]), params)
    if model is None:
        return {}
    is_hybrid = llama_cpp.llama_model_is_hybrid(model)
    is_recurrent = is_hybrid or llama_cpp.llama_model_is_recurrent(model)
    needs_checkpoints = is_recurrent or llama_cpp.llama_model_n_swa(model)
    pools, compute = [], []
    for size in question["sizes"]:
        context_params = llama_cpp.llama_context_default_params()
        for name, value in question["params"].items():
            setattr(context_params, name, value)
        context_params.n_ctx = size
        context_params.n_seq_max = question["sequences"][bool(needs_checkpoints)]
        log.clear()
        if (context := llama_cpp.llama_init_from_model(model, context_params)) is None:
            return {}
        pools.append(_pool_by_layer(log, question["layers"]))
        compute.append(int(sum(map(float, _COMPUTE.findall("".join(log)))) * 2**20))
        llama_cpp.llama_free(context)
    return {
        "sizes": question["sizes"],
        "pools": list(zip(*pools, strict=True)),  # by layer, and then by size
        "compute": compute,
        "tensors": [tensor for path in question["paths"] for tensor in _tensors_in(path)],
    }


def _pool_by_layer(log: list[str], layers: int) -> list[int]:
    """A model may have several caches. The log names the layers of each, and then its size."""
    pool, named = [0] * layers, []
    for line in log:
        if layer := _CACHED_LAYER.search(line):
            named.append(min(int(layer[1]), layers - 1))
        elif size := _CACHE.search(line):
            for number in (owners := named or range(layers)):
                pool[number] += int(float(size[1]) * 2**20 / len(owners))
            named = []
    return pool


def _tensors_in(path: str) -> Iterator[tuple[str, int]]:
    only_the_header = _GgufParams(no_alloc=True)
    file = ctypes.c_void_p(
        _call("gguf_init_from_file", ctypes.c_void_p, os.fsencode(path), only_the_header)
    )
    for index in map(ctypes.c_int64, range(_call("gguf_get_n_tensors", ctypes.c_int64, file))):
        name = _call("gguf_get_tensor_name", ctypes.c_char_p, file, index)
        size = _call("gguf_get_tensor_size", ctypes.c_size_t, file, index)
        yield name.decode(errors="replace"), size


def main() -> None:
    log: list[str] = []
    callback = llama_cpp.llama_log_callback(
        lambda _, text, __: log.append(text.decode(errors="replace"))
    )
    llama_cpp.llama_log_set(callback, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    question = json.load(sys.stdin)
    if question.get("about") == "instructions":
        answer: object = llama_cpp.llama_print_system_info().decode()
    else:
        answer = memory(question, log) if question else list(map(_describe, gpus()))
    print(f"\n{json.dumps(answer)}")  # on the last line, since drivers print too


if __name__ == "__main__":
    main()
