"""The supervisor's side of query_process.py."""

import json
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hostler_llama_cpp import sizes
from hostler_llama_cpp.settings import context_params
from hostler_sdk import Gpu, PlanRequest

_SECONDS = 60
# On the CPU the formulas are exact for these, so their loads are spared the question.
_PLAIN_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_SMALLEST_MEASURED = 1024


def devices(python: Path) -> list[Gpu]:
    return [gpu_of(**each) for each in _ask(python, {})]


def instructions(python: Path) -> list[str]:
    """Those that the build uses, as llama.cpp names them. Empty if it does not run."""
    try:
        return re.findall(r"(\w+) = 1", _ask(python, {"about": "instructions"}))
    except (RuntimeError, subprocess.TimeoutExpired):
        return []


def gpu_of(label: str, name: str, total: int, free: int, integrated: bool = False) -> Gpu:
    """`label` is llama.cpp's name for the device, such as CUDA0."""
    kind = re.sub(r"\d+$", "", label).lower().replace("mtl", "metal")
    shares_ram = integrated or kind == "metal"
    return Gpu(name=name, kind=kind, total_bytes=total, free_bytes=free, shares_ram=shares_ram)


def memory(python: Path, request: PlanRequest) -> Mapping[str, Any]:
    """Empty if the formulas will do, or must: the load says better why llama.cpp refuses it."""
    model = request.model
    is_plain = model.architecture in _PLAIN_ARCHITECTURES and not model.expert_bytes
    is_needless = is_plain and not request.hardware.gpus
    if model.format != "GGUF" or model.task != "generate" or is_needless:
        return {}
    largest = max(request.max_context_size, *request.context_sizes)
    doublings = (_SMALLEST_MEASURED << shift for shift in range(largest.bit_length()))
    question = {
        "paths": [str(part) for part in sizes.parts_of(model.path)],
        "layers": max(1, model.shape.layers),
        "sizes": sorted({*request.context_sizes, largest, *(n for n in doublings if n < largest)}),
        "params": context_params(request.options),
        "sequences": [sizes.SLOTS + 1, sizes.CHECKPOINTED_SLOTS + 1],
    }
    try:
        return dict(_ask(python, question))
    except (RuntimeError, subprocess.TimeoutExpired):
        return {}


def _ask(python: Path, question: Mapping[str, Any]) -> Any:
    result = subprocess.run(
        [python, "-P", Path(__file__).with_name("query_process.py")],
        input=json.dumps(question),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_SECONDS,
        check=False,
    )
    if result.returncode:
        cause = result.stderr.strip().splitlines()[-1:] or [f"exit status {result.returncode}"]
        raise RuntimeError(cause[0])
    return json.loads(result.stdout.splitlines()[-1])
