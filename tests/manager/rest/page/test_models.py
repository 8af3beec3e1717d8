"""The page's view of the models, and how it bears with the server."""

import asyncio
import re
import signal
import threading
from importlib import resources
from importlib.util import find_spec

import aiohttp
import psutil
import pytest
from aiohttp import web
from playwright.sync_api import expect

from tests.support import models, parrot
from tests.support.hub import Hub
from tests.support.page_steps import ask, assert_all_within_reach, button, finished, go_to
from tests.support.server import eventually

pytestmark = pytest.mark.page

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


def test_an_empty_folder_leads_to_a_first_answer(tmp_path, tmp_path_factory, start, visit, width):
    weights = parrot.write(tmp_path_factory.mktemp("source") / "m.gguf").read_bytes()
    chosen = tmp_path / ".chosen"
    chosen.mkdir()
    with Hub() as hub:
        hub.repositories[models.SMOL] = {"m-Q8_0.gguf": weights}
        server = start("--models", chosen, HF_ENDPOINT=hub.url, HF_HOME=tmp_path / ".hf")
        page = visit(server.url, width=width)
        expect(page.locator("#found")).to_contain_text("Fits: it takes about")
        page.get_by_label("Hugging Face id").fill("org/absent")
        assert_all_within_reach(page)
        button(page, "Search").click()
        button(page, "Get org/absent").click()
        expect(page.locator("#jobs .failed")).to_contain_text("org/absent")

        hub.second_half.clear()
        page.get_by_label("Hugging Face id").fill(f"https://huggingface.co/{models.SMOL}")
        button(page, "Search").click()
        button(page, f"Get {models.SMOL}").click()
        pull = page.locator("#jobs li", has_text=models.SMOL)
        for _ in range(2):
            expect(pull).to_contain_text(re.compile(r"\d+ MiB of \d+ MiB"))
            page.reload()
        button(pull, "Cancel").click()
        expect(pull).to_contain_text("Cancelled")
        button(pull, "Try again").click()
        expect(button(pull, "Cancel")).to_be_visible()
        page.close()
        hub.second_half.set()
        eventually(lambda: server.http.get("/v1/models").json()["data"], bool)
        page = visit(server.url, width=width)
        ask(page, "Well?")
        expect(finished(page)).to_contain_text(parrot.ANSWER)
        hub.shutdown()
    assert list(chosen.rglob("*.gguf"))

    go_to(page, "Models")
    row = page.get_by_role("row", name=models.SMOL)
    expect(row).to_contain_text(re.compile(r"ready\s*llama-cpp\s*CPU.*\d+ MiB"))
    expect(page.locator("#report")).to_contain_text("llama-cpp loaded in")
    assert_all_within_reach(page)
    button(page, f"Unload {models.SMOL}").dblclick(delay=150)
    expect(row).to_contain_text("stopped")
    button(page, f"Remove {models.SMOL}").click()
    expect(page.locator("#no-models")).to_be_visible()
    assert len(server.logged(event="model loaded")) == 1


@pytest.mark.skipif(bool(find_spec("faster_whisper")), reason="nothing is left to install")
def test_with_no_model_that_chats_it_says_so_and_offers_what_one_needs(tmp_path, start, visit):
    (tmp_path / "broken.gguf").write_text("<html>")
    models.link(models.download(models.WHISPER), tmp_path / "odd")
    page = visit(start().url)
    expect(page.locator("#why-no-model")).to_contain_text(re.compile("has .*odd.*none that can"))
    go_to(page, "Models")
    button(page, "odd").click()
    offer = re.compile(r"odd needs the backend whisper \(about [\d.]+ .iB")
    expect(page.locator("#jobs")).to_contain_text(offer)
    expect(button(page, "Install for odd")).to_be_visible()
    expect(button(page, "Remove odd")).to_be_hidden()  # it is the user's own


