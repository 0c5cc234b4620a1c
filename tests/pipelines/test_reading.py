"""The default mode on text, with real OCR and a scripted model that copies from its prompt."""

import re

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.scripted import AttentionBackend, build_generation, build_reasoner, contains_centre
from vabs_fast.backends.base import View
from vabs_fast.media import TextLine, read_image
from vabs_fast.media.geometry import rotate_box
from vabs_fast.media.picture import DecodedPicture
from vabs_fast.ocr import recognizer
from vabs_fast.pipelines.document.sections import is_page
from vabs_fast.scoring.calibration.policy import load_default_policy

QUESTION = "What is the door code?"
FILLER = "Quick brown foxes jump"


class CopyingBackend(AttentionBackend):
    """It reads the code only from the prompt's text, and drops its last digit."""

    def __init__(self):
        super().__init__({})

    def generate_reply(self, prompt, params):
        self.asked.append(prompt)
        text = " ".join(part for part in prompt.parts if isinstance(part, str))
        if "document says" in text:
            return build_generation(["Yes"], -0.1, params)
        match = re.search(r"code:? (\d+)", text)
        return (
            build_generation([match[1][:-1]], -0.18, params)
            if match
            else build_generation(["10"], -5, params)
        )


class LayeredPage(DecodedPicture):
    """A page with a complete text layer, which needs no OCR."""

    has_complete_text = True
    text = text_lines = None

    @classmethod
    def from_texts(cls, *texts):
        page = cls(read_image(Image.new("RGB", (900, 1200), "white")).pixels, repr(texts).encode())
        page.text = "\n".join(texts)
        page.text_lines = tuple(
            TextLine(text, (50, 12 * n, 850, 12 * n + 10)) for n, text in enumerate(texts)
        )
        return page


def draw_page(height=760, code_y=None):
    """Return a scan of running text, with the code's line near `code_y`, and that line's box."""
    page, box = Image.new("RGB", (620, height), "white"), None
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(20)
    for y in range(40, height - 40, 60):
        is_code = code_y is not None and y <= code_y < y + 60
        draw.text((60, y), text := "Door code: 47215" if is_code else FILLER, "black", font)
        box = draw.textbbox((60, y), text, font) if is_code else box
    return page, box


def ask(media, question=QUESTION, backend=None, **options):
    return build_reasoner(backend or CopyingBackend()).ask(media, question, **options)


@pytest.mark.parametrize("quarter_turns", [0, 1, 2])
def test_answer_is_completed_and_boxed_in_the_files_own_pixels(quarter_turns):
    page, box = draw_page(code_y=400)
    result = ask(page.rotate(90 * quarter_turns, expand=True))
    assert (result.answer, result.stop_reason, result.missing) == ("47215", "confident", [])
    (x0, y0, x1, y1) = evidence = result.boxes["door code"]
    assert contains_centre(evidence, rotate_box(box, quarter_turns, page.size))
    assert (x1 - x0) * (y1 - y0) < 25_000


def test_long_page_is_read_only_until_the_passage_is_found(monkeypatch):
    regions, recognize_text = [], recognizer.recognize_text
    monkeypatch.setattr(
        recognizer, "recognize_text", lambda *args: regions.append(args[1]) or recognize_text(*args)
    )
    page, box = draw_page(9000, code_y=1500)
    result = ask(page)
    assert (result.answer, contains_centre(result.boxes["door code"], box)) == ("47215", True)
    assert max(region[3] for region in regions) < 4500


def test_best_of_many_pages_is_shown_with_a_bounded_excerpt():
    pages = [LayeredPage.from_texts(*[f"The door of room {n} has a colour."] * 90) for n in range(30)]
    pages[17] = LayeredPage.from_texts(*[FILLER] * 60, "Door code: 47215", *[FILLER] * 30)
    result = ask(pages, backend=(backend := CopyingBackend()))
    assert (result.answer, result.found_in, result.place) == ("47215", {"door code": 17}, 17)
    view, excerpt, _ = backend.asked[0].parts
    assert (view, len(excerpt) < 2000) == (View.of(pages[17]), True)


