"""The entry point: the list of commands, and how errors end the program."""

import itertools
import os
import sys
from typing import Annotated

import typer

from hostler.cli import (
    backends,
    cache,
    doctor,
    draw,
    keys,
    launch,
    models,
    plugin,
    remote,
    run,
    search,
    serve,
    show,
    speech,
)
from hostler_sdk import HostlerError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(speech.transcribe)
app.command()(speech.say)
app.command()(draw.draw)
app.command()(serve.serve)
app.command()(launch.launch)
app.command()(search.search)
app.command()(models.pull)
app.command("list")(models.list_models)
app.command()(show.show)
app.command("import")(models.import_models)
app.command()(models.rm)
app.command()(remote.ps)
app.command()(remote.load)
app.command()(remote.unload)
app.command()(remote.logs)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(keys.app, name="keys")
app.add_typer(backends.app, name="backends")
app.add_typer(plugin.app, name="plugin")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hostler {version('hostler')}")
        raise typer.Exit


@app.callback()
def _hostler(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A local model server.
    It finds an engine for your model, keeps it alive, and says why when it cannot.
    """


def _refuse_two_folders(arguments: list[str]) -> None:
    """The parser would keep the last, and drop the other's models without a word."""
    flags = itertools.takewhile(lambda word: word != "--", arguments)
    if sum(word.partition("=")[0] == "--models" for word in flags) > 1:
        message = "--models takes one folder. Link the other, or its configs, into that one."
        raise HostlerError("invalid_request", message)


def main() -> None:
    if sys.platform == "win32":
        sys.exit(
            "hostler needs unix sockets and process groups. On Windows, install and run it in WSL2."
        )
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        _refuse_two_folders(sys.argv)
        app(prog_name="hostler")
    except HostlerError as error:
        sys.exit(f"error: {error.message}")
    except BrokenPipeError:
        # The reader has left, so the flush in a normal exit would fail too. 141 is 128 + SIGPIPE.
        os._exit(141)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        sys.exit(f"error: {reason}")
