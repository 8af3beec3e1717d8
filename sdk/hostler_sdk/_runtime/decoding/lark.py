"""Collects the rules of a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from llguidance import LLMatcher

from hostler_sdk._runtime.parsing.markers import TAG, WILDCARDS, pieces_of

# Bounded, or a model could pad an answer for ever.
SPACE = r"( {1,2}|\t|(\r?\n){1,2}[ \t]{0,20})"
_WORD = re.compile(f"[\\w{''.join(WILDCARDS)}]")
ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """Lark's own delimiter is escaped, unless it is already."""
    return "/" + re.sub(r"\\.|/", lambda found: found[0].replace("/", "\\/")[-2:], pattern) + "/"


def either(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(alternatives)) + ")"


def grammar_problem(grammar: str) -> str:
    return " ".join(LLMatcher.validate_grammar(grammar).split())[:400]


def _stands_apart(piece: str) -> bool:
    return piece in ("{", "}") or bool(TAG.fullmatch(piece))


class Rules:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` are those that markers spell. They stand for the token, not the text."""
        self.control_tokens = control_tokens
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str, prefix: str = "r") -> str:
        """Its name. The same body gets the same name."""
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.new_name(prefix), body)
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def one_of(self, texts: Collection[str]) -> str:
        """As one terminal, since llguidance follows only so many rules at once."""
        filled = [literal(text) for text in texts if text]
        if not filled:
            return ""
        return self.terminal(either(filled)) + ("?" if "" in texts else "")

    @property
    def space(self) -> str:
        return self.terminal(regex(SPACE)) + "?"

    def split_at_control_tokens(self, text: str) -> list[str]:
        return [part for part in self._control.split(text) if part]

    def symbols(self, marker: str, filled: Mapping[str, str] | None = None) -> list[str]:
        """One for each piece: the lexer never backs up, so markers that begin alike must split
        alike. `filled` has the symbols of some wildcards."""
        symbols = []
        for part in self.split_at_control_tokens(marker):
            if part in self.control_tokens:
                symbols.append(f"<[{self.control_tokens[part]}]>")
                continue
            for piece in pieces_of(part):
                if filled and piece in filled:
                    symbols.append(filled[piece])
                elif piece in WILDCARDS:
                    symbols.append(self.terminal(regex(WILDCARDS[piece])))
                else:
                    symbols.append(literal(piece))
        return symbols

    def spaced_symbols(self, marker: str, filled: Mapping[str, str] | None = None) -> list[str]:
        """As `symbols`, but the white space that the parser ignores may vary: models do vary it."""
        symbols: list[str] = []
        parts = self.split_at_control_tokens(marker.strip())
        pieces = [
            piece
            for part in parts
            for piece in ([part] if part in self.control_tokens else pieces_of(part))
        ]
        for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
            if piece.isspace():
                parts_words = _WORD.fullmatch(before[-1]) and _WORD.fullmatch(after[0])
                any_space = either([literal(piece), self.space.removesuffix("?")])
                symbols.append(any_space if parts_words else f"{any_space}?")
                continue
            if before.strip() and (_stands_apart(before) or _stands_apart(piece)):
                symbols.append(self.space)
            symbols += self.symbols(piece, filled)
        return symbols

    def marker(self, marker: str, filled: Mapping[str, str] | None = None) -> str:
        """White space before it is free. After it, that is up to what follows."""
        return " ".join([self.space, *self.symbols(marker.strip(), filled)])

    def text_until(self, end: str, within: str = "") -> str:
        """Any text, or any that the terminal `within` matches, and then the marker `end`."""
        parts = self.split_at_control_tokens(end)
        tokens = [position for position, part in enumerate(parts) if part in self.control_tokens]
        if tokens and not within:  # no text can pass for such a token, so the first one ends it
            text = self.terminal("/(?s:.+)/")
            return " ".join([f"{text}?", *self.symbols("".join(parts[tokens[0] :]))])
        head = "".join(parts[: tokens[0]]) if tokens else end
        text = within or ANY_TEXT
        if not tokens:
            text = f"({text} & ~({ANY_TEXT} {literal(end)} {ANY_TEXT}))"
        whole = self.terminal(f"{text} {literal(head)}" if head else text)
        return " ".join([whole, *self.symbols(end.removeprefix(head))])

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
