"""Programs that some tests need, and the code that the manual prints."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    """Its path. Without it the test is skipped, or fails where every test is meant to run."""
    if (path := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(
            f"{name} is not installed"
        )
    return path


def run(*command, **keywords):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **keywords
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip_install(package, site):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    return site


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
