"""Removes a model that hostler pulled or imported, and never a file that the user put there."""

import shutil
from pathlib import Path

from hostler.catalog.catalog import Catalog
from hostler.catalog.downloads.store import cache_folder, prompts_folder
from hostler.catalog.imports.writing import config_file_for
from hostler_sdk import HostlerError


def removable_name(catalog: Catalog, name: str) -> str:
    """The model's own name. Raises if it is not hostler's to remove."""
    pulled = catalog.store.names()
    entry = catalog.find_exactly(name)
    if name in pulled and not (entry and entry.config.imported_from):
        return name
    if entry is None:
        raise catalog.not_found(name)
    if name in entry.config.aliases:
        raise HostlerError("invalid_request", f"{name} is an alias of {entry.name}. Name that.")
    is_imported = entry.config.imported_from and entry.config.origin.startswith(
        f"{config_file_for(catalog, entry.name)}:"
    )
    if entry.name in pulled or is_imported:
        return entry.name
    where = entry.config.origin or entry.path
    message = f"hostler did not pull {name}, so it will not delete it. It is at {where}"
    raise HostlerError("invalid_request", message)


def remove(catalog: Catalog, name: str, cache: Path) -> None:
    name = removable_name(catalog, name)
    entry = catalog.find_exactly(name)
    if entry is None or not entry.config.imported_from:
        catalog.store.remove(name, cache)
        return
    config_file_for(catalog, name).unlink()
    if all(other.path != entry.path for other in catalog.entries()):
        for derived in (cache_folder, prompts_folder):
            shutil.rmtree(derived(cache, entry.path), ignore_errors=True)