def test_a_failed_load_is_explained_and_markup_stays_text(tmp_path, start, visit):
    server = start()
    failing = server.script(first={"on_load": f"say({MARKUP!r}); die(signal.SIGILL)"})
    (tmp_path / f"{failing}.script").rename(tmp_path / "~<i>odd.script")
    for _ in range(25):
        server.script()
    page = visit(server.url, "models")
    button(page, "Load ~<i>odd").click()
    expect(page.locator("#action-error")).to_contain_text('Cannot load "~<i>odd"')
    expect(page.locator("#action-error")).to_be_in_viewport()
    expect(page.locator("#report")).to_contain_text(
        re.compile("first failed in .*killed by SIGILL.*Rebuild it")
    )
    expect(page.locator("#report")).to_contain_text(MARKUP)
    expect(page.get_by_role("log").get_by_text(MARKUP)).to_have_count(1)
    assert (page.locator("img, i, pre b").count(), page.title()) == (0, "hostler")


def test_eight_tabs_work_and_all_see_a_crash_with_its_cause(start, visit):
    server = start()
    name = server.script(first={"say": ["Yes"]})
    pid = server.admin("load", name).json()["pid"]
    tabs = [visit(server.url, "models") for _ in range(8)]
    for tab in tabs:
        expect(tab.get_by_role("log")).to_contain_text("loading with context")
    psutil.Process(pid).kill()
    for tab in tabs:
        expect(tab.get_by_role("row", name=name)).to_contain_text(
            re.compile("Crashed at .*SIGKILL")
        )
    for tab in tabs[:2]:
        go_to(tab, "Chat")
    ask(tabs[0], "Still there?")
    tabs[1].get_by_role("link", name="Still there?").click()
    expect(finished(tabs[1])).to_contain_text("Yes")


def test_a_frozen_or_stopped_server_makes_its_data_old(start, visit):
    server = start()
    name = server.script()
    server.admin("load", name)
    page = visit(server.url, "models")
    state, banner = (
        page.get_by_role("row", name=name).locator("td").first,
        page.locator("#connection"),
    )
    expect(state).to_have_text("ready")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_contain_text("has not answered since")
        expect(state).to_have_text("unknown (was ready)")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(state).to_have_text("ready")
    expect(banner).to_be_empty()
    go_to(page, "Chat")
    expect(page.get_by_label("Model", exact=True)).to_have_value(name)
    server.process.terminate()
    expect(banner).to_contain_text("has not answered since")
    ask(page, "Anyone?")
    expect(finished(page)).to_contain_text("Check that hostler serve is running")
    expect(page.locator(".said")).to_have_text("Anyone?")


@pytest.fixture
def behind_a_prefix():
    """Gives a server's address under /llm of a proxy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    runners = []

    async def serve(url):
        async def forward(request):
            target = url + request.path_qs.removeprefix("/llm")
            data = await request.read()
            async with aiohttp.request(
                request.method, target, data=data, headers=request.headers
            ) as reply:
                return web.Response(
                    body=await reply.read(), status=reply.status, content_type=reply.content_type
                )

        app = web.Application()
        app.router.add_route("*", "/llm/{rest:.*}", forward)
        runners.append(runner := web.AppRunner(app, shutdown_timeout=0))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/llm"

    yield lambda url: asyncio.run_coroutine_threadsafe(serve(url), loop).result()
    asyncio.run_coroutine_threadsafe(runners[0].cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


def test_it_works_under_a_prefix_and_in_the_dark(start, visit, behind_a_prefix):
    server = start()
    server.script(first={"say": ["*Yes*"]})
    page = visit(behind_a_prefix(server.url))
    ask(page, "Well?")
    expect(finished(page).locator("em")).to_have_text("Yes")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 243, 239)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 26)")


def test_it_is_small():
    files = (resources.files("hostler.rest.page") / "static").iterdir()
    assert sum(len(file.read_bytes()) for file in files) < 300_000
