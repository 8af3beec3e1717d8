"""A model's text as HTML that can run nothing and fetch nothing."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import nh3
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.parser_inline import ParserInline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType

from hostler.rest.page import colours, formulas

# Prose takes a tenth of a step for each character, and a dense table about one.
_STEPS_PER_CHARACTER = 2
_STEPS_FOR_ANY_TEXT = 20_000
_CHARACTERS_PER_STEP = 8  # that are only scanned or copied
_MAX_TOKENS = 60_000  # each takes some 400 bytes
_MAX_DEPTH = 100  # the sanitiser's time grows with its square
_BREAK = re.compile("<br ?/?>")
_LINE_END = re.compile(r"\r\n?|\n")
# A line that is not yet whole can still join the block before it, as "2" does when it becomes "2.".
_OPEN_BLOCKS = 2
_TAGS = {
    *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol", "li"),
    *("a", "em", "strong", "s", "code", "pre", "table", "thead", "tbody", "tr", "th", "td"),
    "span",
    *formulas.TAGS,
}
_ATTRIBUTES = {
    "a": {"href"},
    "ol": {"start"},
    "code": {"data-language"},
    "span": {"data-source"},
    **dict.fromkeys(formulas.TAGS, formulas.ATTRIBUTES),
}
_CLASSES = {
    "span": set(colours.CLASSES.values()),
    "th": {"right", "center"},
    "td": {"right", "center"},
}
# A block that still grows is coloured again at each redraw, so a long one waits for its end.
_LONGEST_GROWING_CODE = 2000


class TooCostlyError(Exception):
    pass


@dataclass
class _Budget:
    steps: int
    tokens: int = _MAX_TOKENS

    def spend(self, steps: int, pending_tokens: int = 0) -> None:
        self.steps -= steps
        if self.steps < 0 or pending_tokens > self.tokens:
            raise TooCostlyError

    def spend_on(self, tokens: Iterable[Token]) -> None:
        depth = 0
        for token in tokens:
            self.tokens -= 1
            depth += token.nesting
            if depth > _MAX_DEPTH:
                raise TooCostlyError
            attributes = sum(len(str(value)) for value in token.attrs.values())
            self.spend(attributes // _CHARACTERS_PER_STEP)


class BoundedParser(MarkdownIt):
    """A few patterns cost the library hundreds of times their size, such as unclosed brackets and
    tables with missing cells. So all work is counted: in steps, which no busy machine changes.
    """

    def __init__(self) -> None:
        # Models end lines where they mean to, as in a poem or an address.
        super().__init__("js-default", {"html": False, "breaks": True})
        self.inline = _Inline()
        self.inline.ruler.before("text", "count", _count_inline)
        # With `alt` it is also asked wherever the library looks ahead for the end of a block.
        looks_ahead = ["paragraph", "reference", "blockquote", "list"]
        self.block.ruler.before("table", "count", _count_line, {"alt": looks_ahead})
        self.core.ruler.after(
            "block", "count", lambda state: state.env["budget"].spend_on(state.tokens)
        )

    def tokens_of(self, text: str) -> list[Token]:
        """Raises TooCostlyError."""
        budget = _Budget(_STEPS_FOR_ANY_TEXT + _STEPS_PER_CHARACTER * len(text))
        return self.parse(text, {"budget": budget})


class _Inline(ParserInline):
    def skipToken(self, state: StateInline) -> None:
        state.env["budget"].spend(1)
        super().skipToken(state)

    def parse(self, src: str, md: MarkdownIt, env: EnvType, tokens: list[Token]) -> list[Token]:
        env["budget"].spend(len(src) // _CHARACTERS_PER_STEP)  # a picture's label is parsed anew
        parsed = super().parse(src, md, env, tokens)
        env["budget"].spend_on(parsed)
        return parsed


def _count_inline(state: StateInline, _: bool) -> bool:
    state.env["budget"].spend(1, len(state.tokens))
    return False


def _count_line(state: StateBlock, line: int, *_: int) -> bool:
    length = state.eMarks[line] - state.bMarks[line]
    state.env["budget"].spend(1 + length // _CHARACTERS_PER_STEP, len(state.tokens))
    return False


class Rendered(NamedTuple):
    blocks: list[str]
    # The blocks that no further text can change, and their source's length as JavaScript counts it.
    settled_blocks: int
    settled_length: int


def render(text: str, *, complete: bool = True) -> Rendered:
    parser = _parser()
    try:
        blocks = list(_top_level(parser.tokens_of(text)))
    except TooCostlyError:  # it is shown as it was written
        return Rendered([f"<pre><code>{escapeHtml(text)}</code></pre>"], 0, 0)
    html = []
    for block in blocks:
        state = {"is_growing": block is blocks[-1] and not complete}
        html.append(_sanitised(parser.renderer.render(block, parser.options, state)))
    if (settled := len(blocks) - _OPEN_BLOCKS) < 1:
        return Rendered(html, 0, 0)
    line_starts = [0, *(end.end() for end in _LINE_END.finditer(text))]
    first_open_line, _ = blocks[settled][0].map or (0, 0)
    source = text[: line_starts[first_open_line]]
    return Rendered(html, settled, len(source.encode("utf-16-le")) // 2)


def _top_level(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting != 1:
            yield tokens[start:end]
            start = end


def _sanitised(html: str) -> str:
    """The parser writes no markup of the model's. This holds even if it had a fault."""
    return nh3.clean(
        html,
        tags=_TAGS,
        attributes=_ATTRIBUTES,
        allowed_classes=_CLASSES,
        set_tag_attribute_values={"a": {"target": "_blank"}},
        url_schemes={"http", "https", "mailto"},
    )


@functools.cache
def _parser() -> BoundedParser:
    parser = BoundedParser()
    formulas.add_rules(parser)
    parser.inline.ruler.before("html_inline", "line_break", _line_break)
    parser.add_render_rule("image", _picture_as_link)
    parser.add_render_rule("fence", _code_with_its_language)
    for cell in ("th_open", "td_open"):
        parser.add_render_rule(cell, _aligned_by_class)
    return parser


def _line_break(state: StateInline, silent: bool) -> bool:
    """The only HTML that counts, since a table's cell has no other way to break a line."""
    if match := _BREAK.match(state.src, state.pos):
        if not silent:
            state.push("hardbreak", "br", 0)
        state.pos = match.end()
    return bool(match)


def _picture_as_link(_: Any, tokens: list[Token], index: int, *__: Any) -> str:
    """Fetching it would tell its server whatever the model has put in the address."""
    token = tokens[index]
    address, label = escapeHtml(str(token.attrs["src"])), escapeHtml(token.content or "picture")
    return f'<a href="{address}">{label}</a>'


def _code_with_its_language(_: Any, tokens: list[Token], index: int, __: Any, env: EnvType) -> str:
    token = tokens[index]
    language = token.info.strip().partition(" ")[0]
    if language == "math":
        return f"<p>{formulas.typeset(f'$${token.content}$$')}</p>"
    waits = env["is_growing"] and len(token.content) > _LONGEST_GROWING_CODE
    code = colours.coloured(token.content, "" if waits else language)
    return f'<pre><code data-language="{escapeHtml(language)}">{code}</code></pre>'


def _aligned_by_class(_: Any, tokens: list[Token], index: int, *__: Any) -> str:
    """The page's content policy allows no style attribute."""
    token = tokens[index]
    alignment = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return f'<{token.tag} class="{alignment}">'
