import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import DESKTOP

# Without these, each new context also renders the browser's own toolbar, which doubles its CPU time.
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-features=SpareRendererForSitePerProcess,InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup",
]


@pytest.fixture(scope="module")  # Playwright's event loop would break the asyncio tests of later modules.
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser, request):
    """A page in a new context, so it has no stored answers."""
    options = getattr(request, "param", DESKTOP)
    with browser.new_context(reduced_motion="reduce", **options) as context:
        page, page_errors = context.new_page(), []
        page.add_init_script("delete Map.groupBy; delete Object.groupBy")  # Many browsers in use lack them.
        page.on("pageerror", lambda error: page_errors.append(error))
        yield page
        assert (page_errors, page.evaluate("window.hacked")) == ([], None)
        assert page.evaluate("document.documentElement.scrollWidth") <= options["viewport"]["width"]
