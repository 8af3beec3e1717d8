"""search: well-known models that fit this machine, and the Hub's."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostler.cli import options
from hostler.cli.display import print_json, print_table, say
from hostler.common.units import format_bytes

if TYPE_CHECKING:
    from hostler.planning.search import Row
    from hostler_sdk import Hardware


def search(
    word: Annotated[
        str, typer.Argument(help="A part of a name, or an ability such as code or pictures.")
    ] = "",
    as_json: options.Json = False,
) -> None:
    """List well-known models that fit this machine. With a word, also ask the Hub."""
    from hostler.planning.search import HUB_FAILED, known, on_the_hub

    machine = _machine()
    rows = [row for row in known(machine, word) if word or row["fits"]]
    if (more := on_the_hub(word, machine) if word else []) is None:
        say(HUB_FAILED)
    rows += more or []
    if as_json:
        print_json(rows)
    elif rows:
        _print(rows)
        say("To try one: hostler run NAME. For closer figures: hostler doctor NAME")
    else:
        say(f"Nothing was found for {word!r}. hostler search, with no word, lists what fits here.")


def suggest(folder: Path | None) -> None:
    """For `run` with no model."""
    from hostler.cli.local import open_catalog
    from hostler.planning.search import suggestions

    say("Name a model, as in: hostler run NAME")
    if here := [entry.name for entry in open_catalog(folder)[0].entries() if not entry.error]:
        say(f"You have {', '.join(here[:10])}{' and more' * (len(here) > 10)}.")
    say("These suit this machine, and hostler search lists more:")
    _print(suggestions(_machine()))


def _machine() -> "Hardware":
    from hostler.backends.discovery import discover
    from hostler.backends.queries import EngineQueries

    return EngineQueries(discover()).hardware()


def _print(rows: list["Row"]) -> None:
    def cells(row: "Row") -> list[str]:
        sizes = [
            format_bytes(row[key]) if row[key] else "" for key in ("size_bytes", "memory_bytes")
        ]
        fits = {True: "yes", False: "no", None: ""}[row["fits"]]
        return [row["name"], *sizes, fits, ", ".join(row["abilities"]), row["licence"]]

    print_table(("NAME", "SIZE", "MEMORY", "FITS", "ABILITIES", "LICENCE"), list(map(cells, rows)))
