"""Runs a test twice: with a stand-in for CUDA, and under the `gpu` marker on a real device."""

from pathlib import Path

import pytest

from hostler import hardware

PRETEND_GPU = Path(__file__).parent / "pretend_gpu"
_HAS_CUDA = any(gpu.kind == "cuda" for gpu in hardware.probe().gpus)
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not _HAS_CUDA, reason="no CUDA device")]
# Values for a parameter that goes on a child's PYTHONPATH.
CUDA_PATHS = [
    pytest.param([PRETEND_GPU], id="cpu-double"),
    pytest.param([], id="gpu", marks=needs_gpu),
]
