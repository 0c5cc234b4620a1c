"""Every control of both pages, by mouse, keyboard and touch, and the picture that each one shows."""

import base64
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import (
    DESKTOP,
    INJECTION,
    LANDSCAPE_PHONE,
    PHONE,
    User,
    create_file,
    measure_box,
    open_trace,
    read_pixels,
    submit_question,
    wait_for_answer,
)
from tests.support.disc_clips import DiscBackend, build_footage, build_visit
from tests.support.disc_reader import DiscReader
from tests.support.files import pdf
from tests.support.scenes import photo
from tests.support.scripted import build_reasoner
from tests.support.scripted_agent import grey_clip
from tests.support.serving import run_server, send_request
from vabs_fast import Match, Reasoner, trace_page
from vabs_fast.media import read_media
from vabs_fast.result import FieldValue
from vabs_fast.web import contents

pytestmark = pytest.mark.xdist_group("browser")

# Each page has its own grey level, and only the second has the red object. A page is larger than its preview.
GREYS, PAGE_SIZE = (60, 120, 180), (1500, 1000)
REPORT_BYTES = pdf(
    [f"{grey / 255} g 0 0 360 240 re f" + " 1 0 0 rg 250 60 30 30 re f" * (grey == 120) for grey in GREYS],
    size=(360, 240),
)
REPORT = {"name": "report.pdf", "mimeType": "", "buffer": REPORT_BYTES}
SMALL = create_file(photo(60, 40), "small.png")
SMALL_BASE64 = base64.b64encode(SMALL["buffer"]).decode()
QUESTION = "What colour is the disc?"


class ControlledReasoner(Reasoner):
    """Records the calls of `ask`, which wait while `gate` is cleared. `matches` are the result of `find`."""

    def __init__(self):
        self.__dict__.update(vars(build_reasoner(DiscReader())))
        self.gate, self.calls, self.matches = threading.Event(), [], []

    def ask(self, *arguments, **options):
        self.calls.append(options)
        self.gate.wait()
        return super().ask(*arguments, **options)

    def find(self, *_, **__):
        return self.matches


@pytest.fixture(scope="module")
def server():
    with run_server(reasoner := ControlledReasoner()) as url:
        yield reasoner, url


@pytest.fixture
def reasoner(server, page):
    """The server's reasoner, with the live page open."""
    reasoner, url = server
    reasoner.calls, reasoner.matches = [], []
    reasoner.gate.set()
    page.goto(url)
    yield reasoner
    reasoner.gate.set()


@pytest.fixture(scope="module")
def result():
    result = build_reasoner(DiscReader()).ask(REPORT_BYTES, QUESTION)
    assert result.found_in == {"disc": 1}
    return result


def read_download(download):
    return np.asarray(Image.open(download.path()), float)


def measure_visible_box(page, size=PAGE_SIZE):
    """Return the part of the picture that the viewer's frame covers, in the picture's pixels."""
    frame, image = (page.locator(each).bounding_box() for each in ("#viewer-frame", "#viewer-stage > img"))
    x, y, scale = frame["x"] - image["x"], frame["y"] - image["y"], size[0] / image["width"]
    return scale * np.array([x, y, x + frame["width"], y + frame["height"]])


def measure_scale(page):
    return page.locator("#viewer-stage > img").bounding_box()["width"] / PAGE_SIZE[0]


def check_viewer_page(page, index):
    """Check that the viewer names the page at `index`, and shows it at full resolution."""
    expect(page.locator("#viewer-title")).to_contain_text(f"Page {index + 1} of 3 \u00b7 report.pdf")
    expect(image := page.locator("#viewer-stage > img")).to_have_js_property("naturalWidth", PAGE_SIZE[0])
    assert np.median(read_pixels(image)[::50, ::50]) == pytest.approx(GREYS[index], abs=2)
    assert page.locator("#viewer-stage .box.found").count() == (index == 1)


def check_visible(page, box):
    visible = measure_visible_box(page)
    assert (visible[:2] <= np.add(box[:2], 3)).all()
    assert (visible[2:] >= np.subtract(box[2:], 3)).all()


