import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.server import PATIENCE

WIDTHS = {"desktop": 1280, "phone": 390}
expect.set_options(timeout=PATIENCE * 1000 / 2)


@pytest.fixture(scope="package")
def heard_by_the_microphone(tmp_path_factory):
    return tmp_path_factory.mktemp("microphone") / "heard.wav"


@pytest.fixture(scope="package")
def browser(heard_by_the_microphone):
    path = program("chromium")
    microphone = "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"
    microphone += (f"--use-file-for-fake-audio-capture={heard_by_the_microphone}%noloop",)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic", *microphone])


@pytest.fixture(params=WIDTHS)
def width(request):
    return WIDTHS[request.param]


@pytest.fixture
def visit(browser):
    """Opens a tab. In the end it checks that none raised, broke its policy or asked another address."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def open_tab(url, view="", width=WIDTHS["desktop"]):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request", lambda call: call.url.startswith((url, "blob:")) or faults.append(call.url)
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"{url}/#{view}")
        return page

    yield open_tab
    context.close()
    assert not faults
