"""Each engine on this machine's own GPU, with real weights. These download what they need."""

import time

import pytest

from tests.gpu.conftest import DEVICE, HOURS, configure, has_cuda, logprobs
from tests.support import models
from tests.support.server import collect, run_cli, text_of

pytestmark = [
    pytest.mark.devices,
    pytest.mark.timeout(HOURS),
    pytest.mark.skipif(bool(DEVICE), reason="it installs for a real device"),
]


def speed(server, model, tokens=32):
    text_of(server.chat(model, max_tokens=1))
    began = time.perf_counter()
    _, _, usage = collect(server.stream(model, "Write a long story.", max_tokens=tokens))
    placement = server.status(model)["loaded"]["placement"]
    return f"{usage.completion_tokens / (time.perf_counter() - began):.1f} tok/s, {placement}"


@pytest.mark.parametrize(
    ("keys", "placement"),
    [({}, "31 of 31 layers on GPU"), ({"gpu_layers": 16}, "16 of 31 layers on GPU")],
    ids=["all_layers", "some_layers"],
)
def test_llama_cpp(serve, gguf, tmp_path, record_property, keys, placement):
    server, name = serve(), configure(tmp_path, "tried", str(gguf), **keys)
    expected = logprobs(server, configure(tmp_path, "on_cpu", str(gguf), gpu_layers=0))
    assert logprobs(server, name) == pytest.approx(expected, abs=0.5)
    assert server.status(name)["loaded"]["placement"] == placement
    record_property("speed", speed(server, name))


def test_llama_server(serve, devices, variables, gguf, tmp_path, record_property):
    if not variables["HOSTLER_LLAMA_SERVER"] or "llvmpipe" in devices[0]:
        pytest.skip("it needs llama-server on the PATH, and a real GPU")
    name = configure(tmp_path, "relayed", str(gguf), backend="llama-server", fallback=False)
    record_property("speed", speed(serve(), name))


@pytest.mark.skipif(not has_cuda(), reason="no CUDA device")
@pytest.mark.parametrize("backend", ["vllm", "transformers", "exllamav2", "whisper"])
def test_a_cuda_backend(install, start, variables, tmp_path, record_property, backend):
    install(backend)
    repository = models.WHISPER if backend == "whisper" else models.SMOL
    models.link(models.download(repository), tmp_path / "weights")
    name = configure(tmp_path, "tried", "weights", backend=backend, fallback=False)
    arguments = backend, "--model", name, "--patience", 60, "--stall-timeout", 1200
    result = run_cli(tmp_path, "plugin", "check", *arguments, timeout=HOURS, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    server = start("--stall-timeout", 1200, **variables)
    server.http.post("/admin/load", json={"model": name}, timeout=HOURS).raise_for_status()
    assert server.status(name)["loaded"]["placement"] != "CPU"
    if backend != "whisper":
        record_property("speed", speed(server, name, tokens=128))
