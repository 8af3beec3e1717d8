"""An import is a config in the models folder, which names the weights by their path."""

import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from hostler.catalog.snapshot import Entry


@dataclass
class Found:
    """A model in another program's store."""

    name: str
    source: str  # what it is there, even after a change
    version: str = ""
    config: dict[str, Any] = field(default_factory=dict)  # empty if it cannot be imported
    remarks: list[str] = field(default_factory=list)  # what could not be carried

    @property
    def origin(self) -> str:
        return f"{self.source}#{self.version}"


def file_mates(entry: Entry, entries: Sequence[Entry]) -> list[str]:
    """The other models that its config's file defines."""
    others = (each for each in entries if each.name != entry.name and each.config.origin)
    return [each.name for each in others if each.config.file == entry.config.file]


def write_import(folder: Path, found: Found, entries: Sequence[Entry]) -> str:
    """Returns what happened. `entries` are the models that are there."""
    earlier = next(
        (each for each in entries if each.config.imported_from.rpartition("#")[0] == found.source),
        None,
    )
    if earlier is not None and earlier.config.imported_from == found.origin:
        return "here already"
    file = earlier.config.file if earlier else _file_for(folder, found.name)
    if obstacle := _obstacle(found, earlier, file, entries):
        found.remarks[:] = [obstacle]
        return "skipped"
    yaml, text = YAML(typ="rt"), io.StringIO()
    yaml.width = 2**20
    name = earlier.name if earlier else found.name
    yaml.dump({"name": name, **found.config, "imported_from": found.origin}, text)
    folder.mkdir(parents=True, exist_ok=True)
    (unfinished := file.with_name(f"{file.name}.tmp")).write_text(text.getvalue(), encoding="utf-8")
    if earlier:  # the user may have edited it
        backup = file.replace(file.with_name(f"{file.name}.bak"))
        found.remarks.append(f"Its earlier config is now {backup}")
    unfinished.replace(file)
    return "updated" if earlier else "imported"


def _obstacle(found: Found, earlier: Entry | None, file: Path, entries: Sequence[Entry]) -> str:
    if earlier is not None:
        others = file_mates(earlier, entries)
        return (
            f"It has changed, but {file} also defines {others[0]}. Move that out." if others else ""
        )
    if taken := next((each for each in entries if each.name == found.name), None):
        remedy = "To serve both, write a config for this one."
        return taken.config.error or f"Another model here has that name. {remedy}"
    return f"{file} is in the way. Rename it." if file.exists() else ""


def _file_for(folder: Path, name: str) -> Path:
    stem = re.sub(r"[^\w.@-]", "_", name).lstrip(".")[:50]
    if stem != name:  # or two names could get one file
        stem += f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
    return folder / f"{stem}.yaml"
