"""The page's Markdown, without a browser."""

from html.parser import HTMLParser

from hypothesis import given
from hypothesis import strategies as st

from hostler.rest.page.markdown import render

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
]
texts = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "img", "iframe", "style")
        for name, value in attributes:
            assert name in ("href", "rel", "target", "class", "start", "data-language")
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
