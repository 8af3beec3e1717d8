"""Installs the lowest version that pyproject.toml allows of each of hostler's dependencies."""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def lowest(text: str) -> str:
    requirement = Requirement(text)
    (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return f"{requirement.name}=={bound}"


project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
pins = map(lowest, project["dependencies"])
subprocess.run([sys.executable, "-m", "pip", "install", *pins], check=True)
