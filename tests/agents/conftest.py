"""Run these with `tox -e agents`, which installs the clients and gives them a network of their own."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.server import PATIENCE


@pytest.fixture(scope="session")
def packages():
    """The node_modules that has the clients."""
    # They call their makers' servers, so they must have nowhere to reach.
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert up == ["lo"], "run it with tox -e agents"
    return Path(os.environ["AGENTS_FOLDER"]) / "node_modules"


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture
def run_client(packages, home, project):
    """Runs a program in the project's folder, with nothing of the developer's settings."""

    def run(program, *arguments, **variables):
        return subprocess.run(
            [shutil.which(program), *arguments],
            cwd=project,
            env={"HOME": home, "PATH": os.defpath, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
            check=False,
        )

    return run
