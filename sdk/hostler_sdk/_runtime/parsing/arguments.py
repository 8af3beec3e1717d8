"""Turns a call's arguments into JSON as they arrive, however the model writes them."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from hostler_sdk._runtime.parsing.formats import Notation, Tags
from hostler_sdk._runtime.parsing.markers import Markers
from hostler_sdk._runtime.parsing.schema_types import property_schema, types_of

_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3}|x[0-9a-fA-F]?)?")
_LOOK_AHEAD = 64  # characters
_AS_JSON = {"(": "{", ")": "}", "=": ":"}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class ArgumentReader(ABC):
    done = False

    @abstractmethod
    def read(self, text: str) -> tuple[str, str]:
        """More of the JSON, and the end of `text` that is not used yet."""

    def close(self) -> str:
        """The model has ended its turn. Returns whatever JSON that completes."""
        return ""


def reader_for(syntax: Notation | Tags, parameters: Mapping[str, Any]) -> ArgumentReader:
    if isinstance(syntax, Tags):
        return _TagReader(syntax, parameters)
    return _JsonReader() if syntax.is_json else _LiteralReader(syntax)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _unfinished_start(text: str, marker: str) -> int:
    """Where the end of `text` begins that may grow into `marker`."""
    start = max(0, len(text) - len(marker) + 1)
    while not marker.startswith(text[start:]):
        start += 1
    return start


class _JsonReader(ArgumentReader):
    """Passes the text on as it is, and only looks for its end."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, text: str) -> tuple[str, str]:
        text = text if self._depth else text.lstrip()
        for position, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                continue
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
            if self._depth <= 0:
                self.done = True
                return text[: position + 1], text[position + 1 :]
        return text, ""


class _LiteralReader(ArgumentReader):
    """Python's literals and keyword arguments; and literals with bare keys and a quoting token."""

    def __init__(self, notation: Notation) -> None:
        self.had_bare_words = False  # which neither JSON nor Python has
        self._notation = notation
        self._depth = 0
        self._quote = ""  # of the string that is open
        self._word = ""  # a bare key or scalar, until what follows shows which

    def read(self, text: str) -> tuple[str, str]:
        written, position = [], 0
        while position < len(text) and not self.done:
            step = self._read_in_string if self._quote else self._read_outside
            more, used = step(text[position : position + _LOOK_AHEAD])
            if not used:
                break
            written.append(more)
            position += used
        return "".join(written), text[position:]

    def _read_outside(self, text: str) -> tuple[str, int]:
        """The JSON for the start of `text`, and how much of it that took; 0 to wait for more."""
        own_quote, character = self._notation.quote, text[0]
        if own_quote and len(text) < len(own_quote) and own_quote.startswith(text):
            return "", 0
        if own_quote and text.startswith(own_quote):
            self._quote = own_quote
        elif character in "\"'" and not self._word.strip():
            self._quote = character
        if self._quote:
            self._word = ""
            return '"', len(self._quote)

        is_call_syntax = self._notation.python and self._depth <= 1 and character in _AS_JSON
        character = _AS_JSON[character] if is_call_syntax else character
        if character not in "{}[],:":
            self._word += character
            return "", 1
        word, self._word = self._word.strip(), ""
        self._depth += (character in "{[") - (character in "}]")
        self.done = self._depth <= 0
        scalar = _WORDS.get(word, word)
        if word and (character == ":" or not _JSON_SCALAR.fullmatch(scalar)):
            scalar, self.had_bare_words = f'"{_escaped(word)}"', True
        return scalar + character + (" " if character in ",:" else ""), 1

    def _read_in_string(self, text: str) -> tuple[str, int]:
        quote, has_escapes = self._quote, self._quote != self._notation.quote
        if text.startswith(quote):
            # Some templates do not escape a keyword argument, so its quote may be part of it.
            if self._notation.python and self._depth == 1:
                following = text[1:].lstrip()[:1]
                if not following and len(text) < _LOOK_AHEAD:
                    return "", 0
                if following not in (",", ")"):
                    return _escaped(quote), 1
            self._quote = ""
            return '"', len(quote)
        if quote.startswith(text) or (has_escapes and _UNFINISHED_ESCAPE.fullmatch(text)):
            return "", 0
        if has_escapes and (escape := _ESCAPE.match(text)):
            return _json_escape(escape[1]), escape.end()
        return _escaped(text[0]), 1


