"""The vllm backend, against a stand-in for vLLM and a described GPU."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from hostler.backends.discovery import discover
from hostler.backends.installer import requirements_for
from hostler_sdk import PlanRequest
from hostler_sdk.v1 import backend_pb2 as pb
from hostler_vllm.engine import parsers_for
from tests.support import llama_source, models
from tests.support.asking import ask
from tests.support.gpu import PRETEND_GPU
from tests.support.plans import GIB, card, facts, machine
from tests.support.server import error_of, run_cli, text_of
from tests.support.tools import WEATHER

pytestmark = pytest.mark.relays

PRETENCE = [PRETEND_GPU, Path(PRETEND_GPU.parent, "pretend_vllm")]
BACKEND = discover().get("vllm")


def template(name):
    return next(each for each in llama_source.chat_templates() if each.stem == name)


@pytest.fixture
def folder(tmp_path, smol):
    models.link(smol, tmp_path / "smol")
    config = {"parameters": {"model": "smol"}, "chat_template": str(template("Qwen-Qwen3-0.6B"))}
    (tmp_path / "handy.yaml").write_text(json.dumps(config | {"reasoning_parser": "qwen3"}))
    return tmp_path


def test_it_passes_the_kit(folder):
    arguments = "plugin", "check", "vllm", "--model", "handy", "--patience", 60
    result = run_cli(folder, *arguments, PYTHONPATH=PRETENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
    assert "ok       tools" in result.stdout


def test_it_goes_first_on_a_gpu_with_a_share_of_its_memory(folder, start):
    server = start(PYTHONPATH=PRETENCE)
    reply = server.complete("smol", max_tokens=None, stop=["night"], repeat_penalty=1.1, seed=-5)
    assert (reply.headers["X-Hostler-Backend"], "night" in text_of(reply)) == ("vllm", False)
    assert reply.json()["usage"]["prompt_tokens"] == 1
    flags = json.loads(server.wait_for("gpu_memory_utilization", event="backend output")["line"])
    assert 0.1 < flags["gpu_memory_utilization"] < 0.2
    error_of(server.chat("smol", tools=[WEATHER]), 400, "unsupported")

    choice = server.chat("handy", tools=[WEATHER], reasoning_effort="max").json()["choices"][0]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == (
        "tool_calls",
        "Hm.",
    )
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Paris"}'


def test_it_steps_down_when_its_cache_does_not_fit(folder, start):
    server = start(PYTHONPATH=PRETENCE, PRETEND_CACHE_TOKENS=4096)
    assert server.chat("smol").headers["X-Hostler-Backend"] == "vllm"
    assert server.status("smol")["loaded"]["context_size"] == 4096


def test_limits_hold_or_are_named_as_ignored(folder, start):
    (folder / "short.yaml").write_text("{parameters: {model: smol}, context_size: 100}")
    server = start(PYTHONPATH=PRETENCE)
    assert server.complete("short", max_tokens=None).json()["usage"]["total_tokens"] == 100
    cut = server.complete("short", "yard " * 200, truncate=True)
    assert cut.headers["X-Hostler-Ignored"] == f"prompt[:{len('yard ' * 108) - 1}]"
    assert cut.json()["usage"]["prompt_tokens"] == 92
    assert ask(server, "short", thinking_budget=2, max_tokens=1).ignored == ["thinking_budget"]

    city = json.dumps(WEATHER["function"]["parameters"])
    tools = [
        pb.Tool(name="weather", parameters=city, strict=True),
        pb.Tool(name="clock"),
        pb.Tool(name="time", parameters=city),
    ]
    answer = ask(server, "handy", tools=tools, thinking_budget=2, schema={"enum": ["sunny"]})
    assert (answer.reasoning, answer.tool_calls[0].name) == ("Hm", "weather")
    assert answer.ignored == ["tools[2].parameters"]


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct", ("hermes", "")),
        ("qwen3", "Qwen-Qwen3-0.6B", ("hermes", "qwen3")),
        ("qwen3_moe", "Qwen3-Coder", ("qwen3_xml", "")),
        ("llama", "meta-llama-Llama-3.1-8B-Instruct", ("llama3_json", "")),
        ("mistral", "mistralai-Mistral-Nemo-Instruct-2407", ("mistral", "")),
        ("gemma2", "google-gemma-2-2b-it", ("", "")),
    ],
)
def test_parsers_are_chosen_from_real_templates(architecture, name, expected):
    assert parsers_for(architecture, template(name).read_text()) == expected


def test_a_plan_counts_only_the_gpus_that_it_uses():
    def vram(**options):
        on = machine(gpus=(card(24), card(24)))
        model = replace(facts("AWQ", "4-bit"), size_bytes=20 * GIB)
        request = PlanRequest(model=model, hardware=on, context_sizes=(8192,), options=options)
        return BACKEND.plan(request)[0].vram_bytes

    assert vram() < 24 * GIB < vram(tensor_parallel_size=2) < 48 * GIB


def test_its_environment_leaves_llguidance_to_vllm():
    assert [each for each in requirements_for(BACKEND) if "llguidance" in each] == ["llguidance"]