def operate_card(user, result):
    """Operate each control that a live card and a trace share."""
    page, (x0, y0, x1, y1) = user.page, result.boxes["disc"]
    assert page.inner_text(".question-line p") == "report.pdf"
    assert page.inner_text(".evidence figcaption p").startswith("Page 2 of 3")
    assert np.median(read_pixels(page.locator(".evidence .picture img"))[::50]) == pytest.approx(120, abs=2)

    user.press(".zoom-button")
    check_viewer_page(page, 1)
    check_visible(page, result.boxes["disc"])
    outline = page.locator("#viewer-stage .box")
    assert measure_box(outline, PAGE_SIZE) == pytest.approx(result.boxes["disc"], abs=2)
    assert outline.bounding_box()["height"] > 200
    download = user.download("#viewer-save")
    assert download.suggested_filename == "report-page-2-disc.jpg"
    assert abs(read_download(download) - read_media(REPORT_BYTES)[1].to_pil((x0, y0, x1, y1))).mean() < 2
    for selector, scale in [("#viewer-actual", 1), ("#viewer-in", 1.5), ("#viewer-out", 1)]:
        user.press(selector)
        assert measure_scale(page) == pytest.approx(scale, abs=0.01)
    user.press("#viewer-fit")
    check_visible(page, (0, 0, *PAGE_SIZE))
    user.press("#viewer-close")
    expect(page.locator("#viewer")).to_be_hidden()

    user.press(".enlarge")
    user.press("#viewer-next")
    check_viewer_page(page, 2)
    saved = read_download(user.download("#viewer-save"))
    assert (saved.shape[1::-1], saved[0, 0, 0]) == (PAGE_SIZE, pytest.approx(GREYS[2], abs=2))
    user.press("#viewer-previous")
    check_viewer_page(page, 1)
    user.select("#viewer-place", "Page 1 of 3")
    check_viewer_page(page, 0)
    user.press("#viewer-close")

    user.press("summary")
    user.press(".step")  # This is a whole page, so its thumbnail is reduced.
    check_viewer_page(page, int(result.trace[0].place))
    assert page.locator("#viewer-frame").bounding_box()["height"] > 250
    user.press("#viewer-close")


@pytest.mark.parametrize(
    ("device", "page"),
    [("mouse", DESKTOP), ("keyboard", DESKTOP), ("touch", PHONE)],
    indirect=["page"],
    ids=["mouse", "keyboard", "touch"],
)
def test_every_control_of_live_page(page, device, reasoner, result):
    user = User(page, device)
    example = {"files": [{"filename": "lake.png", "file_data": SMALL_BASE64}], "text": "What?"}
    page.route("**/page/example", lambda route: route.fulfill(json=example))  # The real one is slow to draw.
    user.press("#example")
    expect(page.locator("#names")).to_have_text("lake.png")
    with page.expect_file_chooser() as chooser:
        user.press("#choose")
    chooser.value.set_files(REPORT)
    expect(page.locator("#summary")).to_have_text("3 pages")
    user.press("#thumbnails button")
    expect(page.locator("#viewer-title")).to_have_text("Page 1 of 3 \u00b7 report.pdf")
    user.press("#viewer-close")

    user.press("[value=find]")
    expect(page.locator("#ask")).to_have_text("Find")
    user.press("[value=ask]")
    user.select("#mode", "Direct")
    expect(page.locator("#effort")).to_be_hidden()
    user.select("#mode", "Auto")
    user.select("#effort", "High")
    user.select("#latency-budget", "30 s")
    page.fill("#question", QUESTION)
    reasoner.gate.clear()
    user.press("#ask")
    user.press("text=Stop")
    reasoner.gate.set()
    page.wait_for_timeout(400)  # An earlier tap at the same point would be half of a double tap.
    user.press("text='Try again'")
    expect(page.locator(".answer-line .answer")).to_have_text(result.answer)
    assert (reasoner.calls[-1]["effort"], reasoner.calls[-1]["latency_budget"]) == ("high", 30)
    expect(page.locator("article footer")).to_contain_text("high effort \u00b7 stopped")

    operate_card(user, result)
    assert user.download("text=Save as a trace").suggested_filename == "report-what-colour-is-the-disc.html"
    wait_for_answer(page, "Describe this.", SMALL)
    user.press("text='Remove'")
    expect(page.locator("article h2")).to_have_text([QUESTION])
    page.once("dialog", lambda dialog: dialog.accept())
    user.press("#clear")
    expect(page.locator("#welcome")).to_be_visible()
    assert (page.locator("article").count(), count_stored_records(page)) == (0, [0, 0])
    assert user.seen_kinds == user.operated_kinds


