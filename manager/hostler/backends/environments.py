"""A backend's private Python environment, as the supervisor sees it.

BACKENDS/.environments/NAME is a link to a virtual environment, so that a new one replaces it in one step.
"""

import functools
import hashlib
import json
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hostler.settings import backends_folder
from hostler_sdk import Backend

RECORD = "hostler.json"  # {"format": 1, "fingerprint": ..., "requirements": [...], "with": [...], "python": ...}


@dataclass(frozen=True)
class Environment:
    folder: Path
    backend: Backend

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def site_packages(self) -> Path:
        return next(self.folder.glob("lib/*/site-packages"), self.folder)

    @property
    def record(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def stale(self) -> bool:
        """Whether hostler or the plugin has changed since they were copied. The copies still run."""
        return self.record.get("fingerprint") != self.fingerprint

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for source in copied_code(self.backend):
            for file in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
                digest.update(file.read_bytes())
        return digest.hexdigest()


def place_of(name: str) -> Path:
    return backends_folder() / ".environments" / name


def open_environment(backend: Backend) -> Environment | None:
    return (
        Environment(place_of(backend.name), backend)
        if backend.engine and place_of(backend.name).exists()
        else None
    )


def plugin_modules(backend: Backend) -> set[str]:
    """The top-level modules that hold its two halves."""
    return {
        name.partition(":")[0].partition(".")[0]
        for name in (type(backend).__module__, backend.engine)
    }


def copied_code(backend: Backend) -> list[Path]:
    """The SDK and the plugin as this process sees them, wherever they were installed from."""
    sources = []
    for name in sorted({"hostler_sdk", *plugin_modules(backend)}):
        if spec := find_spec(name):  # otherwise the engine is in one of the requirements
            sources += [
                Path(each) for each in spec.submodule_search_locations or [spec.origin or name]
            ]
    return sources


def command_for(backend: Backend, environment: Environment | None) -> list[str]:
    # -P keeps the working folder off sys.path, where a stray file could shadow an engine. -I also
    # ignores PYTHONPATH, which would bring the supervisor's packages into a private environment.
    python = [str(environment.python), "-I"] if environment else [sys.executable, "-P"]
    return list(backend.command) or [*python, "-u", "-m", "hostler_sdk._runtime", backend.engine]