def _json_escape(body: str) -> str:
    """For what follows a backslash in Python."""
    if len(body) == 3:
        return f"\\u00{body[1:]}"
    if len(body) == 5 or body in '"\\/bfnrt':
        return f"\\{body}"
    return body if body == "'" else _escaped(f"\\{body}")


class _TagReader(ArgumentReader):
    """Values are bare, so the schema says whether 0471 is a string."""

    def __init__(self, tags: Tags, parameters: Mapping[str, Any]) -> None:
        self._tags = tags
        self._parameters = parameters
        self._keys = Markers([tags.before_string, *tags.before_other])
        self._end = tags.value_end.strip()
        self._space_before, self._space_after = tags.spaces_around_value
        self._count = 0
        self._types: frozenset[str] | None = None  # of the value that is open
        self._at_value_start = False

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while not self.done:
            was_in_value = self._types is not None
            more, text = self._read_value(text) if was_in_value else self._read_key(text)
            written += more
            if was_in_value == (self._types is not None):
                break
        return written, text

    def close(self) -> str:
        if self.done or self._types is not None:
            return ""
        self.done = True
        return "}" if self._count else "{}"

    def _read_key(self, text: str) -> tuple[str, str]:
        finding = self._keys.at(text, 0, last=False)
        if finding is None:
            return self.close(), text
        if (reading := finding.reading) is None:
            return "", text
        self._types = types_of(property_schema(self._parameters, reading.key), self._parameters)
        if self._tags.before_other:  # the marker itself says which
            is_string = reading.marker == self._tags.before_string
            self._types = frozenset({"string"}) if is_string else frozenset()
        self._count += 1
        self._at_value_start = True
        lead = "{" if self._count == 1 else ", "
        quote = '"' if self._is_string else ""
        return f'{lead}"{_escaped(reading.key)}": {quote}', text[reading.end :]

    @property
    def _is_string(self) -> bool:
        return self._types == frozenset({"string"})

    def _read_value(self, text: str) -> tuple[str, str]:
        if self._at_value_start:
            opening, closing = self._tags.wrapping or ("", "")
            start = self._space_before + opening
            if len(text) < len(start) and start.startswith(text):
                return "", text
            is_wrapped = bool(opening) and text.startswith(start)
            self._end = (closing if is_wrapped else "") + self._tags.value_end.strip()
            text = text.removeprefix(start if is_wrapped else self._space_before)
            self._at_value_start = False
        value, ended, rest = text.partition(self._end)
        if ended:
            value = value.removesuffix(self._space_after)
            written = f'{_escaped(value)}"' if self._is_string else self._typed(value)
            self._types = None
            return written, rest
        if not self._is_string:  # its type shows only at its end
            return "", text
        safe = min(_unfinished_start(text, end) for end in (self._end, self._tags.value_end))
        return _escaped(text[:safe]), text[safe:]

    def _typed(self, text: str) -> str:
        as_string = f'"{_escaped(text)}"'
        reader = _LiteralReader(Notation())
        literal, rest = reader.read(f"[{text}]")
        try:
            (value,) = json.loads(literal)
        except (ValueError, RecursionError):
            return as_string
        may_be_text = not self._types or "string" in self._types
        if rest or (may_be_text and (isinstance(value, str) or reader.had_bare_words)):
            return as_string
        fits = not self._types or self._types & _TYPE_NAMES.get(type(value), set())
        return literal[1:-1] if fits or not may_be_text else as_string
