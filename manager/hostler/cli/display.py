"""Plain output for terminals and pipes."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names, logs and answers must not be able to steer the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def say(text: str) -> None:
    """For the user's eyes, not for a pipe."""
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never wrapped or cut, so that a name can be copied or found with grep."""
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )
