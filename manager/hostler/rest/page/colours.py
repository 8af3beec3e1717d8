"""Code in colours."""

import functools
import html

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, String
from pygments.util import ClassNotFound

CLASSES = {
    Comment: "comment",
    Keyword: "keyword",
    Name.Tag: "keyword",
    Name.Builtin: "name",
    Name.Class: "name",
    Name.Function: "name",
    Number: "number",
    String: "string",
    Generic.Inserted: "string",
    Generic.Deleted: "keyword",
}
# Some lexers take time with the square of a text's length, or of a line's.
_LONGEST, _LONGEST_LINE = 20_000, 500


def coloured(code: str, language: str) -> str:
    """As HTML. Its text is always the code itself."""
    is_cheap = len(code) <= _LONGEST and max(map(len, code.split("\n"))) <= _LONGEST_LINE
    lexer = _lexer(language.lower()[:30]) if is_cheap else None
    pieces = list(lexer.get_tokens(code)) if lexer else []
    if "".join(text for _, text in pieces) != code:
        return html.escape(code)
    marked = []
    for kind, text in pieces:
        name = next((name for family, name in CLASSES.items() if kind[: len(family)] == family), "")
        escaped = html.escape(text)
        marked.append(f'<span class="{name}">{escaped}</span>' if name else escaped)
    return "".join(marked)


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False) if language else None
    except ClassNotFound:
        return None
