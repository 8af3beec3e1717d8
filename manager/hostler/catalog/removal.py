"""Removes a model that hostler pulled or imported, and never a file that the user put there."""

from pathlib import Path

from hostler.catalog.catalog import Catalog
from hostler.catalog.downloads.store import remove_derived
from hostler.catalog.imports.writing import file_mates
from hostler_sdk import HostlerError


def removable_name(catalog: Catalog, name: str) -> str:
    """The model's own name. Raises if it is not hostler's to remove."""
    downloads = {*catalog.store.names(), *catalog.store.unfinished()}
    entry = catalog.find_exactly(name)
    is_imported = entry is not None and bool(entry.config.imported_from)
    if name in downloads and not is_imported:
        return name
    if entry is None:
        raise catalog.not_found(name)
    if name in entry.config.aliases:
        problem = f"{name} is an alias of {entry.name}. Name that."
    elif is_imported and (others := file_mates(entry, catalog.entries())):
        problem = f"{entry.config.file} also defines {others[0]}. Take {name} out of it yourself."
    elif is_imported or entry.name in downloads:
        return entry.name
    elif entry.config.error:
        problem = f"{entry.error} Mend or delete that file."
    else:
        where = entry.config.origin or entry.path
        problem = f"hostler did not pull {name}, so it will not delete it. It is at {where}"
    raise HostlerError("invalid_request", problem)


def remove(catalog: Catalog, name: str, cache: Path) -> None:
    name = removable_name(catalog, name)
    entry = catalog.find_exactly(name)
    if entry is not None and entry.config.imported_from:
        entry.config.file.unlink()
        if all(other.path != entry.path for other in catalog.entries()):
            remove_derived(cache, entry.path)
    elif name in catalog.store.names():
        catalog.store.remove(name, cache)
    else:
        catalog.store.remove_unfinished(name)
