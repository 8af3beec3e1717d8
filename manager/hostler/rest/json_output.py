"""Writes JSON: at once, or piece by piece for a reply that would not fit in memory many times over.

Any array in a reply may be an iterator, whose items are then made only as they are written.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)
_CHARACTERS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Rows:
    """A long array of small items. Writing several in one call is far quicker."""

    items: Iterable[Any]
    at_once: int = 32

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def dumps(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def pieces_of(value: Any) -> Iterator[bytes]:
    """Joined, they are `dumps(value)`."""
    if isinstance(value, str):
        starts = range(0, len(value), _CHARACTERS_AT_ONCE)
        yield b'"'
        yield from (dumps(value[start : start + _CHARACTERS_AT_ONCE])[1:-1] for start in starts)
        yield b'"'
    elif isinstance(value, dict):
        yield from _enclosed(b"{}", itertools.starmap(_member, value.items()))
    elif isinstance(value, Rows):
        yield from _enclosed(b"[]", _batches(value))
    elif isinstance(value, list | Iterator):
        yield from _enclosed(b"[]", map(pieces_of, value))
    else:
        yield dumps(value)


def _member(key: str, value: Any) -> Iterator[bytes]:
    return itertools.chain(pieces_of(key), [b":"], pieces_of(value))


def _batches(rows: Rows) -> Iterator[list[bytes]]:
    items = iter(rows)
    while batch := list(itertools.islice(items, rows.at_once)):
        yield [dumps(batch)[1:-1]]


def _enclosed(brackets: bytes, members: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield brackets[:1]
    for position, member in enumerate(members):
        if position:
            yield b","
        yield from member
    yield brackets[1:]
