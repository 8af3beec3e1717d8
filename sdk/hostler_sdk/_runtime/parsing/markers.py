"""Markers: the fixed text between the parts of an answer, such as `<tool_call>{"name": "`.

A marker is compared piece by piece, and white space between pieces is ignored, since models vary
it. Four private-use characters stand for what changes from call to call.
"""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

NAME, KEY, ID, INDEX = "\ue000", "\ue001", "\ue002", "\ue003"
WILDCARDS = {
    NAME: r"[A-Za-z0-9_.-]{1,128}",
    KEY: r'[^<>"\n]{1,200}',
    ID: r"[A-Za-z0-9_-]{1,64}",
    INDEX: r"[0-9]{1,6}",
}
TAG = re.compile(r"<[^<>\s\ue000-\ue003]+>|\[/?[A-Z_]{3,}\]")
_PIECE = re.compile(rf"{TAG.pattern}|\s+|[A-Za-z_]+|[0-9]+|</|.", re.DOTALL)
_WILDCARDS = {piece: re.compile(pattern) for piece, pattern in WILDCARDS.items()}
_SPACE = re.compile(r"\s*")


@functools.lru_cache(maxsize=512)
def pieces_of(marker: str) -> tuple[str, ...]:
    """Tags, words, numbers, runs of white space, and single characters."""
    return tuple(_PIECE.findall(marker))


def squeeze(text: str) -> str:
    return "".join(text.split())


def shared_start(marker: str, other: str) -> str:
    """The start of `marker` that `other` has too, in whole pieces."""
    others = (piece for piece in pieces_of(other) if not piece.isspace())
    shared = seen = ""
    for piece in pieces_of(marker):
        seen += piece
        if not piece.isspace():
            if piece != next(others, None):
                break
            shared = seen
    return shared


def without_start(marker: str, start: str) -> str:
    """Unchanged, unless it begins with all of `start`."""
    shared = shared_start(marker, start)
    return marker[len(shared) :] if squeeze(shared) == squeeze(start) else marker


def without_end(marker: str, end: str) -> str:
    """Unchanged, unless it ends with all of `end`."""
    if not squeeze(marker).endswith(squeeze(end)):
        return marker
    for _ in squeeze(end):
        marker = marker.rstrip()[:-1]
    return marker


@dataclass
class Reading:
    """How far a text goes along with one marker."""

    marker: str
    end: int  # in the text, after the last piece that matched
    complete: bool = False
    may_go_on: bool = False  # the text ran out before it could disagree
    spelled: str = ""  # what was read, with the marker's own white space
    name: str = ""
    key: str = ""


def read(marker: str, text: str, start: int, names: Collection[str], *, last: bool) -> Reading:
    """NAME matches only `names`. With `last`, no more text will come."""
    reading, pieces = Reading(marker, start), pieces_of(marker.lstrip())
    space = ""
    for position, piece in enumerate(pieces):
        if piece.isspace():
            space = piece
            continue
        here = _after_space(text, reading.end)
        # Or the marker "all\n" would be found in "allow".
        following = "".join(pieces[position + 1 : position + 2])
        needs_a_break = piece.isalpha() and following.isspace()
        word, is_whole = _read_piece(piece, needs_a_break, text, here, names, last)
        if word is None:
            return reading
        if word or here > reading.end:
            reading.spelled += space + word
        if not is_whole:
            reading.may_go_on = True
            return reading
        reading.end, space = here + len(word), ""
        if piece == NAME:
            reading.name = word
        elif piece == KEY:
            reading.key = word.strip()
    reading.complete = True
    return reading


def _after_space(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    return found.end() if found else position


def _read_piece(
    piece: str, needs_a_break: bool, text: str, here: int, names: Collection[str], last: bool
) -> tuple[str | None, bool]:
    """What the text has of the piece (None if it disagrees), and whether that is all of it."""
    if here == len(text):
        return "", False
    if piece in _WILDCARDS:
        found = _WILDCARDS[piece].match(text, here)
        if found is None:
            return None, False
        word, is_whole = found[0], last or found.end() < len(text)
        if piece != NAME:
            return word, is_whole
        is_known = word in names if is_whole else any(name.startswith(word) for name in names)
        return word if is_known else None, is_whole
    word = text[here : here + len(piece)]
    if not piece.startswith(word):
        return None, False
    if word != piece or not needs_a_break:
        return word, word == piece
    following = text[here + len(piece) : here + len(piece) + 1]
    if following.isalnum() or following == "_":
        return None, False
    return word, bool(following) or last


@dataclass
class Finding:
    """Where a marker begins, or may begin. Without `reading`, more text must come to tell."""

    start: int
    reading: Reading | None
    candidates: list[Reading]


class Markers:
    """The markers that may come next. The result never depends on how the text was split."""

    def __init__(self, markers: Iterable[str], names: Collection[str] = ()) -> None:
        self._markers = [marker for marker in dict.fromkeys(markers) if marker.strip()]
        self._names = names
        firsts = (marker.lstrip()[0] for marker in self._markers)
        self._starts = re.compile("|".join({WILDCARDS.get(c, re.escape(c)) for c in firsts}))

    def __bool__(self) -> bool:
        return bool(self._markers)

    def at(self, text: str, start: int, *, last: bool) -> Finding | None:
        """The longest marker at `start`, once no longer one is possible."""
        readings = [read(each, text, start, self._names, last=last) for each in self._markers]
        candidates = [each for each in readings if each.complete or each.may_go_on]
        if not candidates:
            return None
        if not last and any(each.may_go_on for each in candidates):
            return Finding(start, None, candidates)
        complete = [each for each in candidates if each.complete]
        longest = max(complete, key=lambda each: each.end, default=None)
        return Finding(start, longest, candidates)

    def search(self, text: str, *, last: bool) -> Finding | None:
        if self._markers:
            for found in self._starts.finditer(text):
                if finding := self.at(text, found.start(), last=last):
                    return finding
        return None
