"""What the commands that make a file share."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from hostler.cli.display import say
from hostler.common.own_files import replacing
from hostler_sdk import HostlerError


def format_of(output: Path, by_suffix: Mapping[str, str]) -> str:
    """Asked before the work, which may take minutes."""
    if (form := by_suffix.get(output.suffix.lower())) is None:
        raise HostlerError(
            "invalid_request", f"--output must end in one of {', '.join(by_suffix)}."
        )
    if not output.parent.is_dir():
        raise HostlerError("invalid_request", f"--output: there is no folder {output.parent}.")
    if output.is_dir():
        raise HostlerError("invalid_request", f"--output: {output} is a folder. Name a file.")
    return form


@contextlib.contextmanager
def writing(output: Path) -> Iterator[IO[bytes]]:
    """A failure leaves an older file of that name as it was."""
    is_a_pipe = output.exists() and not output.is_file()
    with output.open("wb") if is_a_pipe else replacing(output.resolve()) as file:
        yield file
    say(f"Wrote {output}")


@contextlib.contextmanager
def progress_bar(name: str) -> Iterator[Callable[[float, float], None]]:
    """Gives a function of how much is done, and of how much in all."""
    from rich.console import Console
    from rich.progress import Progress

    console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
    with Progress(console=console, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(name, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
