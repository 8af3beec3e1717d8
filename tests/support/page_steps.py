"""What a person does on the page."""

import json

from playwright.sync_api import expect


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go_to(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def ask(page, text):
    expect(page.get_by_label("Model", exact=True)).to_be_enabled()
    expect(page.get_by_label("Model", exact=True)).not_to_have_value("")
    page.get_by_label("Message", exact=True).fill(text)
    button(page, "Send").click()


def last_answer(page):
    return page.locator("article.assistant").last


def finished(page):
    expect(button(last_answer(page), "Retry")).to_be_visible()
    return last_answer(page)


def sent_by(page):
    """The request, as the mirror says it back."""
    button(finished(page), "Copy the answer").click()
    return json.loads(page.evaluate("navigator.clipboard.readText()"))


def attach(page, name, data, kind=""):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach a document or a picture").click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def conversations(page):
    """The list, which a phone shows only when asked."""
    if button(page, "Conversations").is_visible() and page.locator("#chats").is_hidden():
        button(page, "Conversations").click()
    return page.locator("#chats")


def assert_all_within_reach(page):
    beyond = page.evaluate(
        """() => [...document.querySelectorAll("button, a, input, select, textarea")]
            .filter((each) => each.checkVisibility() && !each.closest("table a"))
            .filter((each) => each.getBoundingClientRect().right > innerWidth)
            .map((each) => each.outerHTML)"""
    )
    assert beyond == []
    assert page.evaluate(
        "[...document.querySelectorAll('html, main, #scroller')].every((e) => e.scrollWidth <= e.clientWidth)"
    )
