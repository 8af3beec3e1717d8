"""Loads that fail, fall back or step down, with real processes."""

import json
import re

import grpc
import pytest
from grpc_status import rpc_status
from hypothesis import given
from hypothesis import strategies as st

from hostler.supervisor.process.output import LineSplitter
from hostler_sdk.v1 import backend_pb2, manager_pb2
from tests.support import models, reference
from tests.support.server import error_of, run_cli, text_of, wait_until_gone


def attempts_of(server, model):
    return [
        each for each in server.status(model)["report"]["attempts"] if each["outcome"] != "skipped"
    ]


GRANDCHILD = 'say(f\'pids {os.getpid()} {subprocess.Popen(["sleep", "600"]).pid}\')\n'


@pytest.mark.parametrize(
    ("when", "fault", "ending", "last_words"),
    [
        ("import", "say('about to'); die(signal.SIGILL)", {"signal": "SIGILL"}, "about to"),
        ("import", "import no_such_engine", {"exit_code": 1}, "No module named 'no_such_engine'"),
        ("load", "say('assertion failed'); os.abort()", {"signal": "SIGABRT"}, "assertion failed"),
    ],
)
def test_a_child_that_dies_is_reported_and_the_next_backend_answers(
    start, tmp_path, when, fault, ending, last_words
):
    if when == "import":
        (tmp_path / ".on-import-First").write_text(GRANDCHILD + fault)
    server = start()
    model = server.script(first={"on_load": GRANDCHILD + fault}, second={"say": ["ok"]})
    reply = server.chat(model)
    assert text_of(reply) == "ok"
    assert (reply.headers["X-Hostler-Backend"], reply.headers["X-Hostler-Fallback-From"]) == (
        "second",
        "first",
    )
    failed, loaded = attempts_of(server, model)
    assert ending.items() <= failed.items()
    assert last_words in failed["stderr_tail"]
    assert loaded["outcome"] == "loaded"
    assert (
        server.wait_for(event="backend failed to load", level="warning")["reason"]
        == failed["reason"]
    )
    assert f"fell back from first: {failed['reason']}" in server.cli("ps").stdout
    wait_until_gone(list(map(int, server.wait_for("pids")["line"].split()[1:])))


def test_a_flood_of_progress_bars_does_not_stop_a_load(server):
    model = server.script(
        first={"on_load": r"os.write(2, b'\r50% \xff\xfe' * 150_000)", "say": ["ok"]}
    )
    assert text_of(server.chat(model)) == "ok"
    assert len(server.http.get("/admin/logs", params={"model": model}).text) < 10_000


@given(
    st.lists(
        st.sampled_from([b"a", b"\r", b"\n", b"\xc3", b"\xa9", b"\xff", b"\x1b[0m", b"x" * 1500])
    )
)
def test_output_lines_do_not_depend_on_how_reads_fall(pieces):
    def lines(chunks):
        splitter = LineSplitter()
        return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.flush()

    assert lines(pieces) == lines([b"".join(pieces)])


def test_an_error_with_100_kb_of_stderr_arrives_intact_over_both_fronts(server):
    noisy = {"on_load": "say(('é' * 99 + '\\n') * 1000 + 'the real cause'); os._exit(3)"}
    model = server.script(first=noisy, second=noisy)
    error = error_of(server.chat(model, stream=True), 503, "model_load_failed")
    assert "the real cause" in error["message"]
    assert len(error["attempts"][0]["stderr_tail"]) <= 2000

    with pytest.raises(grpc.RpcError) as caught:
        list(server.manager.Generate(backend_pb2.GenerateRequest(model=model, prompt="x")))
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    failure, report = backend_pb2.Failure(), manager_pb2.LoadReport()
    for detail, message in zip(
        rpc_status.from_call(caught.value).details, (failure, report), strict=True
    ):
        assert detail.Unpack(message)
    assert failure.code == "model_load_failed"
    assert [(each.exit_code, each.stderr_tail[-14:]) for each in report.attempts[:2]] == [
        (3, "the real cause")
    ] * 2


def test_a_hanging_import_and_a_broken_descriptor_harm_no_other_backend(start, tmp_path):
    site = tmp_path / ".site"
    (site / "bad-0.dist-info").mkdir(parents=True)
    (site / "bad-0.dist-info/METADATA").write_text("Name: bad\nVersion: 0\n")
    (site / "bad-0.dist-info/entry_points.txt").write_text("[hostler]\nbad = bad_plugin\n")
    (site / "bad_plugin.py").write_text("raise RuntimeError('needs a licence')")
    (tmp_path / ".on-import-First").write_text("time.sleep(600)")
    server = start("--stall-timeout", 4, PYTHONPATH=[site])
    assert server.chat(server.script(first={}, second={})).headers["X-Hostler-Backend"] == "second"
    listed = json.loads(server.cli("backends", "--server", server.url, "--json").stdout)
    states = {each["name"]: (each["state"], each["reason"]) for each in listed}
    assert states["bad"] == ("broken", "RuntimeError: needs a licence")
    assert states["first"] == (
        "broken",
        "no sign of life for 4 s while starting (see --stall-timeout)",
    )
    assert states["second"] == ("ready", "")


