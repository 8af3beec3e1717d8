"""An import is a config in the models folder, which names the weights by their path."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ruamel.yaml import YAML

from hostler.catalog.catalog import Catalog
from hostler.catalog.snapshot import Entry


@dataclass
class Found:
    """A model in another program's store."""

    name: str
    origin: str  # it changes when the model does
    config: dict[str, Any] = field(default_factory=dict)  # empty if it cannot be imported
    remarks: list[str] = field(default_factory=list)  # what could not be carried


def config_file_for(catalog: Catalog, name: str) -> Path:
    # A leading dot would hide the file.
    return (
        catalog.folder / f"{quote(name, safe='@').replace('.', '%2E', name.startswith('.'))}.yaml"
    )


def write_import(catalog: Catalog, found: Found, existing: Entry | None) -> str:
    """Returns what happened. `existing` has the name now."""
    file = config_file_for(catalog, found.name)
    if existing is not None and existing.config.imported_from == found.origin:
        return "here already"
    is_ours = existing is not None and bool(existing.config.imported_from) and file.exists()
    if not is_ours and (existing is not None or file.exists()):
        found.remarks[:] = ["Another model here has that name."]
        return "skipped"
    yaml, text = YAML(typ="rt"), io.StringIO()
    yaml.width = 2**20
    yaml.dump({"name": found.name, **found.config, "imported_from": found.origin}, text)
    catalog.folder.mkdir(parents=True, exist_ok=True)
    (unfinished := file.with_name(f"{file.name}.tmp")).write_text(text.getvalue(), encoding="utf-8")
    if is_ours:  # the user may have edited it
        backup = file.replace(file.with_name(f"{file.name}.bak"))
        found.remarks.append(f"Its earlier config is now {backup}")
    unfinished.replace(file)
    return "updated" if is_ours else "imported"
