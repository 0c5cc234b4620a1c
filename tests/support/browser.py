"""Drives the web pages in Playwright, and reads what they show."""

import base64
import io

import numpy as np
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect

INJECTION = '</script><img src=x onerror="window.hacked=1"><b>{{ 7 * 7 }} &amp; $x$'
# Each is the options of a browser context.
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}
LANDSCAPE_PHONE = PHONE | {"viewport": {"width": 667, "height": 375}}

expect.set_options(timeout=30_000)


def create_file(image, name, **options):
    image.save(data := io.BytesIO(), Image.registered_extensions()["." + name.rpartition(".")[2]], **options)
    return {"name": name, "mimeType": "", "buffer": data.getvalue()}


def open_trace(page, html, tmp_path):
    (file := tmp_path / "run.html").write_text(html, "utf-8")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url.partition(":")[0]))
    page.goto(file.as_uri())
    assert [kind for kind in fetched if kind != "data"] == ["file"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


def submit_question(page, text, *files):
    if files:
        page.set_input_files("#file", list(files))
    page.fill("#question", text)
    page.press("#question", "Enter")


def wait_for_answer(page, text, *files):
    """Return the new card after its answer has arrived."""
    count = page.locator(".answer-line").count()
    submit_question(page, text, *files)
    expect(page.locator(".answer-line")).to_have_count(count + 1)
    return page.locator("article").first


def read_pixels(image):
    data = base64.b64decode(image.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)), float)


def measure_box(box, size):
    """Return an outline's rendered position, in pixels of the picture under it."""
    outer, inner = box.locator("xpath=../img").bounding_box(), box.bounding_box()
    x, y, scale = inner["x"] - outer["x"], inner["y"] - outer["y"], size[0] / outer["width"]
    return [scale * edge for edge in (x, y, x + inner["width"], y + inner["height"])]


def check_accessible(page):
    violations = Axe().run(page).response["violations"]
    assert [(each["id"], [node["html"][:99] for node in each["nodes"]]) for each in violations] == []


class User:
    """Operates controls with one input device, and records each kind of control that it sees or operates."""

    _GET_KIND = """control => control.id || control.classList[0] || control.value || control.parentElement.id
        || (control.matches("button") ? control.textContent : control.localName)"""
    _LIST_KINDS = f"""[...document.querySelectorAll("button, select, summary, a, [type=radio]")]
        .filter(control => control.checkVisibility()).map({_GET_KIND})"""
    _GET_TAB_KEY = """control => {
        const active = document.activeElement;
        if (control === active) return null;
        const isBefore = active.compareDocumentPosition(control) & Node.DOCUMENT_POSITION_PRECEDING;
        return isBefore ? "Shift+Tab" : "Tab";
    }"""

    def __init__(self, page, device):
        self.page, self.device, self.seen_kinds, self.operated_kinds = page, device, set(), set()

    def press(self, selector):
        control = self._record(selector)
        if self.device == "keyboard" and control.get_attribute("type") == "radio":
            self._focus_by_tab(self.page.locator("[type=radio]:checked"))
            self.page.keyboard.press("ArrowRight")
        elif self.device == "keyboard":
            self._focus_by_tab(control)
            self.page.keyboard.press("Enter")
        elif self.device == "touch":
            control.tap()
        else:
            control.click()

    def select(self, selector, label):
        """A pointer opens a native menu, which only `select_option` can operate."""
        control = self._record(selector)
        if self.device == "keyboard":
            self._focus_by_tab(control)
            index = control.locator("option").all_inner_texts().index(label)
            for key in ["Home", *["ArrowDown"] * index]:
                self.page.keyboard.press(key)
        else:
            control.select_option(label=label)

    def download(self, selector):
        with self.page.expect_download() as event:
            self.press(selector)
        return event.value

    def _record(self, selector):
        control = self.page.locator(selector).first
        kind, kinds = control.evaluate(f"control => [({self._GET_KIND})(control), {self._LIST_KINDS}]")
        self.seen_kinds.update(kinds)
        self.operated_kinds.add(kind)
        return control

    def _focus_by_tab(self, control):
        element = control.element_handle()
        for _ in range(40):
            if not (key := element.evaluate(self._GET_TAB_KEY)):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"Tab does not reach {control}")