def test_a_slow_load_that_reports_progress_is_healthy(start):
    server = start("--stall-timeout", 3)
    model = server.script(
        first={"on_load": "for n in range(20): time.sleep(0.2); spec.progress('reading', n / 20)"}
    )
    assert server.chat(model).status_code == 200


@pytest.mark.parametrize(
    "fault", ["raise MemoryError", "die()", "raise LoadError('CUDA error: out of memory')"]
)
def test_running_out_of_memory_steps_down(server, fault):
    model = server.script(first={"on_load": f"if spec.context_size > 4096: {fault}"})
    status = server.admin("load", model).json()
    assert [each["settings"]["context_size"] for each in attempts_of(server, model)] == [8192, 4096]
    assert "4096 tokens, since 8192 did not fit" in status["report"]["warnings"][0]


@pytest.mark.parametrize(
    ("config", "fault"),
    [({}, "raise LoadError('bad file')"), ({"context_size": 8000}, "raise MemoryError")],
)
def test_other_failures_and_the_users_own_values_do_not_step_down(server, config, fault):
    model = server.script(config, first={"on_load": fault})
    error_of(server.chat(model), 503, "model_load_failed")
    assert len(attempts_of(server, model)) == 1


def test_an_unknown_architecture_quotes_llama_cpp(server):
    models.fake_gguf(server.folder / "odd-weights.gguf", "quokka")
    (server.folder / "odd.yaml").write_text(
        "backend: llama\nfallback: false\nparameters: {model: odd-weights.gguf}"
    )
    assert (
        "unknown model architecture: 'quokka'"
        in error_of(server.chat("odd"), 503, "model_load_failed")["message"]
    )


def test_gpu_layers_that_do_nothing_warn_and_ps_shows_the_placement(server):
    from hostler_llama_cpp.descriptor import LlamaCppBackend, has_gpu_build

    (server.folder / "layers.yaml").write_text("gpu_layers: 1\nparameters: {model: smol.gguf}")
    assert server.chat("layers", max_tokens=1).status_code == 200
    assert server.wait_for("CPU speed", model="layers", level="warning")
    placement = (
        "1 of 31 layers on GPU"
        if has_gpu_build(LlamaCppBackend().find_module("llama_cpp"))
        else "CPU"
    )
    assert re.search(rf"layers +ready +llama-cpp +{placement} ", server.cli("ps").stdout)


def test_an_absurd_context_starts_no_process(server):
    (server.folder / "absurd.yaml").write_text(
        "context_size: 2000000000\nparameters: {model: smol.gguf}"
    )
    error = error_of(server.chat("absurd"), 503, "model_load_failed")
    assert "TiB of KV cache" in error["message"]
    assert {each["outcome"] for each in error["attempts"]} == {"skipped"}


@pytest.fixture
def deadly_llama_cpp(tmp_path):
    (site := tmp_path / ".site").mkdir()
    (site / "llama_cpp.py").write_text(
        "import os, signal\nprint('checking the CPU')\nos.kill(os.getpid(), signal.SIGILL)"
    )
    return site


def test_transformers_answers_a_gguf_when_llama_cpp_dies(start, tmp_path, gguf, deadly_llama_cpp):
    models.link(gguf, tmp_path / "smol.gguf")
    server = start(PYTHONPATH=[deadly_llama_cpp])
    reply = server.chat("smol", models.FRANCE, temperature=0, max_tokens=6)
    assert reply.headers["X-Hostler-Backend"] == "transformers"
    assert reference.greedy_shortfall(server, "smol", "Name a river.", 6) < reference.QUANTISED
    assert reply.json()["usage"]["prompt_tokens"] == 37
    assert server.wait_for("SIGILL", level="warning", backend="llama-cpp")


def test_with_transformers_missing_too_the_error_tells_the_whole_story(
    tmp_path, gguf, deadly_llama_cpp
):
    (deadly_llama_cpp / "sitecustomize.py").write_text(
        "import sys\nsys.modules['transformers'] = None"
    )
    result = run_cli(
        tmp_path,
        "run",
        models.link(gguf, tmp_path / "smol.gguf"),
        "Hi",
        PYTHONPATH=[deadly_llama_cpp],
    )
    assert result.returncode == 1
    story = re.sub(r"after [\d.]+ s", "after N s", result.stderr)
    remedy = "The engine was built for a CPU with instructions that this one lacks. Rebuild it on this machine."
    assert (
        f'error: Cannot load "smol" (GGUF, llama, Q8_0, 138 MiB). {remedy}\n'
        "  llama-cpp     failed after N s: killed by SIGILL\n"
        "                checking the CPU\n"
        f"                {remedy}\n"
    ) in story
    assert re.search(r"\n  Cannot take it: diffusers, .*does not read GGUF.*\n$", story)
    assert (
        "  transformers  skipped: transformers is not installed\n                hostler backends install "
        in story
    )
