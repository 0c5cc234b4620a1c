"""Both pages in headless Chromium, driven as a user would."""

import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import (
    DESKTOP,
    INJECTION,
    PHONE,
    check_accessible,
    create_file,
    measure_box,
    open_trace,
    read_pixels,
    submit_question,
    wait_for_answer,
)
from tests.support.disc_reader import SCHEMA, DiscReader, disc_scene
from tests.support.puzzle_eyes import Eyes
from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from tests.support.scripted_agent import ScriptedAgentBackend, crop, grey_clip
from tests.support.scripted_search import IMAGE, Scripted, sees_the_van
from tests.support.serving import run_server, send_request
from tests.support.sudoku_reader import GIVENS, Reader
from vabs_fast import Config, InputError, Match, Reasoner, trace_page
from vabs_fast.agent.wire import Call
from vabs_fast.evaluate.generators.maps import Lake
from vabs_fast.evaluate.generators.sudokus import Sheet
from vabs_fast.media import read_image

VAN = (1600, 700, 1710, 810)
COLOUR = "What colour is the van? (A) red (B) white"

pytestmark = pytest.mark.xdist_group("browser")

STREET = create_file(photo(240, 160).resize((2400, 1600)), "street.jpg")
SMALL, OTHER = create_file(photo(60, 40), "small.png"), create_file(photo(30, 50, 1), "other.png")


@pytest.fixture(scope="module")
def model():
    return AttentionBackend({"van": VAN})


@pytest.fixture(scope="module")
def url(model):
    with run_server(build_reasoner(model), max_body_bytes=4 << 20) as url:
        yield url


@pytest.fixture
def live_page(page, url):
    page.goto(url)
    return page


def dispatch_transfer(page, kind, files, text=""):
    """Dispatch a drop or paste event, and return False if the page prevented its default action."""
    script = """([kind, files, text]) => {
        const data = new DataTransfer(), options = { bubbles: true, cancelable: true };
        for (const [name, bytes] of files) data.items.add(new File([Uint8Array.from(bytes)], name));
        if (text) data.setData("text/plain", text);
        const event = kind === "drop" ? new DragEvent(kind, { dataTransfer: data, ...options })
            : new ClipboardEvent(kind, { clipboardData: data, ...options });
        return document.getElementById("question").dispatchEvent(event);
    }"""
    return page.evaluate(script, [kind, [[file["name"], list(file["buffer"])] for file in files], text])


def check_evidence(card, result, picture):
    x0, y0, x1, y1 = box = result.boxes["van"]
    assert card.locator(".box.found").all_inner_texts() == ["van"]
    assert measure_box(card.locator(".box.found"), picture.size) == pytest.approx(box, abs=2)
    shown = read_pixels(card.locator(".crops img"))
    assert shown.shape == (y1 - y0, x1 - x0, 3)
    assert abs(shown - picture.pixels[y0:y1, x0:x1].numpy()).mean() < 2


def test_live_page_shows_box_and_full_resolution_crop(live_page, model):
    result = build_reasoner(model).ask(STREET["buffer"], COLOUR)
    card = wait_for_answer(live_page, COLOUR, STREET)
    assert [card.locator(part).inner_text() for part in ("h2", ".answer", ".confidence")] == [
        "What colour is the van?",
        "white",
        f"Score {result.confidence:.2f}",  # The scripted model has no fitted policy.
    ]
    assert [text.split() for text in card.locator("li").all_inner_texts()] == [
        ["A.", "red", "1%"],
        ["B.", "white", "99%"],
    ]
    check_evidence(card, result, read_image(STREET["buffer"]))
    for part in (".answer", ".box.found", ".crops img"):
        expect(card.locator(part)).to_be_in_viewport()
    expect(card.locator(".step").first).to_be_hidden()


