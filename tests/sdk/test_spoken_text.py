"""What Piper is given to say."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_sdk import spoken_lines, spoken_sentences

pytestmark = pytest.mark.media

LONG = "The train left the yard at dawn, and it reached the"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("# Plan\n\nIt is **very** _late_, ~~no~~ `now`!", ["Plan.", "It is very late, no now!"]),
        ("- milk\n  * eggs\n\n---\n> bread", ["milk.", "eggs.", "bread."]),
        ("1. Wash\n2. Dry", ["1, Wash.", "2, Dry."]),
        ("42.", ["42,"]),
        ("See [**the** map](http://a.b/c) ![a cat](c.png)", ["See the map a cat."]),
        ("| a | b |\n|---|---|\n| 1 | 2 |", ["a, b.", "1, 2."]),
        ("```python\nprint(x)\n```", ["print(x)"]),
        ("milk\r\neggs<br>bread", ["milk.", "eggs.", "bread."]),
        (f"{LONG}\nharbour\nThe end", [f"{LONG} harbour.", "The end."]),
        ("**Half of it.", ["Half of it."]),
        ("2*3*4 is 4 * 6", ["2 \xd7 3 \xd7 4 is 4 \xd7 6."]),
        ("[Ann]: Hello", ["[Ann]: Hello."]),
        ("-5 < x_1 &amp; List<int>", ["-5 < x_1 & List<int>"]),
        ("...\n***\n?!", []),
    ],
)
def test_markup_is_not_read_out(text, lines):
    assert list(spoken_lines(text)) == lines


MARKS = st.sampled_from(["", "*", "**", "_", "# ", "> ", "- ", "1. ", "\n", "\n\n", "[", "![", "`"])


@given(st.lists(MARKS, max_size=30))
def test_no_word_is_lost(marks):
    text = "".join(f"{mark} word{number} " for number, mark in enumerate(marks))
    said = " ".join(spoken_lines(text))
    assert said.count("word") == len(marks)


def test_sentences_keep_every_word_and_do_not_end_at_a_title():
    text = (
        "Yes. We went to see Dr. J. Watson at 3.5 p.m. sharp! Was he at home that evening?\n\nNo."
    )
    assert list(spoken_sentences(text, 100)) == [
        "Yes. We went to see Dr. J. Watson at 3.5 p.m. sharp!",
        "Was he at home that evening?",
        "No.",
    ]
    parts = list(spoken_sentences("word " * 100, 42))
    assert (max(map(len, parts)) <= 42, " ".join(parts).count("word")) == (True, 100)
