"""Whatever two tabs do, each text that has been seen and not deleted can still be reached."""

import itertools
import re
from random import Random

import pytest
from playwright.sync_api import expect

from tests.support.page_steps import ask, button, finished

pytestmark = pytest.mark.page

# Each answer is one of its own, and may be held halfway.
ANSWER = {
    "say": [*"........", " and so on"],
    "on_token": (
        "if count == 0: self.tokenizer.answer[:8] = os.urandom(4).hex().encode()\n"
        "reading = count == 8 and (FOLDER / '.hold').exists()"
    ),
    "step_seconds": 0.005,
}
TEXTS = "article :is(.said, .markdown):visible"
# Steps through every version of every message, with the page's own buttons.
ALL_TEXTS = """() => {
    const found = new Set();
    const explore = (depth) => {
        const article = () => document.querySelectorAll("article")[depth];
        if (!article()) return;
        const step = (name) => {
            const control = article().querySelector(`[aria-label="${name} version"]`);
            return control.ariaDisabled !== "true" && !control.click();
        };
        while (step("Previous"));
        do {
            found.add(article().querySelector(".said, .answer").textContent.trim());
            explore(depth + 1);
        } while (step("Next"));
    };
    explore(0);
    return [...found];
}"""


class Walk:
    def __init__(self, server, visit, seed):
        self.random, self.hold = Random(seed), server.folder / ".hold"
        self.words = (f"Typed {number}." for number in itertools.count())
        self.page = visit(server.url)
        self.send()
        self.tabs = [self.page, visit(server.url, self.page.url.partition("#")[2])]
        self.seen, self.deleted = set(), set()

    def take_a_step(self):
        self.page = self.random.choice(self.tabs)
        self.settle()
        steps = self.send, self.stop, self.retry, self.edit, self.delete, self.reload, self.cut_off
        self.random.choice(steps)()
        self.settle()
        self.seen |= {text.strip() for text in self.page.locator(TEXTS).all_text_contents()}

    def settle(self):
        """Until nothing is being written, and both tabs have what the other has saved."""
        for tab in self.tabs:
            expect(tab.locator("article").first).to_be_visible()
            expect(button(tab, "Send")).to_be_visible()
            tab.evaluate("import('./static/store.js').then((store) => store.listTitles())")

    def any_message(self):
        found = self.page.locator("article:has(.body:visible)")
        return found.nth(self.random.randrange(found.count()))

    def send(self):
        ask(self.page, word := next(self.words))
        expect(self.page.get_by_text(word, exact=True).last).to_be_visible()
        finished(self.page)

    def _begin_an_answer(self):
        self.hold.touch()
        ask(self.page, next(self.words))
        text = self.page.locator("[aria-busy=true] .markdown")
        expect(text).to_have_text(re.compile(r"\w{8}"))
        self.seen.add(text.text_content().strip())

    def stop(self):
        self._begin_an_answer()
        button(self.page, "Stop").click()
        finished(self.page)
        self.hold.unlink()

    def cut_off(self):
        self._begin_an_answer()
        self.reload()
        self.hold.unlink()

    def retry(self):
        button(self.any_message(), "Retry").click()

    def edit(self):
        button(self.any_message(), "Edit").click()
        self.page.get_by_label("Edited message").fill(next(self.words))
        self.page.locator(".editor .primary").click()
        for tab in self.tabs:
            expect(tab.locator(".editor")).to_have_count(0)

    def delete(self):
        self.send()  # so that some message is always left
        message = self.any_message()
        expect(text := message.locator(".said, .markdown")).not_to_be_empty()
        self.deleted.add(text.text_content().strip())
        message.get_by_role("button", name="Delete the").click()

    def reload(self):
        self.page.reload()


@pytest.mark.parametrize("seed", range(3))
def test_no_text_is_lost(start, visit, seed):
    server = start()
    server.script(first=ANSWER)
    walk = Walk(server, visit, seed)
    for _ in range(40):
        walk.take_a_step()
    walk.reload()
    walk.settle()
    assert len(walk.seen) > 30
    kept = {*walk.page.evaluate(ALL_TEXTS), *walk.deleted}
    # An answer may have been seen before its end.
    assert [text for text in walk.seen if not any(each.startswith(text) for each in kept)] == []
