"""The conformance kit, for a plugin's own tests."""

import os
import subprocess
import sys


def check_backend(name: str, model: str | os.PathLike[str], *, prompt: str | None = None) -> str:
    """Run `hostler plugin check`. Returns its report, or raises AssertionError with it."""
    __tracebackhide__ = True  # pytest then shows the report, not this function
    command = [sys.executable, "-m", "hostler", "plugin", "check", f"--model={os.fspath(model)}"]
    command += [] if prompt is None else [f"--prompt={prompt}"]
    result = subprocess.run([*command, "--", name], capture_output=True, text=True, check=False)
    if result.returncode:
        raise AssertionError(f"\n{result.stdout}{result.stderr}")
    return result.stdout