@pytest.mark.parametrize(("page", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")], indirect=["page"])
def test_keyboard_navigation_and_accessibility(live_page, scheme):
    def focus_by_tab(selector):
        for _ in range(12):
            live_page.keyboard.press("Tab")
            if live_page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    live_page.emulate_media(color_scheme=scheme)
    live_page.on("filechooser", lambda chooser: chooser.set_files(STREET))
    check_accessible(live_page)
    focus_by_tab("#choose")
    live_page.keyboard.press("Enter")
    expect(live_page.locator("#question")).to_be_focused()
    live_page.keyboard.insert_text(COLOUR)
    live_page.keyboard.press("Enter")
    expect(live_page.locator("#announcement")).to_have_text("white")
    focus_by_tab(".zoom-button")
    live_page.keyboard.press("Enter")
    check_accessible(live_page)
    live_page.keyboard.press("Escape")
    focus_by_tab("summary")
    live_page.keyboard.press("Enter")
    focus_by_tab(".level:last-child .step")
    expect(live_page.locator(".panel")).to_contain_text("Peak 1")
    check_accessible(live_page)


def test_answers_persist_with_their_warnings(page, model):
    with run_server(build_reasoner(model), config=Config(max_new_tokens=3)) as url:
        page.goto(url)
        wait_for_answer(page, "What is written on the van?", STREET)
        wait_for_answer(page, f"What colour is the dog? (A) {INJECTION} (B) white")
    newer, older = page.locator("article").all()
    assert [card.locator(".answer").inner_text() for card in (older, newer)] == ["472", "Not found: dog"]
    assert newer.locator(".guess").inner_text() == f"The model's answer without it: {INJECTION}"
    assert older.locator(".note").inner_text().startswith("The answer was cut short")
    assert newer.locator(".box.found, .confidence").count() == 0


def test_running_search_shows_progress_and_can_be_stopped(page):
    release = threading.Event()
    model = Scripted(sees_the_van, lambda box: [0.25 * release.wait(), 0.75])
    with run_server(Reasoner(model), mode="search", config=Config(depth=1)) as url:
        try:
            page.goto(url)
            submit_question(page, "Which? (A) no (B) yes", SMALL)
            expect(page.locator(".progress [role=status]")).to_have_text("Answering")
            expect(page.locator(".clock")).not_to_have_text("0 s")
            assert page.locator(".box.candidate").count() == 4
            page.get_by_text("Stop").dblclick(delay=50)  # "Try again" appears under the second click.
            expect(page.locator("article .note")).to_have_text("Stopped.")
            expect(page.locator("article")).to_be_focused()
        finally:
            release.set()
        page.get_by_text("Try again").click()
        expect(page.locator(".answer")).to_have_text("yes")
        assert 'vabs_requests_total{status="499"} 1' in send_request(url, path="/metrics")[1]


def test_example_fills_the_form(live_page):
    live_page.click("#example")
    expect(live_page.locator("#summary")).to_contain_text("6000")
    assert "sailboat" in live_page.input_value("#question")


def test_invalid_file_is_rejected_on_selection(live_page):
    submit_question(live_page, "What?")
    expect(live_page.get_by_role("alert")).to_contain_text("Choose a photo")
    text = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Hello"}
    for files, message in [
        ([SMALL, text], "Cannot read notes.txt: "),
        ([text], "Choose a photo, a PDF or a video, and export any other document as a PDF."),
        ([text | {"name": "clip.mp4"}], "Cannot read clip.mp4: it is not a video"),
        ([text | {"buffer": bytes(3_300_000)}], "notes.txt is 3.1 MB, and this server takes 3 MB. Choose"),
    ]:
        live_page.set_input_files("#file", files)
        expect(live_page.get_by_role("alert")).to_contain_text(message)
    submit_question(live_page, "What?")
    assert (live_page.locator("article").count(), live_page.locator("#thumbnails img").count()) == (0, 0)


def test_connection_errors_have_actionable_messages(page):
    with run_server(Reasoner(Scripted(sees_the_van)), mode="direct") as url:
        page.goto(url)
        wait_for_answer(page, COLOUR, SMALL)
    failure = page.locator("article .error")
    submit_question(page, COLOUR)
    expect(failure).to_contain_text("The server cannot be reached. Check that vabs serve is running")
    for status, message in [(502, "A proxy answered with status 502. Check"), (200, "The connection broke")]:
        page.route("**/page/ask", lambda route, _, status=status: route.fulfill(status=status, body="<html>"))
        page.get_by_text("Try again", exact=True).click()
        expect(failure).to_contain_text(message)


def test_api_key_prompt_keeps_selected_file(page):
    with run_server(Reasoner(Scripted(sees_the_van)), api_key="sesame", mode="direct") as url:
        page.goto(url)
        page.set_input_files("#file", SMALL)
        expect(page.get_by_role("alert")).to_contain_text("The API key is missing or wrong")
        page.fill("#key", "sesame")
        page.press("#key", "Tab")
        assert wait_for_answer(page, COLOUR).locator(".answer").inner_text() == "red"


def test_preview_matches_decoded_pixels(live_page):
    (exif := Image.Exif())[0x0112] = 6  # EXIF orientation 6 is a 90 degree rotation.
    white_on_clear = Image.new("RGBA", (60, 40), (255, 255, 255, 0))
    white_on_clear.paste("white", (8, 8, 40, 24))
    smooth = photo(6, 4).resize((60, 40))
    for file in (
        create_file(smooth, "a.webp", exif=exif),
        create_file(smooth, "a.tif"),
        create_file(white_on_clear, "a.png"),
    ):
        shown = read_pixels(wait_for_answer(live_page, "Describe this.", file).locator(".picture img"))
        assert abs(shown - read_image(file["buffer"]).pixels.numpy()).mean() < 3


def test_latest_selection_drop_or_paste_is_used(live_page):
    def check_selected_files(names, pictures):
        card = wait_for_answer(live_page, "Describe this.")
        assert card.locator(".question-line p").inner_text() == names
        assert [read_pixels(image).shape[1] for image in card.locator(".picture img").all()] == pictures

    live_page.set_input_files("#file", SMALL)
    dispatch_transfer(live_page, "drop", [OTHER])
    assert (
        live_page.input_value("#file") == ""
    )  # A browser reports no change if the same file is still in it.
    live_page.set_input_files("#file", SMALL)
    assert dispatch_transfer(live_page, "paste", [OTHER], "Cells from a spreadsheet")
    check_selected_files("small.png", [60])
    assert not dispatch_transfer(live_page, "paste", [OTHER])
    check_selected_files("other.png", [30])
    dispatch_transfer(live_page, "drop", [SMALL, OTHER])
    check_selected_files("small.png, other.png", [60, 30])


def test_live_page_accepts_pdf_and_video(page, tmp_path):
    pdf = create_file(photo(60, 40), "scan.pdf", save_all=True, append_images=[photo(50, 70)])
    model = ScriptedAgentBackend("I cannot give a box.")
    model.rate = lambda box, text: 5.0 if box[3] > 40 else -5.0
    with run_server(Reasoner(model), config=Config(frames=4, depth=1)) as url:
        page.goto(url)
        assert "Page 2" in wait_for_answer(page, "Where is the van?", pdf).locator(".evidence").inner_text()
        assert page.inner_text("#summary") == "2 pages"
        card = wait_for_answer(page, "Where is the van?", grey_clip(tmp_path / "clip.mp4"))
        assert page.inner_text("#summary").startswith("A video of 8.0 s")
        assert "The frame at" in card.locator(".evidence").inner_text()


def test_find_shows_each_box_and_video_span(page, tmp_path):
    reasoner, scene = build_reasoner(DiscReader()), create_file(disc_scene(), "discs.png", compress_level=1)
    matches = reasoner.find(scene["buffer"], "disc")
    with run_server(reasoner) as url:
        page.goto(url)
        page.get_by_label("Find all").check()
        card = wait_for_answer(page, "disc", scene)
        assert card.locator(".answer").inner_text() == "2 found"
        for box, match in zip(card.locator(".box.found").all(), matches, strict=True):
            assert measure_box(box, (900, 600)) == pytest.approx(match.box, abs=1)
        assert wait_for_answer(page, "elephant").locator(".answer").inner_text() == "Not found: elephant"
        reasoner.find = lambda *_, **__: [Match((0, 0, 40, 30), 0.9, 3.5, (2.0, 6.0))]
        card = wait_for_answer(page, "disc", grey_clip(tmp_path / "clip.mp4"))
    assert "2.0 s to 6.0 s \u00b7 Score 0.90" in card.locator(".crops").inner_text()
    assert read_pixels(card.locator(".crops img")).mean() == pytest.approx(90, abs=4)


def test_extraction_trace_lists_fields(page, tmp_path):
    result = build_reasoner(DiscReader()).ask(scene := disc_scene(), "Read this.", schema=SCHEMA)
    open_trace(page, trace_page(result, scene), tmp_path)
    assert page.locator(".fields dt, .fields b, .label").all_inner_texts() == ["disc", "red", "disc"]


def test_live_page_uses_selected_mode(page):
    with run_server(Reasoner(ScriptedAgentBackend(crop(1), "a van"))) as url:
        page.goto(url)
        page.select_option("#mode", "agent")
        card = wait_for_answer(page, "What?", SMALL)
    assert card.locator(".answer").inner_text() == "a van"
    assert (card.locator(".turn img").count(), card.locator(".box.found").count()) == (1, 1)


@pytest.mark.parametrize("page", [PHONE], ids=["phone"], indirect=True)
def test_trace_shows_evidence_and_highlights_each_step(page, tmp_path):
    picture = read_image(photo(100, 100).resize((1000, 1000)))
    result = Reasoner(Scripted(sees_the_van)).ask(picture, INJECTION, targets="van", depth=3, mode="search")
    open_trace(page, trace_page(result, picture), tmp_path)
    assert page.inner_text("article h2") == INJECTION
    check_evidence(page.locator("article"), result, picture)
    page.click("summary")
    assert page.locator(".step img").count() == len(result.trace) == 28
    assert page.locator(".best .title b").all_inner_texts() == ["Top-right"] * 3
    node, step = result.trace[-1], page.locator(".step").last
    assert step.locator(".score b").all_inner_texts() == [
        f"{x:.2f}" for x in (node.prior, node.observation, node.score)
    ]
    step.focus()
    for part in (step, page.locator(".panel .box")):
        expect(part).to_be_in_viewport(ratio=0.95)
    assert measure_box(page.locator(".panel .box"), picture.size) == pytest.approx(node.state, abs=2)
    page.keyboard.press("Enter")
    expect(page.locator("#viewer-notes .box")).to_be_in_viewport()
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#viewer")).to_be_hidden()


def test_heat_map_peaks_at_attended_cell(page, model, tmp_path):
    result = build_reasoner(model).ask(STREET["buffer"], COLOUR)
    open_trace(page, trace_page(result, STREET["buffer"]), tmp_path)
    read = "canvas => [...canvas.getContext('2d').getImageData(0, 0, 8, 8).data]"
    opacity = np.reshape(page.locator(".panel canvas").evaluate(read), (8, 8, 4))[:, :, 3]
    assert np.unravel_index(opacity.argmax(), (8, 8)) == (755 * 8 // 1600, 1655 * 8 // 2400)


def test_each_image_has_its_own_boxes(page, tmp_path):
    images, model = [IMAGE, photo(500, 400)], ScriptedAgentBackend()
    model.rate = lambda box, text: float((box == (0, 0, 500, 400)) == ("dog" in text))
    result = Reasoner(model).ask(images, "Which?", targets=[INJECTION, "dog"], depth=1, mode="search")
    open_trace(page, trace_page(result, images), tmp_path)
    assert [row.locator(".label").all_inner_texts() for row in page.locator(".evidence").all()] == [
        [INJECTION],
        ["dog"],
    ]
    assert measure_box(page.locator(".box.found").last, (500, 400)) == pytest.approx(
        result.boxes["dog"], abs=1
    )
    with pytest.raises(InputError, match="pass all the media"):
        trace_page(result, IMAGE)
    with pytest.raises(InputError, match="this one is"):
        trace_page(result, images[::-1])


def test_temporal_search_shows_frames_of_each_span(page, tmp_path):
    clip = grey_clip(tmp_path / "clip.mp4")
    config = Config(frames=8, depth=1)
    result = Reasoner(ScriptedAgentBackend()).ask(clip, "What?", targets="van", mode="search", config=config)
    open_trace(page, trace_page(result, clip), tmp_path)
    assert page.locator(".step img").count() == len(result.trace)
    assert page.inner_text("figcaption p").startswith(f"The frame at {result.place:.1f} s")
    page.click("summary")
    (second := page.locator(".step").nth(1)).hover()
    assert [half.mean() for half in np.split(read_pixels(second.locator("img")), 2)] == pytest.approx(
        [60, 90], abs=4
    )
    line, span = (page.locator(part).bounding_box() for part in (".panel .track", ".panel .track div"))
    seconds = [8 * x / line["width"] for x in (span["x"] - line["x"], span["width"])]
    assert seconds == pytest.approx([2.5, 1], abs=0.1)
    assert page.locator(".panel .box").count() == 1  # The search within the frame has a box, and no span.


def test_trace_shows_agent_turns(page, tmp_path):
    clip = grey_clip(tmp_path / "clip.mp4")
    model = ScriptedAgentBackend(
        Call(INJECTION, {}), crop(1), Call("FrameAt", {"time": 7}), INJECTION, thought=INJECTION
    )
    result = Reasoner(model).ask(clip, "What?", mode="agent", config=Config(frames=2))
    open_trace(page, trace_page(result, clip), tmp_path)
    page.locator("summary").first.click()
    assert page.locator(".thought, .reply").all_inner_texts() == [INJECTION] * 5
    assert page.locator(".call").all_inner_texts() == [turn.call for turn in result.turns[:3]]
    assert page.inner_text(".error").startswith("there is no tool '</script><img")
    assert page.locator(".turn figure").all_inner_texts() == [
        "Image 3 at 2.0 s, 96x72",
        "Image 4 at 7.0 s, 160x120",
    ]
    check_accessible(page)


@pytest.mark.parametrize(
    ("task", "mode", "page"),
    [("lake", "search", PHONE), ("jigsaw", "auto", DESKTOP), ("sudoku", "auto", PHONE)],
    indirect=["page"],
)
def test_puzzle_solution_is_shown_first(page, tmp_path, task, mode):
    boards = {"lake": Lake(("@__", "#__", "*__"), 40).draw(), "sudoku": Sheet(GIVENS).draw()}
    image = boards.get(task, photo(90, 90))
    reasoner = Reasoner(Reader() if task == "sudoku" else Eyes())
    result = reasoner.solve(task, image, mode=mode, grid=3 if task == "jigsaw" else None)
    open_trace(page, trace_page(result, image), tmp_path)
    assert page.inner_text(".answer") == result.text
    expect(page.get_by_alt_text("The solution")).to_be_in_viewport(ratio=1)
    assert page.locator(".step img").count() == len(result.trace)
    assert page.locator(".best").count() == result.trace[-1].depth


def test_notebook_html_escapes_text(page):
    result = Reasoner(Scripted(sees_the_van)).ask(IMAGE, "Which?", options=[INJECTION, "no"], targets="van")
    solution = Reasoner(Eyes()).solve("lake", Lake(("@__", "#__", "*__"), 40).draw())
    page.set_content(result._repr_html_() + solution._repr_html_())
    assert page.locator("b").all_inner_texts() == [INJECTION, "RDDL"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [384, 512]
