"""With a stand-in agent. The agents' suite runs the real ones."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.server import HOSTLER, environment, eventually, wait_until_gone


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / ".bin").mkdir()
    (folder / "claude").write_text(
        '#!/bin/sh\necho "$ANTHROPIC_MODEL,$ANTHROPIC_API_KEY,$1"; exit 7'
    )
    (folder / "claude").chmod(0o755)
    return f"{folder}:{os.defpath}"


def test_a_model_that_makes_no_call_is_refused_unless_forced(start, path):
    server = start()
    name = server.script({"context_size": 32768}, first={"say": ["No."]})
    refused = server.cli("launch", "claude", name, PATH=path)
    assert (refused.returncode, "made no call" in refused.stderr) == (1, True)
    arguments = "launch", "claude", name, "--force", "--", "--print"
    forced = server.cli(*arguments, PATH=path, ANTHROPIC_API_KEY="the user's own")
    assert (forced.returncode, forced.stdout) == (7, f"{name},,--print\n")


def test_its_own_server_ends_with_the_terminal_even_during_a_load(tmp_path, path):
    loading = "(FOLDER / '.loading').touch(); wait_for('never')"
    (tmp_path / "slow.script").write_text(json.dumps({"first": {"on_load": loading}}))
    command = [*HOSTLER, "launch", "claude", "slow"]
    with subprocess.Popen(command, env=environment(tmp_path, PATH=path)) as launcher:
        eventually((tmp_path / ".loading").exists, bool)
        started = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGHUP)
    assert len(started) == 2
    wait_until_gone([each.pid for each in started])
