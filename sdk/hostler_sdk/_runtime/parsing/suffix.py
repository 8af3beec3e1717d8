"""Ends the text for a gap where it begins to repeat what follows the gap, as small models do."""

import re
from collections.abc import Iterable

from hostler_sdk._runtime.parsing.text import StopFilter

# A closing bracket or an `end` belongs as well inside the gap as after it.
_FEWEST_TELLING_CHARACTERS = 6
_LONGEST_START = 500
_BLANK_LINES = re.compile(r"\r?\n(?:[ \t]*\r?\n)*")


def _without_blank_lines(text: str) -> str:
    return _BLANK_LINES.sub("\n", text)


def _telling_start(suffix: str) -> str:
    """Its first lines, until they have enough words to be no coincidence. Empty if none do."""
    start = ""
    for line in _without_blank_lines(suffix[:_LONGEST_START]).split("\n"):
        start += f"{line}\n"
        if len(re.findall(r"\w", start)) >= _FEWEST_TELLING_CHARACTERS:
            return start
    return ""


class SuffixFilter(StopFilter):
    def __init__(self, stops: Iterable[str], prefix: str, suffix: str) -> None:
        super().__init__(stops)
        self._start = _telling_start(suffix)
        self._line = prefix.rpartition("\n")[2]  # the current one, up to the undecided text
        # If the suffix begins a line, the same statement in a deeper block is not the suffix.
        begins_a_line = not self._line.strip() and not self._start.startswith("\n")
        self._indent = self._line if begins_a_line else None
        self._undecided = ""

    def feed(self, text: str) -> str:
        if self.matched is not None:
            return ""
        if not self._start:
            return super().feed(text)
        text, self._undecided = self._undecided + text, ""
        for place in range(len(text)):
            if self._indent not in (None, (self._line + text[:place]).rpartition("\n")[2]):
                continue
            rest = _without_blank_lines(text[place:])
            if rest.startswith(self._start):
                return self._ending_with(text[:place])
            if self._may_become_the_start(rest):
                text, self._undecided = text[:place], text[place:]
                break
        self._line = (self._line + text).rpartition("\n")[2]
        return super().feed(text)

    def flush(self) -> str:
        rest, self._undecided = self._undecided, ""
        is_repeated = _without_blank_lines(f"{rest}\n") == self._start
        return super().feed("" if is_repeated else rest) + super().flush()

    def _may_become_the_start(self, text: str) -> bool:
        before, line_break, last_line = text.removesuffix("\r").rpartition("\n")
        may_be_blank = bool(line_break) and last_line.isspace()
        return self._start.startswith(before + line_break + ("" if may_be_blank else last_line))

    def _ending_with(self, text: str) -> str:
        text = super().feed(text) + super().flush()
        self.matched = self.matched or ""
        return text
