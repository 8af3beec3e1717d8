"""Each of llama-cpp's GPU paths against the CPU. The models are tiny, and need no network."""

import json
import re

import numpy as np
import pytest

from tests.gpu.conftest import HOURS, PROMPT, configure, logprobs
from tests.support import random_gguf
from tests.support.programs import ROOT
from tests.support.server import run_cli, text_of

pytestmark = [pytest.mark.devices, pytest.mark.timeout(HOURS)]
MIB = 2**20


@pytest.fixture
def tiny(tmp_path):
    return lambda kind, repeats=4: random_gguf.write(tmp_path / "tiny.gguf", kind, repeats=repeats)


def placement_if_right(server, folder, outliers=0, **keys):
    expected = logprobs(server, configure(folder, "on_cpu", gpu_layers=0))
    errors = np.abs(np.subtract(logprobs(server, configure(folder, "tried", **keys)), expected))
    assert (~(errors < 0.1)).mean() <= outliers, errors
    return server.status("tried")["loaded"]["placement"]


def allocations(server, name):
    notes = " ".join(server.status(name)["loaded"]["notes"])
    return {place: int(size) for size, place in re.findall(r"(\d+) MiB of (?!RAM)(\w+\d)", notes)}


@pytest.mark.parametrize(
    ("keys", "placement"),
    [
        ({}, "5 of 5 layers on GPU"),
        ({"gpu_layers": 3}, "3 of 5 layers on GPU"),
        ({"main_gpu": 0}, "5 of 5 layers on GPU"),
        ({"gpu_layers": 3, "batch": 2048}, "3 of 5 layers on GPU"),
        ({"flash_attention": False}, "5 of 5 layers on GPU"),
    ],
    ids=["all_layers", "some_layers", "main_gpu", "large_batch", "no_flash_attention"],
)
def test_a_dense_model(serve, tiny, tmp_path, keys, placement):
    tiny("plain")
    assert placement_if_right(serve(), tmp_path, **keys) == placement


@pytest.mark.parametrize(
    "kind", ["experts", "hybrid", "recurrent", "sliding_window", "latent_attention"]
)
def test_another_architecture(serve, tiny, tmp_path, kind):
    tiny(kind, 1)
    assert "on GPU" in placement_if_right(serve(), tmp_path)


def test_experts_on_the_cpu(serve, tiny, tmp_path, record_property):
    tiny("experts", 16)
    server = serve()
    # In so many layers, rounding now and then gives a token to another expert.
    placement = placement_if_right(server, tmp_path, outliers=0.2, cpu_moe_layers=32)
    record_property("placement", placement)
    text_of(server.complete("tiny"))
    without, whole = (sum(allocations(server, name).values()) for name in ("tried", "tiny"))
    assert without <= whole - 10  # they take 12 MiB


@pytest.mark.parametrize(
    ("keys", "cards"),
    [({}, 2), ({"tensor_split": [0, 1]}, 1), ({"split_mode": "tensor", "tensor_split": [1, 1]}, 0)],
    ids=["by_layers", "second_only", "by_tensors"],
)
def test_several_cards(serve, devices, tiny, tmp_path, keys, cards):
    if len(devices) < 2:
        pytest.skip("there is one GPU")
    tiny("experts")
    server = serve()
    assert placement_if_right(server, tmp_path, **keys) == "9 of 9 layers on GPU"
    assert not cards or min(2, len(allocations(server, "tried"))) == cards


def test_a_chat_comes_back_from_the_disk(serve, tiny):
    tiny("plain", 1)
    for least_cached in (0, 256):
        server = serve(HOSTLER_PROMPT_CACHE="1G")
        usage = server.complete("tiny", f"{PROMPT} lamp. " * 20, max_tokens=2).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= least_cached
        server.admin("unload", "tiny")


@pytest.mark.parametrize("prompt_tokens", [8300, 8188], ids=["prompt", "answer"])
def test_a_new_plan_for_a_long(serve, variables, tiny, tmp_path, record_property, prompt_tokens):
    tiny("plain", 8)
    keys = {"batch": 128, "cache_type_k": "f32", "cache_type_v": "f32"}
    plan = run_cli(
        tmp_path, "doctor", configure(tmp_path, "tried", **keys), "--gpus", "8G", "--json"
    )
    (needed,) = json.loads(plan.stdout)["attempts"][0]["vram_bytes"]
    small = [*variables.get("PYTHONPATH", ()), ROOT / "tests/support/small_gpu"]
    server = serve(PYTHONPATH=small, SMALL_GPU_BYTES=needed + 513 * MIB)

    def answer(name, length):
        text = (f"{PROMPT} lamp. " * 200)[:length]
        reply = server.complete(name, text, temperature=0, logprobs=0, max_tokens=12)
        return text_of(reply), reply.json()["choices"][0]["logprobs"]["token_logprobs"]

    answer("tried", 10)
    loaded = server.status("tried")["loaded"]
    assert (loaded["placement"], loaded["context_size"]) == ("9 of 9 layers on GPU", 32768)
    text, scores = answer("tried", prompt_tokens)
    assert len(server.logged("needs a context", event="model unloaded")) == 1
    (warning,) = (each for each in server.status("tried")["report"]["warnings"] if "again" in each)
    assert re.search(r"with 10240\. It had 9 of 9 layers on GPU, and now has [1-8] of 9", warning)
    on_cpu = answer(configure(tmp_path, "on_cpu", gpu_layers=0, **keys), prompt_tokens)
    assert (text, scores) == (on_cpu[0], pytest.approx(on_cpu[1], abs=0.1))
    record_property("placement", server.status("tried")["loaded"]["placement"])


@pytest.mark.parametrize("largest", [19.5 * MIB, 2**12], ids=["a_little", "to_the_cpu"])
def test_a_failed_allocation_steps_down(serve, devices, tiny, tmp_path, record_property, largest):
    if not re.search(r"\((vulkan|pretend)\)", devices[0]):
        pytest.skip("only Vulkan can be told to fail")
    tiny("plain", 20)  # each layer has 1 MiB of KV cache
    limit = int(largest)
    server = serve(GGML_VK_FORCE_MAX_BUFFER_SIZE=limit, PRETEND_LARGEST_BUFFER=limit)
    text_of(server.complete(configure(tmp_path, "tried", batch=128, main_gpu=0)))
    report = server.status("tried")["report"]
    steps = [each["settings"]["gpu_layers"] for each in report["attempts"] if each.get("settings")]
    if largest > MIB:
        assert steps == [-1, 18]  # of 21
    else:
        assert (steps[0], steps[-1]) == (-1, 0)
        assert "The GPU could not take the model" in " ".join(report["warnings"])
    record_property("steps", f"gpu_layers: {', '.join(f'{each:.0f}' for each in steps)}")


def test_the_kit(devices, variables, tmp_path, tiny, record_property):
    record_property("devices", "; ".join(devices))
    model = tiny("plain", 1)
    arguments = "llama-cpp", "--model", model, "--patience", 120, "--stall-timeout", 600
    result = run_cli(tmp_path, "plugin", "check", *arguments, timeout=HOURS, **variables)
    assert result.returncode == 0, result.stdout
