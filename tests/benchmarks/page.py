"""Streams 10,000 tokens to the chat page in Chromium, and prints how long its frames took.

python -m tests.benchmarks.page
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.page_steps import ask
from tests.support.server import Server

SECONDS_A_TOKEN = 0.005
_PROSE = [*[" word"] * 30, " **bold**", *[" $", "x", "^", "2", "$"]]
_FORMULA = ["\n\n$$", "\\frac", "{a", "}{", "b}", "$$"]
_LINE = ["if", " x", " ==", " 1", ":", " print", '("', "one", '")', "\n"]
ANSWERS = {
    "prose, formulas and code": [*_PROSE, *_FORMULA, "\n\n```python\n", *_LINE * 2, "```\n\n"]
    * 157,
    "one block of code": ["```python\n", *_LINE * 1000],
}
_TIME_FRAMES = """() => {
    window.frameTimes = [];
    let last = performance.now();
    const tick = () => {
        const now = performance.now();
        frameTimes.push(now - last);
        last = now;
        requestAnimationFrame(tick);
    };
    requestAnimationFrame(tick);
}"""


def frame_times(browser, folder, tokens):
    with Server(folder) as server:
        script = {"say": tokens, "step_seconds": SECONDS_A_TOKEN}
        server.admin("load", server.script({"context_size": 12000}, first=script))
        page = browser.new_page()
        page.goto(server.url)
        ask(page, "Go")
        page.evaluate(_TIME_FRAMES)
        # Not through the page: a locator that polls would take frames of its own.
        server.wait_for(event="request", call="generate")
        times = page.evaluate("frameTimes")
        page.close()
    return times


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, tokens in ANSWERS.items():
            with tempfile.TemporaryDirectory() as scratch:
                times = frame_times(chromium, Path(scratch), tokens)
            print(
                f"{name}: {len(times)} frames, median {statistics.median(times):.0f} ms, "
                f"99th percentile {statistics.quantiles(times, n=100)[-1]:.0f} ms, "
                f"longest {max(times):.0f} ms"
            )
