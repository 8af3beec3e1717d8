"""The page's Markdown, without a browser."""

import html
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.rest.page.colours import coloured
from hostler.rest.page.markdown import render

pytestmark = pytest.mark.page

PIECES = [
    *(
        "\n",
        "\n\n",
        "\r\n",
        "  ",
        "    ",
        "word",
        "🚂",
        "- ",
        "1",
        ". ",
        "> ",
        "# ",
        "---",
        "```",
        "*",
    ),
    *("|a|b|\n", "|-|-:|\n", "<script>", "<img src=x onerror=y>", '"', "[x](", "![x](", ")"),
    *("javascript:alert(1)", "http://far/", "data:image/png;base64,AA", "&#106;", "<", ">"),
    *("$", "$$", "\\[", "\\]", "=", "^", "{", "}", "\\href{javascript:x}{y}", "\\text{<img>}"),
    *("\\begin{matrix}", "\\end{matrix}", "```html\n"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "img", "iframe", "style")
        for name, value in attributes:
            assert not name.startswith(("on", "src", "style"))
            assert name != "href" or not value.startswith(("javascript:", "data:"))


@given(texts)
def test_nothing_can_run_or_be_fetched(text):
    Checker().feed("".join(render(text).blocks))


@given(texts, st.integers(1, 9))
def test_drawing_only_what_is_unsettled_ends_as_drawing_it_all(text, step):
    units, settled_blocks, settled_bytes, blocks = text.encode("utf-16-le"), 0, 0, []
    for end in (*range(step, len(text), step), len(text)):
        rest = units[settled_bytes : len(text[:end].encode("utf-16-le"))].decode("utf-16-le")
        rendered = render(rest)
        blocks[settled_blocks:] = rendered.blocks
        settled_blocks += rendered.settled_blocks
        settled_bytes += 2 * rendered.settled_length
    assert blocks == render(text).blocks


COSTLY = {
    "references to a long address": f"[a]: /{'x' * 20_000}\n\n" + "[a] " * 5000,
    "references to a long title": f'[a]: / "{"x" * 20_000}"\n\n' + "![a] " * 5000,
    "unclosed pictures": "![" * 20_000,
    "unclosed links": "[" * 20_000,
    "pictures in pictures": "![" * 60 + "a-" * 5000 + "]()" * 60,
    "tables with missing cells": ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "b\n" * 300 + "\n") * 50,
    "lazy lines in a deep quote": ">" * 90 + "a\n" + "b\n" * 10_000,
    "a long line in a deep list": "- " * 20_000 + "a",
    "emphasis in emphasis": "*" * 5000 + "a" + "*" * 5000,
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_text_that_would_cost_far_more_than_its_size_is_shown_as_written(name):
    (block,) = render(f"<b>\n\n{COSTLY[name]}").blocks
    assert block == f"<pre><code>&lt;b&gt;\n\n{html.escape(COSTLY[name])}</code></pre>"


def test_a_long_answer_with_dense_markup_is_formatted():
    table = "|a|b|c|\n|-|-|-|\n" + "|1|2|3|\n" * 50
    part = f"# Part\n\n{table}\n" + "- **a** in [0, 1), see [b][c]\n  > `d`\n" * 20
    blocks = render(f"{part}\n" * 30 + "[c]: https://example.com/some/long/path").blocks
    assert len(blocks) == 90
    assert "".join(blocks).count("https://example.com/") == 600


@pytest.mark.parametrize(
    "formula",
    [
        "$a*b*c$",
        "$ a*b*c $",
        "$[0, 1)$",
        r"\(\{x_1, x_2\}\)",
        "$$\nx\n=\n- y\n$$",
        "\\[\n\\begin{aligned} a &= 1 \\\\ b &< 2 \\end{aligned}\n\\]",
        r"$5\% + 3%$",
    ],
)
def test_a_formula_is_typeset_and_keeps_its_source(formula):
    block = "".join(render(f"So {formula} holds.").blocks)
    (source,) = re.findall(r'data-source="(.*?)"><math', block, re.DOTALL)
    assert html.unescape(source) == formula


@pytest.mark.parametrize(
    "text",
    [
        "From $5 to $10.",
        "$5, or $6/kg",
        "US$ 5 or US$ 6",
        "Price ($) and tax ($)",
        "$HOME/$USER",
        "($30) or 40$",
        r"Start with \begin{document}",
        "$$\n\\frac{a*b*c}{",
        "$\\def\\a{\\a}\\a$",
    ],
)
def test_what_is_no_formula_loses_no_character(text):
    (block,) = render(text).blocks
    assert html.unescape(re.sub("</?(p|code)>", "", block)).strip() == text


@given(st.text("def x(:'\"<&#1\n\t", max_size=60), st.sampled_from(["python", "html", "sh", "no"]))
def test_colours_change_no_character(code, language):
    assert html.unescape(re.sub("</?span[^>]*>", "", coloured(code, language))) == code


def test_bars_in_a_formula_part_no_cells():
    (table,) = render("|a|b|\n|-|-|\n|$|x|$|\\(P(A|B)\\)|\n|$5|$6|").blocks
    assert re.findall('data-source="(.*?)"', table) == ["$|x|$", r"\(P(A|B)\)"]
    assert ">$5</td>" in table
    assert "<code>a || b</code>" in render("|a|b|\n|-|-|\n|`a || b`|1<br>2|").blocks[0]


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("Use $$ for the PID.\n```\necho $$\n```", "<pre>"),
        ("- Joe: $$\n- Bob: $$$", "<li>Bob: $$$</li>"),
        ("$$\n\\{a\\}\n\n= b\n$$", "<math"),
        ("```math\nx^2\n```", "<math"),
    ],
)
def test_a_formula_ends_where_it_should(text, part):
    assert part in "".join(render(text).blocks)
