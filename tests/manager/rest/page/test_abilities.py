"""Listening, dictating and drawing."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import models, parrot, pipelines
from tests.support.page_steps import ask, attach, button, finished, last_answer
from tests.support.pictures import drawn, saved
from tests.support.server import run_cli

pytestmark = pytest.mark.making

SENTENCE = "The children are playing in the garden this morning."


def test_an_answer_is_heard_and_a_question_dictated(
    tmp_path, start, visit, heard_by_the_microphone
):
    parrot.write(tmp_path / "parrot.gguf")
    page = visit(start().url)
    ask(page, "Well?")
    expect(button(finished(page), "Listen")).to_be_hidden()
    expect(button(page, "Dictate")).to_be_hidden()
    run_cli(tmp_path, "pull", models.WHISPER).check_returncode()
    saying = "say", models.VOICE, SENTENCE, "--output", heard_by_the_microphone
    run_cli(tmp_path, *saying).check_returncode()

    button(page, "Listen").click()
    expect(button(page, "Silence")).to_be_visible()
    expect(button(page, "Listen")).to_be_visible()
    expect(last_answer(page).locator(".remark")).to_be_empty()

    button(page, "Dictate").click()
    expect(button(page, "Done speaking")).to_be_visible()
    page.wait_for_timeout(4000)  # the sentence is said in real time
    button(page, "Done speaking").click()
    expect(page.get_by_label("Message", exact=True)).to_have_value(re.compile("children|garden"))


def test_a_picture_is_made_edited_and_kept(tmp_path, start, visit, width):
    pipelines.with_a_unet().save_pretrained(tmp_path / "painter")
    (tmp_path / "painter.yaml").write_text("steps: 3")
    page = visit(start().url, width=width)
    ask(page, "A kite")
    expect(finished(page)).to_contain_text(re.compile(r"seed \d+"))
    attach(page, "a.png", saved(drawn("red", size=(32, 32))), "image/png")
    expect(page.locator("#attached img")).to_have_count(1)
    ask(page, "In blue")
    expect(page.locator(".assistant img")).to_have_count(2)
    page.reload()
    expect(last_answer(page).locator("img")).to_have_js_property("naturalHeight", 64)
