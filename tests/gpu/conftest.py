"""Ends with a table of results. GPU_DEVICE says where llama.cpp and its GPU come from.

Unset: it is installed for this machine's GPU, as a user would. `built`: this environment has it.
`pretend`: the CPU plays two cards.
"""

import functools
import json
import os
import re
import shutil

import pytest

from hostler import hardware
from tests.support import cards
from tests.support.server import run_cli, text_of

HOURS = 2 * 3600
DEVICE = os.environ.get("GPU_DEVICE")
PROMPT = "The lighthouse keeper climbed the stairs each evening, and lit the"
_rows = {}


def has_cuda():
    return any(gpu.kind == "cuda" for gpu in hardware.probe().gpus)


def configure(folder, name, model="tiny.gguf", **keys):
    (folder / f"{name}.yaml").write_text(json.dumps({"parameters": {"model": model}, **keys}))
    return name


def logprobs(server, model):
    """Of the prompt's own tokens, so that a close choice cannot part two runs."""
    reply = server.complete(model, PROMPT, max_tokens=1, echo=True, logprobs=0)
    text_of(reply)
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:-1]


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """Environments stay in GPU_BACKENDS, so that a second run builds nothing."""
    chosen = {"HOSTLER_BACKENDS": os.environ.get("GPU_BACKENDS") or tmp_path_factory.mktemp("all")}
    chosen["HOSTLER_CACHE"] = tmp_path_factory.mktemp("cache")
    if DEVICE == "pretend":
        chosen["PYTHONPATH"] = [cards.install(tmp_path_factory.mktemp("cards"))]
    elif not DEVICE:
        chosen["HOSTLER_LLAMA_WHEELS"] = os.environ.get("HOSTLER_LLAMA_WHEELS")
        chosen["HOSTLER_LLAMA_SERVER"] = shutil.which("llama-server")
    return chosen


@pytest.fixture(scope="session")
def devices(install, variables, tmp_path_factory):
    if not DEVICE:
        install("llama-cpp", "--gpu")
    listing = run_cli(tmp_path_factory.mktemp("empty"), "doctor", **variables).stdout
    found = re.findall(r"GPU +(.*), for llama-cpp", listing)
    assert found, listing
    return found


@pytest.fixture
def serve(devices, start, variables):
    def started(**more):
        server = start("--stall-timeout", 600, **variables | more)
        server.http.timeout = HOURS
        return server

    return started


@pytest.fixture(scope="session")
def install(tmp_path_factory, variables):
    @functools.cache
    def installed(*arguments):
        folder = tmp_path_factory.mktemp("empty")
        return run_cli(folder, "backends", "install", *arguments, timeout=HOURS, **variables)

    def checked(*arguments):
        result = installed(*arguments)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stderr

    return checked


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        remarks = [str(value) for _, value in report.user_properties]
        if report.skipped:
            remarks = [report.longrepr[2].removeprefix("Skipped: ")]
        _rows[report.head_line.removeprefix("test_")] = report.outcome, "; ".join(remarks)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_sep("=", "GPU results")
    width = max(map(len, _rows), default=0)
    for name, (outcome, remarks) in _rows.items():
        terminalreporter.write_line(f"{name:<{width}}  {outcome:<7}  {remarks}")
