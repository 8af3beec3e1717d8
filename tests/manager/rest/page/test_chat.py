"""The chat, in a real browser against a real server."""

import base64
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import mirror, parrot
from tests.support.page_steps import (
    ask,
    assert_all_within_reach,
    button,
    conversations,
    finished,
    go_to,
    last_answer,
    sent_by,
)
from tests.support.pictures import drawn, saved

pytestmark = pytest.mark.page

CODE = "print('<b>' * 2)  # " + "wide " * 30 + "\n"
MARKDOWN = (
    f"<think>Let me see.</think>**Two** ways:\n\n|a|b|\n|-|-:|\n|1|2|\n\n```python\n{CODE}```\nBye"
)
HOSTILE = (
    "<script>document.title=1</script><img src=x onerror=document.title=2>\n\n"
    "![p](http://127.0.0.1:9/a.png) [j](javascript:document.title=3) [d](data:text/html,x)\n\n"
    '```"><iframe src=/>\nx\n```'
)


def test_markdown_thinking_and_copying(tmp_path, start, visit, width):
    server = start()
    server.script(first={"say": list(MARKDOWN), "step_seconds": 0.003})
    page = visit(server.url, width=width)
    ask(page, "How?")
    answer = finished(page)
    expect(answer.locator("strong")).to_have_text("Two")
    expect(answer.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    expect(answer.get_by_text("Let me see.")).to_be_hidden()
    answer.get_by_text("Thinking").click()
    expect(answer.get_by_text("Let me see.")).to_be_visible()
    expect(answer.locator("footer")).to_contain_text(re.compile(r"on first · \d+ tokens, [\d.]+ a"))
    expect(answer).to_contain_text("Bye")
    button(answer, "Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    assert_all_within_reach(page)


def test_hostile_markdown_from_a_parrot_stays_text(tmp_path, start, visit):
    parrot.write(tmp_path / "<i>parrot.gguf", HOSTILE)
    page = visit(start().url)
    ask(page, HOSTILE)
    answer = finished(page)
    expect(answer.locator(".markdown")).to_contain_text("<script>document.title=1</script>")
    expect(answer.locator("pre")).to_have_text("x")
    links = answer.locator("a").evaluate_all("links => links.map((each) => each.href)")
    assert links == ["http://127.0.0.1:9/a.png"]
    assert page.locator("body :is(img, script, iframe, i)").count() == 0
    assert page.title() == "hostler"


def test_settings_history_retry_and_edit_reach_the_model(tmp_path, start, visit, width):
    mirror.install(tmp_path)
    page = visit(start().url, width=width)
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("7")
    assert_all_within_reach(page)
    button(page, "Done").click()
    ask(page, "One")
    assert sent_by(page)["max_tokens"] == 7
    ask(page, "Two")
    expect(page.locator("article")).to_have_count(4)
    button(finished(page), "Retry").click()
    roles = [each["role"] for each in sent_by(page)["chat"]["messages"]]
    assert roles == ["system", "user", "assistant", "user"]

    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("Uno")
    button(page, "Send again").click()
    expect(page.locator("article")).to_have_count(2)
    assert [each["content"] for each in sent_by(page)["chat"]["messages"]] == ["Be brief.", "Uno"]
    button(page, "Previous version").click()
    expect(page.locator(".said")).to_have_text(["One", "Two"])


def test_conversations_and_drafts_are_kept_renamed_exported_and_deleted(
    tmp_path, start, visit, width
):
    parrot.write(tmp_path / "parrot.gguf")
    page = visit(start().url, width=width)
    ask(page, "Which city?")
    finished(page)
    button(page, "Rename, export or delete").click()
    page.get_by_label("Title").fill("Geography")
    with page.expect_download() as download:
        button(page, "Export Markdown").click()
    assert download.value.suggested_filename == "Geography.md"
    assert (
        download.value.path().read_text().endswith(f"Which city?\n\n## parrot\n\n{parrot.ANSWER}\n")
    )
    with page.expect_download() as download:
        button(page, "Export JSON").click()
    assert json.loads(download.value.path().read_text())["messages"][1]["content"] == parrot.ANSWER
    button(page, "Done").click()
    page.get_by_label("Message", exact=True).fill("And of Pe")
    expect(page.locator("#chat-list")).to_have_text("Geography")

    page.reload()
    expect(last_answer(page)).to_contain_text(parrot.ANSWER)
    expect(page.get_by_label("Message", exact=True)).to_have_value("And of Pe")
    button(conversations(page), "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    conversations(page).get_by_role("link", name="Geography").click()
    button(page, "Rename, export or delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.locator("#chat-list li")).to_have_count(0)
    expect(page.locator("article")).to_have_count(0)


def test_pictures_by_file_paste_and_drop_where_the_model_sees(tmp_path, start, visit):
    mirror.install(tmp_path)
    server, data = start(), saved(drawn("red", size=(8, 8)))
    server.admin("load", "seeing")
    page = visit(server.url)

    def hand_over(kind):
        page.get_by_label("Message", exact=True).evaluate(
            """(box, [kind, bytes]) => {
                const data = new DataTransfer();
                data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
                const init = { clipboardData: data, dataTransfer: data, bubbles: true };
                box.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, init));
            }""",
            [kind, list(data)],
        )

    expect(page.get_by_label("Model", exact=True)).to_have_value("mirror")
    hand_over("paste")
    expect(page.locator("#chat-note")).to_contain_text("takes text only")
    page.get_by_label("Model", exact=True).select_option("seeing")
    with page.expect_file_chooser() as chooser:
        button(page, "Attach a document or a picture").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": data})
    hand_over("paste")
    hand_over("drop")
    expect(page.locator("#attached img")).to_have_count(3)
    button(page, "Remove picture 1").click()
    ask(page, "What?")
    images = sent_by(page)["chat"]["messages"][0]["images"]
    assert [base64.b64decode(each["data"]) for each in images] == [data, data]


def test_a_client_key_chats_by_keyboard_and_sees_progress_and_each_wrong_key_gets_a_reply(
    start, visit
):
    server = start("--api-key", "user", "--admin-key", "admin")
    reading = "[each.note_prefill(5) for each in self.sequences]; reading = not (FOLDER / '.gate-read').exists()"
    loading = "spec.progress('warming up', 0.5); wait_for('load')"
    server.script(
        first={"say": ["Hi"], "on_load": loading, "on_token": reading, "step_seconds": 0.01}
    )
    page = visit(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    for count in (1, 2):
        page.keyboard.type("wrong\n")
        expect(page.locator("#key-reply")).to_have_text(f"Try {count}: The API key is wrong.")
    page.keyboard.type("user\n")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.type("Hello\n")
    expect(last_answer(page)).to_contain_text("Loading the model: warming up 50%")
    server.open_gate("load")
    expect(last_answer(page)).to_contain_text(re.compile(r"Reading the prompt: 5 of \d+ tokens"))
    server.open_gate("read")
    expect(finished(page).locator(".markdown")).to_have_text("Hi")
    expect(page.get_by_role("status")).to_contain_text("Hi")

    go_to(page, "Models")
    page.get_by_label("Admin key").fill("user")
    button(page, "Use key").click()
    expect(page.locator("#key-reply")).to_contain_text("needs an admin key")
    go_to(page, "Chat")
    expect(last_answer(page)).to_contain_text("Hi")


def test_an_answer_outlives_a_change_of_model_and_view_and_can_be_stopped(start, visit, width):
    server = start()
    script = {"say": ["So far", "never"], "on_token": "reading = count == 1", "step_seconds": 0.01}
    first, other = sorted(server.script(first=script) for _ in range(2))
    page = visit(server.url, width=width)
    ask(page, "hello")
    expect(last_answer(page)).to_contain_text("So far")
    page.get_by_label("Model", exact=True).select_option(other)
    go_to(page, "Models")
    button(page, f"Load {other}").click()
    expect(page.get_by_role("row", name=other)).to_contain_text("ready")
    go_to(page, "Chat")
    button(page, "Stop").click()
    expect(finished(page)).to_contain_text(
        re.compile(f"So far.*{first} on first · stopped", re.DOTALL)
    )
    server.wait_for(event="request", outcome="cancelled")
    page.get_by_label("Model", exact=True).select_option(first)
    expect(last_answer(page)).to_contain_text("So far")


def test_a_model_that_can_chat_is_chosen_and_errors_and_crashes_are_in_the_conversation(
    tmp_path, start, visit
):
    (tmp_path / "a-broken.gguf").write_text("<html>")
    server = start()
    name = server.script(
        first={
            "say": ["A", "B"],
            "on_load": "once('load') and die(signal.SIGILL)",
            "on_token": "count == 1 and once('token') and die(signal.SIGSEGV, after=0.3)",
        }
    )
    page = visit(server.url)
    expect(page.get_by_label("Model", exact=True)).to_have_value(name)
    ask(page, "Mine")
    expect(finished(page)).to_contain_text(re.compile("killed by SIGILL.*Rebuild it", re.DOTALL))
    expect(page.locator(".said")).to_have_text("Mine")
    button(last_answer(page), "Retry").click()
    expect(last_answer(page)).to_contain_text("crashed during this answer (killed by SIGSEGV)")
    expect(last_answer(page).locator(".markdown")).to_have_text("AB")


def test_ten_thousand_tokens_stream_while_the_reader_stays_where_they_scrolled(start, visit):
    paragraph = [*[" word"] * 45, " **bold**", "\n\n```\n", "code", "\n```", "\n\n"]
    hold = "reading = count == 3000 and not (FOLDER / '.gate-rest').exists()"
    server = start()
    script = {"say": paragraph * 200, "on_token": hold, "step_seconds": 0.0005}
    server.script({"context_size": 12000}, first=script)
    page = visit(server.url)
    ask(page, "Go")
    blocks, scroller = last_answer(page).locator("pre"), page.locator("#scroller")
    expect(blocks).to_have_count(60)
    expect(blocks.last).to_be_in_viewport()
    blocks.first.evaluate("node => node.isTheSame = true")
    scroller.hover()
    page.mouse.wheel(0, -100_000)
    expect(page.locator(".said")).to_be_in_viewport()
    server.open_gate("rest")
    expect(finished(page)).to_contain_text("10001 tokens")
    expect(blocks).to_have_count(200)
    assert scroller.evaluate("node => node.scrollTop") == 0
    assert blocks.first.evaluate("node => node.isTheSame")  # what was settled was not drawn again
    button(page, "↓ Latest").click()
    expect(blocks.last).to_be_in_viewport()
