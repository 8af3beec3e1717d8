"""Plain output for terminals and pipes."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drops control characters, so that names, logs and answers cannot send terminal escapes."""
    return _CONTROL_CHARACTERS.sub("", text)


def say(text: str) -> None:
    """Prints to stderr, so that a pipe gets only the command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never wrapped or cut, so that a name can be copied or found with grep."""
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(padded).rstrip())
