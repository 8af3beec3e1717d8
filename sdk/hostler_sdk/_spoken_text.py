"""Text as a person would read it aloud. Much of it is a model's answer, in Markdown."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Indented text is seldom code, and "[Ann]: Hello" is a line to read, not a link's definition.
_BLOCKS = MarkdownIt("js-default").disable(["inline", "code", "reference"])
# The time that "![![![" takes grows with the nesting.
_INLINE = MarkdownIt("js-default", {"maxNesting": 3})
_PRODUCT = re.compile(r"(?<=\d)( ?)\*\1(?=\d)")  # as emphasis, 2*3*4 would become 234
_INSIDE_A_WORD = re.compile(r"(?<=[A-Za-z0-9])\*+(?=[A-Za-z0-9])")
_LINE_BREAK_TAG = re.compile(r"<br ?/?>")
# What is left of emphasis in a text that a client has cut into sentences.
_STRAY_MARKS = re.compile(r"[*`]+|~~|__+")
_WRAPPED_LENGTH = 50
_SHORTEST_SENTENCE = 24  # characters; a shorter one may be "Dr." or "No.", and sounds odd alone
_AFTER_A_SENTENCE = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St)\.)(?<!Mrs\.) (?![a-z])"
    r"|(?<=[\u3002\uff01\uff1f])"
)


def spoken_lines(text: str) -> Iterator[str]:
    """A pause belongs between any two."""
    for block in _blocks(text.replace("\0", " ")):  # eSpeak stops at a NUL
        for line in _unwrapped(block):
            if not all(unicodedata.category(each)[0] in "PZC" for each in line):
                yield f"{line}." if line[-1].isalnum() else line


def spoken_sentences(text: str, longest: int) -> Iterator[str]:
    """The same, in parts of at most `longest` characters that end with a sentence if they can."""
    for line in spoken_lines(text):
        begun = ""
        for sentence in _AFTER_A_SENTENCE.split(line):
            begun = f"{begun} {sentence}".strip()
            if len(begun) >= _SHORTEST_SENTENCE:
                yield from textwrap.wrap(begun, longest)
                begun = ""
        yield from textwrap.wrap(begun, longest)


def _blocks(text: str) -> Iterator[str]:
    number, cells = "", None
    for token in _BLOCKS.parse(text):
        if token.type == "list_item_open" and token.info:
            if number:  # an item with no text, such as the answer "42."
                yield number
            number = f"{token.info}, "
        elif token.type == "tr_open":
            cells = list[str]()
        elif token.type == "tr_close":
            yield ", ".join(filter(None, cells or ()))
            cells = None
        elif token.type == "inline" and cells is not None:
            cells.append(_without_markup(token.content))
        elif token.type in ("inline", "fence"):
            is_code = token.type == "fence"
            yield number + (token.content if is_code else _without_markup(token.content))
            number = ""
    yield number


def _without_markup(text: str) -> str:
    text = _INSIDE_A_WORD.sub(" ", _PRODUCT.sub(" \N{MULTIPLICATION SIGN} ", text))
    return "".join(map(_words, _INLINE.parseInline(_LINE_BREAK_TAG.sub("\n", text))))


def _words(token: Token) -> str:
    if token.children is not None:
        return "".join(map(_words, token.children))
    if token.type in ("softbreak", "hardbreak"):
        return "\n"
    return token.content if token.type == "code_inline" else _STRAY_MARKS.sub(" ", token.content)


def _unwrapped(block: str) -> list[str]:
    """A long line that goes on in lower case was only broken to fit a page."""
    lines: list[str] = []
    previous = ""
    for line in (" ".join(each.split()) for each in block.splitlines()):
        if len(previous) >= _WRAPPED_LENGTH and line[:1].islower():
            lines[-1] += f" {line}"
        else:
            lines.append(line)
        previous = line
    return lines
