"""Writes a new plugin from the files in template/."""

import re
from importlib import metadata, resources
from pathlib import Path
from string import Template

from hostler.backends.discovery import discover
from hostler_sdk import HostlerError

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "descriptor.py": "src/$module/__init__.py",
    "engine.py": "src/$module/engine.py",
    "sample": "models/sample.$name",
    "test.py": "tests/test_$module.py",
}
# A plugin's name becomes its module (hostler_NAME) and its models' suffix (.NAME). These names
# would clash with the SDK, or with files that hostler already reads or skips.
_RESERVED = (
    "sdk",
    "gguf",
    "yaml",
    "yml",
    "json",
    "bin",
    "bak",
    "tmp",
    "part",
    "partial",
    "download",
    "incomplete",
)


def write_plugin(name: str, folder: Path) -> None:
    if len(name) > 40 or not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise HostlerError(
            "invalid_request",
            f"{name[:60]!r} cannot name a plugin. "
            "Use up to 40 lower-case letters, digits and dashes: my-engine.",
        )
    if folder.exists() or folder.is_symlink():
        raise HostlerError(
            "invalid_request", f"./{folder} exists already. Choose another name, or remove it."
        )
    if name in _RESERVED or discover().find(name) or any(metadata.distributions(name=name)):
        raise HostlerError(
            "invalid_request",
            f"{name} already names a backend, package or file type. Choose another.",
        )
    words = {
        "name": name,
        "module": f"hostler_{name.replace('-', '_')}",
        "Name": name.title().replace("-", ""),
    }
    for source, target in _FILES.items():
        text = (resources.files(__package__) / "template" / f"{source}.template").read_text()
        path = folder / Template(target).substitute(words)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(words))
