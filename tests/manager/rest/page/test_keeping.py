"""Nothing that was typed or answered is lost, whatever other tabs and the server do."""

import base64
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support import mirror, parrot
from tests.support.page_steps import (
    ask,
    assert_all_within_reach,
    attach,
    button,
    finished,
    go_to,
    last_answer,
    sent_by,
)
from tests.support.pictures import drawn, saved

pytestmark = pytest.mark.page


def test_two_tabs_in_one_conversation_both_keep_theirs(start, visit):
    server = start()
    hold = "reading = count == 1 and not (FOLDER / '.gate-rest').exists()"
    server.script(first={"say": ["So far", " and on"], "on_token": hold, "step_seconds": 0.01})
    one = visit(server.url)
    ask(one, "First")
    expect(one.locator("#chat-list li")).to_have_count(1)
    other = visit(server.url, one.url.partition("#")[2])
    expect(other.locator(".said")).to_have_text("First")
    ask(other, "Second")
    expect(one.locator(".said")).to_have_text(["First", "Second"])
    server.open_gate("rest")
    for page in (one, other):
        expect(page.locator(".markdown")).to_have_text(["So far and on"] * 2)
        page.reload()
        expect(page.locator(".markdown")).to_have_text(["So far and on"] * 2)


def test_an_edit_outlives_redraws_and_a_deletion_reaches_every_tab(start, visit):
    server = start()
    server.script(first={"say": ["Hi"]})
    one = visit(server.url)
    one.get_by_label("Message", exact=True).fill("First")
    expect(one.get_by_label("Model", exact=True)).to_be_enabled()
    button(one, "Send").dblclick()
    expect(finished(one)).to_contain_text("Hi")
    button(one, "Edit").first.click()
    one.get_by_label("Edited message").fill("Changed")
    other = visit(server.url, one.url.partition("#")[2])
    expect(other.locator("article")).to_have_count(2)
    ask(other, "Second")
    expect(one.locator("article")).to_have_count(4)
    finished(other)
    go_to(one, "Models")
    go_to(one, "Chat")
    one.reload()
    expect(one.get_by_label("Edited message")).to_have_value("Changed")
    one.get_by_label("Edited message").press("Escape")
    expect(one.get_by_label("Edited message")).to_have_count(0)

    button(other, "Rename, export or delete").click()
    button(other.get_by_role("dialog"), "Delete").click()
    expect(one.locator("#chat-note")).to_contain_text("deleted in another tab")
    expect(one.locator("article, #chat-list li")).to_have_count(0)


def test_a_retry_that_fails_keeps_the_answer(start, visit):
    server = start()
    server.script(first={"say": ["Good"]})
    page = visit(server.url)
    ask(page, "Well?")
    finished(page)
    server.process.send_signal(signal.SIGTERM)
    server.process.wait()
    button(last_answer(page), "Retry").click()
    expect(page.locator("#chat-note")).to_contain_text("connection to the server was lost")
    expect(last_answer(page)).to_contain_text("Good")


def test_the_two_keys_are_kept_apart_and_markdown_waits_for_one(start, visit):
    server = start("--api-key", "user", "--admin-key", "admin")
    server.script(first={"say": ["**Bold**"]})

    def enter(page, label, key, *, remember=False):
        page.get_by_label(label).fill(key)
        if remember:
            page.get_by_label("Remember it").check()
        button(page, "Use key").click()
        expect(page.get_by_label(label)).to_be_hidden()

    one = visit(server.url)
    enter(one, "API key", "user")
    ask(one, "Hi")
    finished(one)
    other = visit(server.url, one.url.partition("#")[2], width=390)
    enter(other, "API key", "user", remember=True)
    expect(last_answer(other).locator("strong")).to_have_text("Bold")
    go_to(other, "Models")
    enter(other, "Admin key", "admin")
    remembered = "Object.keys(localStorage).filter((name) => name.endsWith('key'))"
    assert other.evaluate(remembered) == ["hostler-key"]
    assert_all_within_reach(other)
    button(other, "Forget key").click()
    expect(other.get_by_label("Admin key")).to_be_visible()
    assert other.evaluate(remembered) == []
    expect(one.get_by_label("API key")).to_be_visible()


def test_every_version_is_kept_and_any_message_can_be_changed(start, visit, width):
    server = start()
    first, second = (server.script(first={"say": [word]}) for word in ("Red", "Blue"))
    page = visit(server.url, width=width)
    page.get_by_label("Model", exact=True).select_option(first)
    for question in ("One", "Two"):
        ask(page, question)
        finished(page)
    page.get_by_label("Model", exact=True).select_option(second)
    answers = page.locator("article.assistant")
    button(answers.first, "Retry").click()
    expect(finished(page).locator(".markdown")).to_have_text("Blue")
    button(answers, "Edit").click()
    page.get_by_label("Edited message").fill("Green")
    button(page, "Save").click()
    expect(answers).to_contain_text("3 / 3")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    assert_all_within_reach(page)
    page.reload()
    for shown in (["Green"], ["Blue"]):
        expect(page.locator(".markdown")).to_have_text(shown)
        button(page, "Previous version").click()
    expect(page.locator(".said, .markdown")).to_have_text(["One", "Red", "Two", "Red"])
    button(answers.first, "Edit").click()
    page.get_by_label("Edited message").fill("Pink")
    button(page, "Save").click()
    expect(page.locator(".said, .markdown")).to_have_text(["One", "Pink", "Two", "Red"])
    button(page, "Delete the question").first.click()
    expect(page.locator(".said, .markdown")).to_have_text(["Pink", "Two", "Red"])