@pytest.mark.parametrize(
    ("device", "page"),
    [("mouse", DESKTOP), ("keyboard", DESKTOP), ("touch", LANDSCAPE_PHONE)],
    indirect=["page"],
    ids=["mouse", "keyboard", "touch"],
)
def test_every_control_of_trace(page, device, result, tmp_path):
    (path := tmp_path / "report.pdf").write_bytes(REPORT_BYTES)
    open_trace(page, html := trace_page(result, path), tmp_path)
    assert (page.title(), str(tmp_path) in html) == (f"{QUESTION} \u00b7 report.pdf", False)
    operate_card(user := User(page, device), result)
    assert user.seen_kinds == user.operated_kinds


@pytest.mark.parametrize("page", [DESKTOP | {"has_touch": True}], indirect=True, ids=["touchscreen"])
def test_gestures_and_keys_zoom_and_pan(page, result, tmp_path):
    def get_point(x, y):
        """Return the picture's pixel under a point of the screen."""
        image = page.locator("#viewer-stage > img").bounding_box()
        return np.array([x - image["x"], y - image["y"]]) / measure_scale(page)

    def send_touches(kind, *x_coordinates):
        points = [{"x": x, "y": 300, "id": index} for index, x in enumerate(x_coordinates)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    open_trace(page, trace_page(result, REPORT_BYTES, ["report.pdf"]), tmp_path)
    page.dblclick(".enlarge", position={"x": 5, "y": 5})
    check_visible(page, (0, 0, *PAGE_SIZE))
    page.keyboard.press("1")
    point = get_point(500, 300)
    page.mouse.move(500, 300)
    page.mouse.wheel(0, -100)
    expect(page.locator("#viewer-scale")).to_have_text("150%")
    assert get_point(500, 300) == pytest.approx(point, abs=2)
    page.mouse.down()
    page.mouse.move(400, 200, steps=2)
    page.mouse.up()
    assert get_point(400, 200) == pytest.approx(point, abs=3)

    point, session = get_point(600, 300), page.context.new_cdp_session(page)
    for arguments in [("touchStart", 550, 650), ("touchMove", 500, 700), ("touchEnd",)]:
        send_touches(*arguments)
    expect(page.locator("#viewer-scale")).to_have_text("300%")
    assert get_point(600, 300) == pytest.approx(point, abs=3)
    page.mouse.dblclick(600, 300)
    expect(page.locator("#viewer-scale")).to_have_text("675%")

    scroll_top = page.evaluate("document.getElementById('viewer-frame').scrollTop")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#viewer-frame")).not_to_have_js_property("scrollTop", scroll_top)
    for key, index in [("PageDown", 2), ("PageDown", 2), ("ArrowLeft", 1)]:
        page.keyboard.press(key)
        check_viewer_page(page, index)
    page.mouse.click(3, 3)
    expect(page.locator("#viewer")).to_be_hidden()


def test_candidate_is_saved_at_full_resolution(page, result, tmp_path):
    image, box = photo(30, 20).resize(PAGE_SIZE), (300, 100, 1400, 900)
    node = replace(result.trace[0], state=box, place=0, attention=None)
    open_trace(
        page, trace_page(replace(result, place=0, found_in={"disc": 0}, trace=[node]), image), tmp_path
    )
    page.click("summary")
    page.click(".step")
    assert measure_box(page.locator("#viewer-stage .candidate"), PAGE_SIZE) == pytest.approx(box, abs=2)
    assert abs(read_download(User(page, "mouse").download("#viewer-save")) - image.crop(box)).mean() < 2


def count_stored_records(page):
    stores = (
        "['answers', 'inputs'].map((_, index) => runTransaction('readonly', (...all) => all[index].count()))"
    )
    return page.evaluate(f"Promise.all({stores})")


def test_answers_survive_reload_and_save_as_traces(page, reasoner, tmp_path):
    wait_for_answer(page, f"{QUESTION} {INJECTION}", REPORT)
    wait_for_answer(page, "Describe this.", SMALL)
    assert len(reasoner.calls) == 2
    page.evaluate("""async () => {
        const answer = await loadAnswer((await listAnswerIds()).at(-1));
        const input = await loadInput(answer.inputId);
        for (let index = 0; index < 9; index++)
            await storeAnswer({ ...answer, id: answer.id + index }, input);
    }""")
    assert count_stored_records(page) == [11, 2]

    page.reload()
    expect(page.locator("article h2")).to_have_text(["Describe this."] * 10)
    expect(page.locator("#names")).to_have_text("small.png")
    page.click("#earlier")
    expect(card := page.locator("article").nth(10)).to_be_focused()
    card.locator(".enlarge").click()
    check_viewer_page(page, 1)
    page.keyboard.press("Escape")
    html = Path(User(page, "mouse").download("article:last-child >> text=Save as").path()).read_text("utf-8")
    card.get_by_text("Remove").dblclick()
    expect(page.locator("article")).to_have_count(10)
    assert (count_stored_records(page), len(reasoner.calls)) == ([10, 1], 2)

    open_trace(page, html, tmp_path)
    assert page.inner_text("article h2") == f"{QUESTION} {INJECTION}"
    page.click(".enlarge")
    page.click("#viewer-next")
    check_viewer_page(page, 2)


def test_card_works_without_storage_or_server(page, reasoner, tmp_path):
    page.evaluate("() => { IDBObjectStore.prototype.put = function () { this.transaction.abort(); }; }")
    card = wait_for_answer(page, QUESTION, REPORT)
    expect(card.get_by_role("alert")).to_contain_text("a reload loses this answer")
    page.route("**/page/preview", lambda route: route.abort())
    card.locator(".enlarge").click()
    expect(page.locator("#viewer-status")).to_contain_text("The server cannot be reached")
    page.keyboard.press("Escape")
    html = Path(User(page, "mouse").download("text='Save as a trace'").path()).read_text("utf-8")
    expect(card.get_by_role("alert")).to_contain_text("saved without its full-resolution pictures")
    open_trace(page, html, tmp_path)
    page.click(".enlarge")
    expect(page.locator("#viewer-status")).to_have_text("This copy has 93% of the original resolution.")


def test_repeated_or_invalid_submission_starts_no_search(page, reasoner):
    page.set_input_files("#file", SMALL)
    for blank in ("", "  ", "\u200b"):
        submit_question(page, blank)
        expect(page.get_by_role("alert")).to_have_text("Type a question first.")
    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Hello"})
    expect(page.get_by_role("alert")).to_contain_text("Still selected: small.png.")

    reasoner.gate.clear()
    page.fill("#question", "Describe this.")
    page.dblclick("#ask")
    page.press("#question", "Enter")
    reasoner.gate.set()
    expect(page.locator(".answer-line")).to_have_count(1)
    assert (page.locator("article .question-line p").all_inner_texts(), len(reasoner.calls)) == (
        ["small.png"],
        1,
    )

    submit_question(page, "a" * 100_001)
    expect(page.locator("article .error")).to_contain_text("100000")
    assert page.locator("article").first.locator("button").all_inner_texts() == ["Remove"]


def test_video_matches_are_in_time_order(page, reasoner, tmp_path):
    reasoner.matches = [
        Match((0, 0, 40, 30), confidence, time, (time - 0.5, time + 0.5))
        for confidence, time in [(0.99, 6.5), (0.8, 1.5), (0.7, 3.5)]
    ]
    page.get_by_label("Find all").check()
    card = wait_for_answer(page, "disc", grey_clip(tmp_path / "clip.mp4"))
    assert card.locator(".label").all_inner_texts() == ["#1", "#2", "#3"]
    assert "confident" not in card.inner_text()
    for selector in (".picture img", ".crops img"):  # A frame's grey level is 30 times its second.
        greys = [read_pixels(image).mean() for image in card.locator(selector).all()]
        assert greys == pytest.approx([30, 90, 180], abs=4)
    card.locator(".zoom-button").last.click()
    for key, time, grey in [("0", 6.5, 180), ("PageDown", 7, 210)]:
        page.keyboard.press(key)
        expect(image := page.get_by_alt_text(f"{time:.1f} s \u00b7 clip.mp4")).to_be_visible()
        assert read_pixels(image).mean() == pytest.approx(grey, abs=4)


def test_video_answer_shows_its_frames(page, tmp_path):
    clip = build_footage([build_visit("red", 3, 6), build_visit("red", 12, 15)], seconds=20).draw()
    for question, expected_times, has_disc in [
        ("When does the red disc appear?", [3, 12], True),
        ("What is happening at 9 seconds?", [9], False),
    ]:
        open_trace(page, trace_page(build_reasoner(DiscBackend()).ask(clip, question), clip), tmp_path)
        figures = page.locator("figure:has(.enlarge)").all()
        times = [float(figure.locator("p").inner_text().split()[3]) for figure in figures]
        assert times == pytest.approx(expected_times, abs=0.3)
        for figure in figures:
            red, _, blue = read_pixels(figure.locator("img"))[50, 110]
            assert (red - blue > 128) == has_disc


@pytest.mark.parametrize("page", [PHONE], indirect=True, ids=["phone"])
def test_large_text_keeps_controls_on_screen(page, reasoner):
    def list_overflowing(selector):
        script = "all => all.filter(each => each.getBoundingClientRect().right > screen.width).map(String)"
        return page.locator(selector).evaluate_all(script)

    page.context.new_cdp_session(page).send("Page.setFontSizes", {"fontSizes": {"standard": 32}})
    wait_for_answer(page, QUESTION, REPORT)
    assert page.evaluate("getComputedStyle(document.body).fontSize") == "32px"
    page.tap("summary")
    page.tap(".step")
    for device in (PHONE, LANDSCAPE_PHONE):
        page.set_viewport_size(device["viewport"])
        assert list_overflowing("button, select, input") == []
        assert page.locator("#viewer-frame").bounding_box()["height"] > 180
        page.locator("#viewer-actual").scroll_into_view_if_needed()
        expect(page.locator("#viewer-close")).to_be_in_viewport(ratio=1)
    page.set_viewport_size(PHONE["viewport"])
    assert page.evaluate("getComputedStyle(document.body).fontSize") == "32px"


def test_time_limit_is_reported(page, result, tmp_path):
    limited = replace(result, stop_reason="latency_budget", confidence=0.75)
    open_trace(page, trace_page(limited, REPORT_BYTES), tmp_path)
    assert page.inner_text("article .note").startswith("The search reached its time limit")
    assert page.inner_text(".confidence") == "Score 0.75"


def test_effort_and_latency_budget_default_to_server_settings():
    (reasoner := ControlledReasoner()).gate.set()
    body = {"files": [{"file_data": SMALL_BASE64}], "text": "Describe this."}
    with run_server(reasoner, effort="low", latency_budget=600) as url:
        for fields in ({}, {"mode": "direct"}):
            assert '"contents"' in send_request(url, body | fields, "/page/ask")[1]
    assert [(call["effort"], call["latency_budget"]) for call in reasoner.calls] == [
        ("low", 600),
        ("low", None),
    ]


def test_fields_show_printed_text_and_review_reason(page, result, tmp_path):
    fields = {
        "total": FieldValue(1250, 0.9, text="1.250 EUR"),
        "date": FieldValue("2026-04-03", 0.4, needs_review=True, review_reason=INJECTION),
        "note": FieldValue(None, 0.8),
    }
    open_trace(
        page,
        trace_page(replace(result, fields=fields, answer="{}", missing=["note"]), REPORT_BYTES),
        tmp_path,
    )
    assert page.inner_text(".answer") == "1 of 3 fields needs review"
    assert [
        row.locator("> :not(.confidence)").all_inner_texts() for row in page.locator(".fields dd").all()
    ] == [
        ["1250", "printed as \u201c1.250 EUR\u201d"],
        ["2026-04-03", f"Needs review: {INJECTION}"],
        ["No value"],
    ]


@pytest.mark.parametrize(
    ("place", "missing", "expected"), [(2, [], [2]), (0, [], [0, 1, 2]), (2, ["disc"], [0, 1, 2])]
)
def test_answer_without_box_shows_its_page(result, place, missing, expected):
    unboxed = replace(result, boxes={}, found_in={}, trace=[], place=place, missing=missing)
    pictures = contents.build_contents(unboxed, read_media(REPORT_BYTES))["pictures"]
    assert [picture["place"] for picture in pictures] == expected


def test_trace_omits_pages_that_it_does_not_show(result):
    trace = contents.build_trace_contents(replace(result, trace=[]), read_media(REPORT_BYTES), [])
    pictures = trace["pictures"] + trace["searched_pictures"] + trace["source_pictures"]
    assert {picture["place"] for picture in pictures} == {1}


def test_trace_limits_its_pages_and_pixels():
    media = read_media(pdf([""] * 100, size=(360, 240)))
    positions = contents.list_trace_positions([50, 3, *range(100)])
    assert positions == [50, 3, 0, 1, 2, *range(4, 23)]
    pictures = contents.serialize_source_pictures(media, positions[:3], max_pixels=3_100_000)
    assert [picture["scale"] for picture in pictures] == [1, 1, 1400 / 1500]


@pytest.mark.parametrize(
    "fields", [{"place": -1}, {"place": 0.5}, {"trace_places": [0, 1]}, {"trace_places": []}]
)
def test_invalid_place_is_rejected(server, fields):
    body = {"files": [{"file_data": SMALL_BASE64}], **fields}
    assert send_request(server[1], body, "/page/preview")[0] == 400
