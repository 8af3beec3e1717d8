"""LaTeX within Markdown, as MathML. What cannot be typeset is shown as it was written."""

import functools
import html
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline

_LONGEST = 4000  # characters
_DISPLAYED = rf"\$\$(?P<dollars>.{{1,{_LONGEST}}}?)\$\$|\\\[(?P<brackets>.{{1,{_LONGEST}}}?)\\\]"
_ENVIRONMENT = r"(?:equation|align|gather|multline|split|eqnarray|array|cases|[a-zBV]?matrix)\w*\*?"
_FORMULA = re.compile(
    rf"{_DISPLAYED}"
    rf"|(?P<environment>\\begin\{{({_ENVIRONMENT})\}}.{{1,{_LONGEST}}}?\\end\{{\4\}})"
    rf"|\\\((?P<parentheses>.{{1,{_LONGEST}}}?)\\\)"
    # "$5 and $10" is no formula: one has no space inside either sign, or has it inside both. Nor
    # are "($) or ($)" and "$HOME/$USER", though "$n$th" is.
    r"|\$(?![^$(\[]{0,500}\))(?P<tight>(?!\s)(?:\\.|[^$`\\\n]){1,500})(?<!\s)\$"
    r"(?:(?![A-Za-z0-9{])|(?=(?:th|s)\b))"
    r"|\$ (?P<spaced>[A-Za-z]|(?=[^$\n]{0,500}(?:[\\^_=(+]|[a-z] ?[*-]))[^$`\n]{1,500}) \$(?!\d)",
    re.DOTALL,
)
_ROW = re.compile(r"^ *\|.*", re.MULTILINE)
_IN_A_CELL = re.compile(r"`[^`]{1,200}`|\$(?!\s)[^$]{1,200}(?<!\s)\$(?!\d)|\\\(.{1,200}?\\\)")
_OPENING = re.compile(rf"\$\$|\\\[|\\begin\{{({_ENVIRONMENT})\}}")
_UNFINISHED = re.compile(rf"(\$\$|\\\[)\n|\\begin\{{{_ENVIRONMENT}\}}")
_MOST_LINES = 60
_CLOSINGS = {"$$": "$$", "\\[": "\\]"}
_CODE = re.compile(r"`[^`]*`")
_DEFINITION = re.compile(r"\\(def|(re)?new(command|environment)|DeclareMathOperator)")
_CHARACTERS_PER_STEP = 64  # that a regular expression only scans
TAGS = {
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "mphantom"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mfrac", "msqrt", "mroot"),
    *("mtable", "mtr", "mtd", "menclose"),
}
ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "notation"),
    *("stretchy", "fence", "form", "accent", "movablelimits", "columnalign", "width"),
}


def add_rules(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _formula)
    ends = {"alt": ["paragraph", "reference"]}
    parser.block.ruler.before("lheading", "formula", _paragraph_with_a_formula, ends)  # type: ignore[arg-type]
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "show_bars", _show_bars)
    parser.add_render_rule("formula", lambda _, tokens, n, *__: typeset(tokens[n].content))


def _hide_bars(state: StateCore) -> None:
    """The bars of $|x|$ part no cells. NUL can stand for them, since the parser has removed it."""

    def hidden(match: re.Match[str]) -> str:
        bars = r"(?<!\\)\|" if match[0][0] == "`" else r"\|"  # in code, \| is an escaped bar
        return re.sub(bars, "\0", match[0]) if re.search("[A-Za-z]", match[0]) else match[0]

    state.src = _ROW.sub(lambda row: _IN_A_CELL.sub(hidden, row[0]), state.src)


def _show_bars(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace("\0", "|")


def _formula(state: StateInline, silent: bool) -> bool:
    if not state.src.startswith(("$", "\\(", "\\[", "\\begin"), state.pos):
        return False
    match = _FORMULA.match(state.src, state.pos, state.posMax)
    scanned = min(_LONGEST, state.posMax - state.pos) // _CHARACTERS_PER_STEP
    state.env["budget"].spend(len(match[0]) if match else scanned)
    if match is None and not _UNFINISHED.match(state.src, state.pos):
        return False
    end = match.end() if match else state.posMax  # it is unfinished, and must lose no character
    if not silent:
        state.push("formula", "", 0).content = state.src[state.pos : end]
    state.pos = end
    return True


def _paragraph_with_a_formula(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """Within a formula of several lines, "=" is no heading and "- x" is no list."""

    def line(number: int) -> str:
        text: str = state.src[state.bMarks[number] : state.eMarks[number]]
        state.env["budget"].spend(1 + len(text) // _CHARACTERS_PER_STEP)
        return text

    if not (closing := _left_open(line(first), "")):
        return False
    if silent:
        return True

    def goes_on(number: int) -> bool:
        """After an opening in mid-line, which may be none, it keeps to its paragraph or item."""
        if line(number).lstrip().startswith(("```", "~~~")):
            return False
        is_outside = state.isEmpty(number) or state.sCount[number] < state.blkIndent
        return not is_outside or bool(_OPENING.match(line(first).lstrip()))

    end = first + 1
    while closing and end < min(limit, first + _MOST_LINES) and goes_on(end):
        closing = _left_open(line(end), closing)
        end += 1
    state.line = end
    state.push("paragraph_open", "p", 1).map = [first, end]
    inline = state.push("inline", "", 0)
    inline.content = state.getLines(first, end, state.blkIndent, False).strip()
    inline.map, inline.children = [first, end], []
    state.push("paragraph_close", "p", -1)
    return True


def _left_open(line: str, closing: str) -> str:
    """What closes the formula that is open at the line's end. `closing` is that for its start."""
    text, position = _CODE.sub("", line), 0
    while True:
        if closing:
            if (position := text.find(closing, position)) < 0:
                return closing
            position += len(closing)
        if (opening := _OPENING.search(text, position)) is None:
            return ""
        closing, position = _CLOSINGS.get(opening[0], f"\\end{{{opening[1]}}}"), opening.end()


def typeset(source: str) -> str:
    markup = _as_mathml(source) if len(source) <= _LONGEST else ""
    if not markup:
        return f"<code>{html.escape(source)}</code>"
    return f'<span data-source="{html.escape(source)}">{markup}</span>'


@functools.lru_cache(maxsize=256)  # a growing answer's last blocks are drawn again and again
def _as_mathml(source: str) -> str:
    match = _FORMULA.fullmatch(source)
    if match is None or _DEFINITION.search(source):  # a macro can grow without bound
        return ""
    kind, latex = next((kind, text) for kind, text in match.groupdict().items() if text)
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # a model means a percentage, and no comment
    latex = latex.replace("{aligned}", "{align*}").replace("{gathered}", "{matrix}")
    latex = re.sub(r"\\(begin|end)\{equation\*?\}", "", latex)
    is_displayed = kind in ("dollars", "brackets", "environment")
    try:
        formula = convert_to_element(latex, display="block" if is_displayed else "inline")
    except Exception:  # its errors share no other class
        return ""
    for node in formula.iter():
        node.text = node.text and html.unescape(node.text)  # it leaves its own entities there
    return ElementTree.tostring(formula, encoding="unicode", short_empty_elements=False)
