r"""Lets a model spell a legal value in a way that the grammar lacks: 1e-05, 3.0 or caf\u00e9.

A grammar with every spelling would be no help. Under a maximum of 100 it would have to allow 150,
since 150e-1 may follow, and then force that exponent on a model that meant 150. One with only the
plain spellings turns 1e-05 into 1. So where a model wants to go on with a number or an escape that
the mask forbids, it writes on trial, unmasked and unseen, until that is complete. The grammar then
judges the plain spelling of what was written.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

from hostler_sdk._runtime.decoding.scalars import plain_number, plain_string

# A number that more text could go on with, where a value may begin.
_OPEN_NUMBER = re.compile(rb"(?<![^\s:,\[=>(])(?=[-\d])-?(\d+(\.\d*)?([eE][+-]?\d*)?)?\Z")
_NUMBER_CHARACTERS = re.compile(rb"[-+.\deE]*")
_NUMBER = re.compile(rb"(-?(?:0|[1-9]\d*)(?:\.\d+)?)(?:[eE]([+-]?\d+))?")
_HEX = rb"[0-9a-fA-F]"
_HIGH_SURROGATE = rb"\\u[dD][89abAB]" + _HEX * 2
_ESCAPE = re.compile(rb"%b\\u%b{4}|\\u%b{4}|\\.|\x7f" % (_HIGH_SURROGATE, _HEX, _HEX), re.DOTALL)
_OPEN_ESCAPE = re.compile(
    rb"(?<!\\)(\\\\)*(%b|(%b)?\\(u%b{0,3})?)\Z" % (_HIGH_SURROGATE, _HIGH_SURROGATE, _HEX)
)
_LONGEST_TRIAL = 400  # bytes
_LARGEST_EXPONENT = 400  # past any float, so that a larger one meets the same bounds
_CONTEXT = 64  # bytes


@dataclass
class Trial:
    """Tokens that the mask has not passed."""

    number_start: int | None  # in the text; None for a trial of escapes
    text: bytes  # from the last token that left no number or escape open
    tokens: list[int] = field(default_factory=list)
    is_over: bool = False
    replacement: str | None = None  # for the client, in place of the tokens' own text

    def take(self, token: int, piece: bytes) -> bool:
        """Returns False for a token that only shows the number to have ended before it."""
        start = self.number_start
        if start is not None and self.text[start:] and not goes_on_with_a_number(piece):
            self.is_over = True
            return False
        self.text += piece
        self.tokens.append(token)
        is_open = (
            _OPEN_ESCAPE.search(self.text)
            if start is None
            else _OPEN_NUMBER.match(self.text, start)
        )
        self.is_over = not is_open or len(self.text) > _LONGEST_TRIAL
        return True

    def plain(self) -> tuple[bytes, bytes] | None:
        """The text in its plain spelling, to the end of its number and after. None if malformed."""
        if (start := self.number_start) is None:
            try:
                return b"", _ESCAPE.sub(_plain_escape, self.text)
            except ValueError:
                return None
        written = _NUMBER_CHARACTERS.match(self.text, start)
        if not written or not (parts := _NUMBER.fullmatch(written[0])):
            return None
        exponent = max(-_LARGEST_EXPONENT, min(int(parts[2] or 0), _LARGEST_EXPONENT))
        number = plain_number(Decimal(f"{parts[1].decode()}e{exponent}")).encode()
        return self.text[:start] + number, self.text[written.end() :]


def goes_on_with_a_number(piece: bytes) -> bool:
    return bool(piece) and piece[0] in b"0123456789.eE+-"


def _plain_escape(escape: re.Match[bytes]) -> bytes:
    return plain_string(json.loads(b'"%b"' % escape[0]))[1:-1].encode()


def _has_odd_quotes(text: bytes) -> bool:
    return _ESCAPE.sub(b"", text).count(b'"') % 2 == 1


class OpenValue:
    """The end of an answer, from the last token that left no number or escape open."""

    def __init__(self, written: bytes = b"", *, is_json: bool = False) -> None:
        """In other notations a quote does not tell whether a string begins."""
        self._is_json, self._is_in_string = is_json, _has_odd_quotes(written)
        self.text = b""
        self.tokens = 0  # how many the matchers took for it
        self._before = b""

    def respell(self, text: bytes, tokens: int) -> None:
        self.text, self.tokens = b"", 0
        self.add(text, tokens)

    def add(self, piece: bytes, tokens: int = 1) -> None:
        self.text += piece
        self.tokens += tokens
        is_open = self._number_start(self.text) is not None or _OPEN_ESCAPE.search(self.text)
        if not is_open or len(self.text) > _LONGEST_TRIAL:
            self._is_in_string ^= _has_odd_quotes(self.text)
            self._before = (self._before + self.text)[-_CONTEXT:]
            self.text, self.tokens = b"", 0

    def trial_of(self, piece: bytes, allows: Callable[[bytes], bool]) -> Trial | None:
        """For a forbidden token, if it may be part of a spelling. `allows` asks the grammar."""
        text = self.text + piece
        if b"\\" in text or b"\x7f" in piece:
            return Trial(None, self.text)
        # Also for a token that would end the number, or the mask might choose one more digit.
        if (start := self._number_start(self.text)) is not None:
            return Trial(start, self.text)
        if (start := self._number_start(text)) is None:
            return None
        is_due = any(allows(text[:start] + bytes([first])) for first in b"-0123456789")
        return Trial(start, self.text) if is_due else None

    def _number_start(self, text: bytes) -> int | None:
        found = _OPEN_NUMBER.search(self._before + text, len(self._before))
        if found is None:
            return None
        start = found.start() - len(self._before)
        is_in_string = self._is_in_string ^ _has_odd_quotes(text[:start])
        return None if self._is_json and is_in_string else start