def test_a_reload_keeps_the_last_word_and_what_was_not_yet_sent(tmp_path, start, visit):
    server = start()
    hold = "reading = count == 2"
    server.script(first={"say": ["So", " far", "!"], "on_token": hold, "step_seconds": 0.01})
    page = visit(server.url)
    ask(page, "Go")
    expect(last_answer(page)).to_contain_text("So far")
    page.reload()
    expect(finished(page)).to_contain_text(re.compile("So far.*unfinished", re.DOTALL))

    mirror.install(tmp_path)
    server = start()
    server.admin("load", "seeing")
    page = visit(server.url)
    page.get_by_label("Model", exact=True).select_option("seeing")
    attach(page, "a.png", saved(drawn("red", size=(8, 8))), "image/png")
    expect(page.locator("#attached img")).to_have_count(1)
    page.reload()
    expect(page.locator("#attached img")).to_have_count(1)


# As the first version of the page stored them.
STORE_IN_VERSION_1 = """(chat) => new Promise((resolve) => {
    localStorage.setItem("hostler-draft-old", '"Unsent"');
    localStorage.setItem("hostler-edit-old-2", '"Half edited"');
    const opening = indexedDB.open("hostler", 1);
    opening.onupgradeneeded = () => {
        const { id, title, changed, revision } = chat;
        opening.result.createObjectStore("conversations", { keyPath: "id" }).put(chat);
        opening.result.createObjectStore("titles", { keyPath: "id" }).put({ id, title, changed, revision });
    };
    opening.onsuccess = () => resolve(void (window.old = opening.result));
})"""


def test_chats_of_the_first_version_open_whole(tmp_path, start, visit):
    mirror.install(tmp_path)
    server, data = start(), base64.b64encode(saved(drawn("red", size=(8, 8)))).decode()
    answered = {"role": "assistant", "model": "seeing", "backend": "mirror", "reasoning": "Hmm"}
    messages = [
        {"role": "user", "content": "What?", "pictures": [f"data:image/png;base64,{data}"]},
        {**answered, "content": "**Red**", "ending": "stop"},
        *({"role": "user", "content": f"Word {n}", "pictures": []} for n in range(10)),
        {**answered, "content": "Cut", "ending": "interrupted", "error": "It broke."},
    ]
    chat = {"id": "old", "title": "Colours", "changed": 1, "revision": 4, "model": "seeing"}
    chat |= {"settings": {"system": "Be brief."}, "messages": messages}
    old_tab = visit(f"{server.url}/healthz?")
    old_tab.evaluate(STORE_IN_VERSION_1, chat)
    page = visit(server.url, "chat/old")
    expect(page.get_by_text("An older version of this page")).to_be_visible()
    old_tab.close()
    expect(page.locator("#chat-list")).to_have_text("Colours")
    texts = [each["content"].strip("*") for each in messages]
    expect(page.locator(".said, .markdown")).to_have_text(texts)
    expect(last_answer(page)).to_contain_text(re.compile("Hmm.*It broke.*unfinished", re.DOTALL))
    expect(page.get_by_label("Edited message")).to_have_value("Half edited")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Unsent")
    ask(page, "More")
    expect(page.locator("article")).to_have_count(15)
    system, first, *_ = sent_by(page)["chat"]["messages"]
    assert (system["content"], first["images"][0]["data"]) == ("Be brief.", data)


def test_a_chat_that_the_first_version_left_stuck_goes_on(tmp_path, start, visit):
    parrot.write(tmp_path / "parrot.gguf")
    server = start()
    failed = {"role": "assistant", "model": "parrot", "content": "", "error": "Too long."}
    messages = [{"role": "user", "content": "long " * 20_000}, failed]
    chat = {"id": "old", "title": "Stuck", "model": "parrot", "settings": {}, "messages": messages}
    with visit(f"{server.url}/healthz?") as old_tab:
        old_tab.evaluate(STORE_IN_VERSION_1, chat)
    page = visit(server.url, "chat/old")
    expect(page.locator("article")).to_have_count(2)
    ask(page, "Short")
    expect(last_answer(page)).to_contain_text(parrot.ANSWER)
    expect(page.locator("article").first).to_contain_text("The model does not see this.")
