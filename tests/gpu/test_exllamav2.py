"""EXL2 and GPTQ tensors on exllamav2, where that is installed."""

import importlib.util

import numpy as np
import pytest

from tests.gpu.conftest import DEVICE, HOURS, has_cuda
from tests.support.engines import logits_in_own_process
from tests.support.gpu import PRETEND_GPU

pytestmark = [pytest.mark.devices, pytest.mark.timeout(HOURS)]
ENGINE = "hostler_exllamav2.engine:ExLlamaV2Engine"


@pytest.mark.parametrize("kind", ["EXL2", "GPTQ"])
def test_exllamav2_reads(tmp_path, tmp_path_factory, record_property, kind):
    if not importlib.util.find_spec("exllamav2") or not (has_cuda() or DEVICE == "pretend"):
        pytest.skip("it needs exllamav2 and a CUDA device")
    from tests.support import quantised

    path = [PRETEND_GPU] if DEVICE == "pretend" else []
    scratch = tmp_path_factory.getbasetemp()  # so that the extension is compiled once
    packed, plain = (
        logits_in_own_process(ENGINE, folder, scratch, [list(range(3, 90))], 8, path)
        for folder in quantised.write(tmp_path, kind)
    )
    record_property("difference", f"logits within {np.abs(packed - plain).max():.3f} of fp16's")
    assert plain.std() > 0.5
    assert np.abs(packed - plain).max() < 0.1
