"""import."""

from pathlib import Path
from typing import Annotated

import typer

from hostler.cli import options
from hostler.cli.display import printable, say
from hostler_sdk import HostlerError


def import_models(
    source: Annotated[str, typer.Argument(help="ollama, lmstudio, huggingface, or a path.")],
    models: options.Models = None,
) -> None:
    """Serve the models that another program has, where they lie. Nothing is copied or changed."""
    from hostler.catalog.imports.stores import PROGRAMS, models_at, places_of, stores_of
    from hostler.catalog.imports.writing import write_import
    from hostler.cli.local import open_catalog

    program = source.lower().replace("-", "").replace(" ", "")
    if program in PROGRAMS:
        places, searched = stores_of(program), " or ".join(map(str, places_of(program)))
    else:
        program, places, searched = "", [Path(source).expanduser().absolute()], source
        if not places[0].exists():
            message = f"{source} is not a path that exists, nor one of {', '.join(PROGRAMS)}."
            raise HostlerError("invalid_request", message)
    catalog, plugins = open_catalog(models)
    found = [each for place in places for each in models_at(place, plugins, program=program)]
    if not found:
        message = f"No models can be read in {searched}. If they are elsewhere: hostler import PATH"
        raise HostlerError("model_not_found", message)
    entries, written = catalog.entries(), set()
    for each in found:
        if each.name in written:
            entries = catalog.entries()
        outcome = write_import(catalog.folder, each, entries) if each.config else "skipped"
        written.add(each.name)
        print(printable(f"{each.name}: {outcome}"))
        for remark in each.remarks if outcome != "here already" else ():
            print(printable(f"  {remark}"))
    if not any(each.config for each in found):
        raise HostlerError("model_invalid", "None of them could be imported.")
    say(f"Their configs are in {catalog.folder}. The weights stay where they are: keep them there.")
