"""Formulas, code, documents, and messages that a model cannot take."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import mirror, parrot, pdfs
from tests.support.page_steps import ask, attach, button, finished, go_to, last_answer
from tests.support.pictures import drawn, saved

pytestmark = pytest.mark.page

FORMULAS = "So $a*b*c$ and\n\n$$\n\\{x\\}\n=\n\\begin{matrix} 1 \\\\ 2 \\end{matrix}\n$$"
SELECT = "node => getSelection().selectAllChildren(node)"


def test_formulas_are_typeset_and_copied_as_their_source(start, visit):
    server = start()
    server.script(first={"say": list(FORMULAS), "step_seconds": 0.003})
    page = visit(server.url)
    ask(page, "Well?")
    text = finished(page).locator(".markdown")
    expect(text.locator("math")).to_have_text([re.compile("a.b.c"), "{x}=12"])
    text.click()
    text.evaluate(SELECT)
    page.keyboard.press("Control+C")
    assert page.evaluate("navigator.clipboard.readText()").split() == FORMULAS.split()


def test_code_is_coloured_and_the_end_of_an_answer_keeps_focus_and_selection(start, visit):
    server = start()
    hold = "reading = count == 2 and not (FOLDER / '.gate-rest').exists()"
    words = ["First words\n\n", "```python\nimport os\n", "print(1)"]
    server.script(first={"say": words, "on_token": hold, "step_seconds": 0.01})
    page = visit(server.url)
    ask(page, "Well?")
    expect(last_answer(page).locator(".keyword")).to_have_text("import")
    button(page, "Copy the code").focus()
    page.get_by_text("First words").evaluate(SELECT)
    server.open_gate("rest")
    expect(finished(page).locator(".number")).to_have_text("1")
    expect(button(page, "Copy the code")).to_be_focused()
    assert page.evaluate("String(getSelection())").strip() == "First words"
    button(page, "Rename, export or delete").click()
    with page.expect_download() as download:
        button(page, "Export Markdown").click()
    assert download.value.path().read_text().endswith("print(1)\n```\n")


def test_the_text_of_documents_is_sent(start, visit, width):
    server = start()
    server.script(first={"say": ["Yes"], "on_token": "say(repr(prompt))"})
    page = visit(server.url, width=width)
    attach(page, "notes.md", "Café at nine".encode("utf-8-sig"))
    attach(page, "plan.pdf", pdfs.written("Lunch at noon"), "application/pdf")
    expect(page.locator("#attached .document")).to_have_text(["notes.md", "plan.pdf"])
    ask(page, "When?")
    finished(page)
    go_to(page, "Models")
    expect(page.get_by_role("log")).to_contain_text(re.compile("Café at nine.*Lunch at noon.*When"))


def test_the_chat_goes_on_after_a_message_that_the_model_cannot_take(tmp_path, start, visit):
    mirror.install(tmp_path)
    parrot.write(tmp_path / "parrot.gguf")
    server = start()
    server.admin("load", "seeing")
    page = visit(server.url)

    def fails_and_goes_on(question, cause):
        ask(page, question)
        expect(finished(page)).to_contain_text(cause)
        ask(page, "And now?")
        expect(last_answer(page)).to_contain_text(parrot.ANSWER)
        finished(page)

    for data in (saved(drawn("red", size=(8, 8))), b"damaged"):
        page.get_by_label("Model", exact=True).select_option("seeing")
        attach(page, "a.png", data, "image/png")
        expect(page.locator("#attached img")).to_have_count(1)
        page.get_by_label("Model", exact=True).select_option("parrot")
        fails_and_goes_on("What is this?", "will not see that message")
    fails_and_goes_on("long " * 20_000, "will not see that message")
    ask(page, "long " * 20_000)
    button(finished(page), "Delete the answer").click()
    ask(page, "Still?")
    expect(last_answer(page)).to_contain_text(parrot.ANSWER)
