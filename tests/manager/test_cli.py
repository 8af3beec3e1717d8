"""The command line, as a user runs it."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support import models, parrot
from tests.support.server import HOSTLER, environment, run_cli


def test_run_pulls_converts_and_answers_and_rm_undoes_it(tmp_path, smol):
    result = run_cli(
        tmp_path,
        "run",
        models.SMOL,
        models.FRANCE[0]["content"],
        "--temperature",
        0,
        "--max-tokens",
        6,
    )
    assert result.returncode == 0, result.stderr
    assert all(part in result.stderr for part in ("Q8_0", "prompt: 37 tokens"))
    assert models.SMOL in run_cli(tmp_path, "list").stdout
    assert run_cli(tmp_path, "rm", models.SMOL).returncode == 0
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) == 0
    assert (smol / "model.safetensors").exists()


def test_run_prints_the_answer_alone_and_its_figures_apart(tmp_path):
    result = run_cli(tmp_path, "run", parrot.write(tmp_path / "parrot.gguf"), "Hi")
    assert result.stdout == f"{parrot.ANSWER}\n"
    assert "tokens/s" in result.stderr


def test_run_uses_the_server_if_it_lists_the_model(server):
    model = server.script(first={"say": ["from ", "the server"]})
    assert server.cli("run", model, stdin="piped in").stdout == "from the server\n"
    assert server.wait_for("piped in", model=model)


def test_run_continues_the_text_when_there_is_no_template(tmp_path):
    (tmp_path / "base.script").write_text(json.dumps({"first": {"template": "", "say": ["more"]}}))
    result = run_cli(tmp_path, "run", "base", "some")
    assert (result.stdout, "no usable chat template" in result.stderr) == ("more\n", True)


def test_chat_keeps_the_conversation(tmp_path):
    (tmp_path / "m.script").write_text(json.dumps({"first": {"say": ["ok"]}}))
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*HOSTLER, "run", "m"],
        env=environment(tmp_path),
        stdin=theirs,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as chat:
        os.write(ours, b"a\nb\n/clear\nc\n/bye\n")
        output, figures = chat.communicate()
    os.close(ours)
    os.close(theirs)
    assert (chat.returncode, output.count("ok")) == (0, 3)
    assert [line.split()[1] for line in figures.splitlines() if line.startswith("[prompt")] == [
        "19",
        "41",
        "19",
    ]


def test_load_ps_logs_and_unload(server):
    model = server.script()
    assert "ready on first" in server.cli("load", model).stdout
    (status,) = [
        each for each in json.loads(server.cli("ps", "--json").stdout) if each["name"] == model
    ]
    assert (status["state"], status["memory_bytes"] > 2**20) == ("ready", True)
    assert "first loading with context 8192" in server.cli("logs", model).stdout
    with server.http.stream(
        "GET", "/admin/logs", params={"model": model, "follow": "true"}
    ) as following:
        server.chat(model, "news")
        assert any("news" in line for line in following.iter_lines())
    assert server.cli("unload", model).returncode == 0
    assert model not in server.cli("ps").stdout


def test_serve_loads_named_models_before_it_is_ready(start, tmp_path):
    (elsewhere := tmp_path / ".elsewhere").mkdir()
    (elsewhere / "named.script").write_text(json.dumps({"first": {"on_load": "wait_for('start')"}}))
    server = start(elsewhere / "named.script", wait_for="listening")
    assert (server.http.get("/healthz").status_code, server.http.get("/readyz").status_code) == (
        200,
        503,
    )
    server.open_gate("start")
    server.wait_for(event="ready")
    assert [each["state"] for each in server.http.get("/admin/models").json()["models"]] == [
        "ready"
    ]


def test_doctor_shows_hardware_backends_the_plan_and_the_real_placement(tmp_path, gguf):
    (tmp_path / ".on-import-Second").write_text(
        "raise ImportError('ext.so: undefined symbol: _Z3foo')"
    )
    output = run_cli(tmp_path, "doctor", gguf, "--load").stdout
    expected = (
        "usable cores",
        "free of",
        "undefined symbol",
        "Reinstall second",
        "1. llama-cpp: context_size 8192",
        "180 MiB KV cache",
        "Placement: ",
    )
    assert [part for part in expected if part not in output] == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "nothing", "hi"], "no model named 'nothing'"),
        (["run", "./nothing.gguf", "hi"], "does not exist"),
        (["run", "x" * 300, "hi"], "no model named"),
        (["run", "nothing"], "prompt is empty"),
        (["pull", "not an id"], "not a Hugging Face id"),
        (["rm", "../x"], "no model named"),
        (["ps"], "Start one with hostler serve"),
        (["serve", "--http", "8080"], "not HOST:PORT"),
        (["serve", "--stall-timeout", "soon"], "not a duration"),
        (["serve", "--models", "/no/such/folder"], "does not exist"),
        (["serve", "--api-key", ""], "it is empty"),
        (["serve", "--tls-cert", "no.pem", "--tls-key", "no.pem"], "Cannot use no.pem"),
    ],
)
def test_a_mistake_gives_one_message_and_a_non_zero_exit(tmp_path, arguments, complaint):
    result = run_cli(tmp_path, *arguments)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_help_imports_nothing_heavy():
    code = "import sys, hostler.cli.main; print(*{'grpc', 'aiohttp', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