def test_scan_is_read_even_if_a_text_layer_has_the_questions_words():
    cover = LayeredPage.from_texts("The door code is on the attached sheet.")
    result = ask([cover, draw_page(code_y=400)[0]])
    assert (result.answer, result.found_in) == ("47215", {"door code": 1})


@pytest.mark.parametrize(
    ("reference", "answer", "index"), [("on page 2", "2222", 1), ("on the last page", "3333", 2)]
)
def test_named_page_is_the_only_one_read(reference, answer, index):
    pages = [LayeredPage.from_texts(f"Door code: {digit * 4}") for digit in "123"]
    result = ask(pages, f"What is the door code {reference}?")
    assert (result.answer, result.place) == (answer, index)


def test_comparison_shows_both_images():
    pages = [LayeredPage.from_texts(f"Door code: {digit * 4}") for digit in "12"]
    ask(pages, "Is the second image brighter than the first?", backend := CopyingBackend())
    assert {part.picture for part in backend.asked[0].parts if isinstance(part, View)} == set(pages)


def test_printed_words_answer_a_presence_question_with_their_location():
    pages = [LayeredPage.from_texts(FILLER), LayeredPage.from_texts(FILLER, "Alarm code: 88")]
    result = ask(pages, "Is there an alarm code?")
    assert (result.answer, list(result.found_in.values())) == ("Yes", [1])
    assert ask(pages, "Is there a price list?", options=["Yes", "No"]).answer == "No"


def test_page_without_the_answer_reports_the_target_missing():
    result = ask(LayeredPage.from_texts(FILLER))
    assert (result.missing, result.boxes, result.stop_reason) == (["door code"], {}, "exhausted")


def test_confidence_is_fitted_only_with_the_models_own_policy():
    reasoner, page = build_reasoner(CopyingBackend()), LayeredPage.from_texts("Door code: 47215")
    assert not reasoner.ask(page, QUESTION).is_confidence_fitted
    reasoner._policy = load_default_policy()
    assert reasoner.ask(page, QUESTION).is_confidence_fitted


def test_plain_shape_is_not_a_page():
    image = Image.new("RGB", (1500, 1000), "grey")
    ImageDraw.Draw(image).rectangle((1040, 620, 1165, 745), "red")
    assert not is_page(read_image(image))


def test_question_in_another_language_needs_no_target():
    assert ask(LayeredPage.from_texts(FILLER, "Türcode 47215"), "Wie lautet der Türcode?").answer == "47215"


def test_code_that_a_crop_cuts_in_a_photo_is_read_whole():
    class PlateBackend(AttentionBackend):
        """It reads the characters that are inside a crop, and is certain of them."""

        def generate_reply(self, prompt, params):
            self.asked.append(prompt)
            x0, _, x1, _ = prompt.parts[0].box
            if x1 - x0 > 1200 or not self.shown(prompt.parts[0], "plate", 0):
                return build_generation(["unclear"], -1, params)
            return build_generation(["KLM" if x1 < right else "KLM 4821"], -0.01, params)

    photo, font = (
        Image.effect_noise((50, 30), 60).resize((2000, 1200)).convert("RGB"),
        ImageFont.load_default(110),
    )
    draw = ImageDraw.Draw(photo)
    draw.rectangle((820, 480, 1440, 660), "white")
    draw.text((860, 500), "KLM 4821", "black", font)
    right = draw.textbbox((860, 500), "KLM 4821", font)[2]
    backend = PlateBackend({"plate": (800, 540, 940, 600)})
    result = ask(photo, "What is on the plate?", backend)
    assert any(1000 < prompt.parts[0].box[2] < right for prompt in backend.asked), (
        "The first crop must cut it."
    )
    assert (result.answer, result.boxes["plate"][2] >= right) == ("KLM 4821", True)


def test_labelled_values_of_several_images_name_their_image():
    pages = [LayeredPage.from_texts(f"Door code: {digit * 4}") for digit in "12"]
    ask(pages, backend=(backend := CopyingBackend()))
    text = "".join(part for part in backend.asked[0].parts if isinstance(part, str))
    assert re.findall(r"(\d): Door code: (\d+)", text) == [("1", "1111"), ("2", "2222")]
