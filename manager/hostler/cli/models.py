"""pull, list and rm."""

from typing import Annotated, Any

import typer

from hostler.cli import options
from hostler.cli.display import print_json, print_table, say
from hostler.settings import default_cache
from hostler.units import format_bytes
from hostler_sdk import HostlerError

_HEADINGS = ("NAME", "FORMAT", "ARCHITECTURE", "QUANTISATION", "SIZE", "SOURCE")


def pull(
    model: Annotated[
        str, typer.Argument(help="org/repo, org/repo:Q4_K_M, or the URL of a GGUF file.")
    ],
    models: options.Models = None,
) -> None:
    """Download a model, and print its name."""
    from hostler.catalog.downloads.sources import parse_source
    from hostler.cli.local import fetch, open_catalog

    source = parse_source(model)
    if source is None:
        raise HostlerError(
            "invalid_request",
            f"{model!r} is not a Hugging Face id (org/repo or org/repo:Q4_K_M) "
            "or the URL of a file.",
        )
    catalog, _ = open_catalog(models)
    downloaded = fetch(catalog, source)
    if not downloaded:
        say("It is here already. To get a newer version, hostler rm it first.")
    print(source.name)


def list_models(models: options.Models = None, as_json: options.Json = False) -> None:
    """List the models in the models folder, and what is wrong with any of them."""
    from hostler.catalog.models.inspection import inspect
    from hostler.cli.local import open_catalog

    catalog, plugins = open_catalog(models, must_exist=True)
    rows = []
    for entry in catalog.entries():
        row: dict[str, Any] = {
            "name": entry.name,
            "source": entry.source,
            "path": str(entry.path),
            "format": "",
            "architecture": "",
            "quantization": "",
            "size_bytes": 0,
            "error": entry.error,
            "warnings": entry.config.warnings,
        }
        try:
            if not entry.error:
                facts = inspect(entry.path, plugins.backends)
                for key in ("format", "architecture", "quantization", "size_bytes"):
                    row[key] = getattr(facts, key)
        except HostlerError as error:
            row["error"] = error.message
        rows.append(row)
    if as_json:
        print_json(rows)
    elif not rows:
        say(f"No models in {catalog.folder}. Try: hostler pull HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        print_table(_HEADINGS, [_cells(row) for row in rows])
        for row in rows:
            for problem in filter(None, (row["error"], *row["warnings"])):
                say(f"{row['name']}: {problem}")


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    size = format_bytes(row["size_bytes"]) if row["size_bytes"] else ""
    return (
        row["name"],
        row["format"] or "invalid",
        row["architecture"],
        row["quantization"],
        size,
        row["source"],
    )


def rm(
    model: options.ModelName, models: options.Models = None, cache: options.Cache = None
) -> None:
    """Delete a pulled model, its conversions and its prompts. Other files are never touched."""
    from hostler.cli.local import open_catalog

    catalog, _ = open_catalog(models)
    if model not in catalog.store.names():
        entry = catalog.get(model)
        where = entry.config.origin or entry.path
        raise HostlerError(
            "invalid_request",
            f"hostler did not pull {model}, so it will not delete it. It is at {where}",
        )
    catalog.store.remove(model, cache or default_cache())
    say(f"Removed {model}")
