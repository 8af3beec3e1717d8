"""The real clients, set up as the manual says, against a parrot on llama.cpp."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests.agents import long_parrot
from tests.support.programs import code_blocks
from tests.support.server import HOSTLER, environment

pytestmark = pytest.mark.agents

NOTE = "The key is under the mat."
CONTEXT = "65536"
IMPATIENT = Path(__file__).parents[1] / "support/impatient"
BOTH_WAYS = pytest.mark.parametrize("waits", [False, True], ids=["at once", "after a wait"])


@pytest.fixture
def serve(start, tmp_path, project):
    """Starts a server with a model which makes this call.

    With `waits`, the load and the prompt count as long, so clients meet the events of a long wait.
    """
    (project / "NOTE").write_text(NOTE)

    def serve(tool, arguments, context=int(CONTEXT), name="parrot", waits=True):
        long_parrot.write(tmp_path / f"{name}.gguf", tool, arguments, context)
        return start(PYTHONPATH=[IMPATIENT] if waits else [])

    return serve


def set_up(language, server):
    block = code_blocks("docs/agents.md", language)[-1]
    block = block.replace("http://127.0.0.1:8080", server.url).replace("32768", CONTEXT)
    return block.replace("=MODEL", "=parrot").replace('"MODEL"', '"parrot"')


def events_in(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def claude(packages, run_client):
    # The package's install script, which is not run, would only copy this.
    (program,) = packages.glob("@anthropic-ai/claude-code-*/claude")

    def claude(server):
        words = shlex.split(set_up("sh", server))
        variables = dict(word.split("=") for word in words if "=" in word)
        flags = "--output-format", "stream-json", "--verbose", "--allowedTools", "Bash"
        result = run_client(program, "--print", "Read the note.", *flags, **variables)
        assert result.stdout, result.stderr
        return events_in(result.stdout)

    return claude


@pytest.fixture
def codex(packages, run_client, home):
    def codex(server, *flags):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(set_up("toml", server))
        # Its own sandbox needs namespaces, which cannot be made inside this one everywhere.
        flags += "--json", "--skip-git-repo-check", "--sandbox", "danger-full-access"
        program = packages / "@openai/codex/bin/codex.js"
        result = run_client(
            "node", program, "exec", *flags, "Read the note.", HOSTLER_API_KEY="KEY"
        )
        assert result.stdout, result.stderr
        return events_in(result.stdout)

    return codex


def codex_history(home, kind):
    (file,) = home.glob(".codex/sessions/**/*.jsonl")
    payloads = [event["payload"] for event in events_in(file.read_text())]
    return [each for each in payloads if each.get("type") == kind]


def codex_items(events, kind):
    items = [each["item"] for each in events if each["type"] == "item.completed"]
    return [each for each in items if each["type"] == kind]


def check_reuse(first_prompt, reused):
    print(f"The second request reused {reused} tokens, and the first had {first_prompt}.")
    assert first_prompt > 8192  # or this would not be an agent's real prompt
    assert reused >= 0.9 * first_prompt


def test_claude_code_finishes_a_round(serve, claude):
    events = claude(serve("Bash", {"command": "cat NOTE"}, waits=False))
    assert (events[-1]["result"], events[-1]["is_error"]) == (long_parrot.ANSWER, False)
    call, result, answer = [
        each["message"] for each in events if each["type"] in ("assistant", "user")
    ]
    assert call["content"][0]["input"] == {"command": "cat NOTE"}
    assert result["content"][0]["content"] == NOTE
    first_prompt = call["usage"]["input_tokens"] + call["usage"]["cache_read_input_tokens"]
    check_reuse(first_prompt, answer["usage"]["cache_read_input_tokens"])


def test_claude_code_finishes_a_round_after_a_wait(serve, claude):
    events = claude(serve("Bash", {"command": "cat NOTE"}))
    assert (events[-1]["result"], events[-1]["is_error"]) == (long_parrot.ANSWER, False)
    assert events[-1]["usage"]["cache_read_input_tokens"] > 8192


@BOTH_WAYS
def test_claude_code_knows_a_prompt_that_is_too_long(serve, claude, waits):
    events = claude(serve("Bash", {}, context=1024, waits=waits))
    assert events[-1]["result"].startswith("Prompt is too long")  # its own words, and not ours


def test_codex_finishes_a_round(serve, codex, home):
    events = codex(serve("exec_command", {"cmd": "cat NOTE"}))
    assert [each["text"] for each in codex_items(events, "agent_message")] == [long_parrot.ANSWER]
    (command,) = codex_items(events, "command_execution")
    assert command["aggregated_output"].endswith(NOTE)
    first, second = [
        each["info"]["last_token_usage"] for each in codex_history(home, "token_count")
    ]
    check_reuse(first["input_tokens"], second["cached_input_tokens"])


@pytest.fixture
def launch(packages, run_client, tmp_path, project):
    """There is no server, so it starts its own."""
    (project / "NOTE").write_text(NOTE)
    (programs := tmp_path / ".bin").mkdir()
    (programs / "claude").symlink_to(next(packages.glob("@anthropic-ai/claude-code-*/claude")))
    (programs / "codex").symlink_to(packages / "@openai/codex/bin/codex.js")
    (programs / "node").symlink_to(shutil.which("node"))
    own = {key: value for key, value in environment(tmp_path).items() if "HOSTLER_" in key}

    def launch(agent, call, *arguments, context=int(CONTEXT)):
        long_parrot.write(tmp_path / "parrot.gguf", *call, context)
        command = *HOSTLER, "launch", agent, "parrot", "--", *arguments
        return run_client(*command, PATH=f"{programs}:{os.defpath}", **own)

    return launch


def test_launch_runs_claude_code(launch, home):
    flags = "--output-format", "stream-json", "--verbose", "--allowedTools", "Bash"
    result = launch("claude", ("Bash", {"command": "cat NOTE"}), "--print", "Read it.", *flags)
    assert result.returncode == 0, result.stderr
    assert (events_in(result.stdout)[-1]["result"], NOTE in result.stdout) == (
        long_parrot.ANSWER,
        True,
    )
    assert not list(home.glob(".claude/settings*"))


def test_launch_runs_codex(launch, home):
    flags = "--json", "--skip-git-repo-check", "--sandbox", "danger-full-access"
    result = launch("codex", ("exec_command", {"cmd": "cat NOTE"}), "exec", *flags, "Read it.")
    assert result.returncode == 0, result.stderr
    events = events_in(result.stdout)
    assert codex_items(events, "command_execution")[0]["aggregated_output"].endswith(NOTE)
    assert codex_items(events, "agent_message")[0]["text"] == long_parrot.ANSWER
    assert not any("hostler" in file.read_text() for file in home.glob(".codex/*.toml"))


def test_launch_refuses_a_model_that_does_not_suit(launch):
    short = launch("codex", ("exec_command", {"cmd": "ls"}), context=4096)
    assert (short.returncode, "holds 4096 tokens" in short.stderr) == (1, True)


def test_codex_runs_a_call_in_a_namespace(serve, codex, home):
    codex(serve("goals__get_goal", {}))
    (result,) = codex_history(home, "function_call_output")
    assert json.loads(result["output"])["goal"] is None


# Codex has the tools of the next three tests only for the models that it knows by name.


def test_codex_runs_a_free_form_call(serve, codex, project):
    patch = "*** Begin Patch\n*** Add File: A\n+B\n*** End Patch"
    codex(serve("apply_patch", {"input": patch}, name="gpt-5.5"), "--model", "gpt-5.5")
    assert (project / "A").read_text() == "B\n"


def test_codex_searches_for_tools(serve, codex, home):
    events = codex(serve("tool_search", {"query": "goal"}, name="gpt-5.5"), "--model", "gpt-5.5")
    assert codex_history(home, "tool_search_output")[0]["tools"]
    assert codex_items(events, "agent_message")[-1]["text"] == long_parrot.ANSWER


def test_codex_runs_a_tool_that_it_sent_in_its_input(serve, codex, home):
    server = serve("exec", {"input": "text(6*7007)"}, name="gpt-6.2-sol")
    events = codex(server, "--model", "gpt-6.2-sol")
    assert "42042" in str(codex_history(home, "custom_tool_call_output")[0]["output"])
    assert codex_items(events, "agent_message")[-1]["text"] == long_parrot.ANSWER


@BOTH_WAYS
def test_codex_knows_a_prompt_that_is_too_long(serve, codex, waits):
    events = codex(serve("exec_command", {}, context=1024, waits=waits))
    assert "ran out of room" in events[-1]["error"]["message"]  # its own words, and not ours


@pytest.mark.parametrize("provider", ["responses", "chat", "messages"])
def test_the_ai_sdk_finishes_a_round(serve, packages, run_client, project, provider):
    server = serve("weather", {"city": "Rome"})
    (project / "node_modules").symlink_to(packages)
    script = shutil.copy(Path(__file__).with_name("round.mjs"), project)
    result = run_client("node", script, provider, server.url)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert (seen["cities"], seen["answers"]) == (["Rome"], [long_parrot.ANSWER] * 2)
    if provider == "responses":
        assert "item_reference" in [each.get("type") for each in seen["bodies"][-1]["input"]]
