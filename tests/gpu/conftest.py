"""Installs each engine for the GPU as a user would, and ends with a table of results and speeds."""

import functools
import os
import shutil

import pytest

from tests.support.server import run_cli

HOURS = 2 * 3600
_rows = {}


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """Environments stay in GPU_BACKENDS, so that a second run builds nothing."""
    chosen = {"HOSTLER_BACKENDS": os.environ.get("GPU_BACKENDS") or tmp_path_factory.mktemp("all")}
    chosen["HOSTLER_LLAMA_WHEELS"] = os.environ.get("HOSTLER_LLAMA_WHEELS")
    chosen["HOSTLER_LLAMA_SERVER"] = shutil.which("llama-server")
    return chosen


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
