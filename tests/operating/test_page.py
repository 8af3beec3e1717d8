"""The status page in a real browser."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import parrot
from tests.support.programs import program
from tests.support.server import PATIENCE

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a server's page, and in the end checks that it raised nothing and asked no other address."""
    page, faults = browser.new_page(), []

    def open_page(server):
        page.on("pageerror", faults.append)
        page.on(
            "request",
            lambda request: request.url.startswith(server.url) or faults.append(request.url),
        )
        page.goto(server.url)
        return page

    yield open_page
    page.close()
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_loading_asking_and_unloading_by_keyboard_alone(tmp_path, start, visit):
    parrot.write(tmp_path / "parrot.gguf")
    page = visit(start("--api-key", "secret"))
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#connection")).to_have_text("The API key is wrong.")
    expect(page.locator("#overview")).to_be_hidden()
    page.keyboard.type("secret\n")

    row = page.get_by_role("row", name="parrot")
    expect(row).to_contain_text("stopped")
    for _ in range(2):
        page.keyboard.press("Tab")
    expect(button(page, "Load parrot")).to_be_focused()
    page.keyboard.press("Enter")
    expect(row).to_contain_text(re.compile(r"ready\s*llama-cpp\s*CPU.*\d+ MiB"))
    expect(page.locator("#report")).to_contain_text("llama-cpp loaded in")

    page.keyboard.press("Tab")
    page.keyboard.type("What is the capital of France? Answer in one sentence.\n")
    expect(page.locator("#answer")).to_contain_text("Paris")
    expect(page.locator("#answer-note")).to_contain_text(re.compile(r"\d+ tokens, \d+ a second"))
    expect(row.locator("td").nth(4)).to_have_text(re.compile(r"\d+\.\d"))
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Space")
    expect(row).to_contain_text("stopped")


def test_an_answer_shows_as_it_comes_and_can_be_stopped(start, visit):
    server = start()
    server.script(
        first={"say": [MARKUP, "never"], "on_token": "reading = count == 1", "step_seconds": 0.01}
    )
    page = visit(server)
    page.get_by_label("Try").fill("hello")
    button(page, "Send").click()
    expect(page.locator("#answer")).to_have_text(MARKUP)
    button(page, "Stop").click()
    expect(page.locator("#answer-note")).to_have_text("Stopped.")
    server.wait_for(event="request", outcome="cancelled")
    assert page.locator("img, #answer b").count() == 0


def test_a_failed_load_is_explained_and_markup_stays_text(tmp_path, start, visit):
    server = start()
    failing = server.script(first={"on_load": f"say({MARKUP!r}); die(signal.SIGILL)"})
    (tmp_path / f"{failing}.script").rename(tmp_path / "<i>odd.script")
    page = visit(server)
    button(page, "Load <i>odd").click()
    expect(page.get_by_role("alert")).to_contain_text('Cannot load "<i>odd"')
    expect(page.locator("#report")).to_contain_text(
        re.compile("first failed in .*killed by SIGILL.*Rebuild it")
    )
    expect(page.locator("#report")).to_contain_text(MARKUP)
    expect(page.get_by_role("log")).to_contain_text(MARKUP)
    assert (page.locator("img, i, pre b").count(), page.title()) == (0, "hostler")


def test_dark_mode_and_a_server_that_has_gone(start, visit):
    server = start()
    page = visit(server)
    expect(page.locator("#no-models")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 243, 239)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 26)")
    server.process.terminate()
    expect(page.locator("#connection")).to_contain_text("does not answer")
