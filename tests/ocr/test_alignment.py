"""Rows, ranking, and locating an answer in a page's text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.media import TextLine
from vabs_fast.ocr import PageText, compute_bm25, locate_span


def build_page(*texts):
    return PageText.from_lines(
        TextLine(text, (0, 30 * index, 10 * len(text), 30 * index + 20)) for index, text in enumerate(texts)
    )


@pytest.mark.parametrize(
    ("answer", "printed", "is_superstring"),
    [
        ("06/05/2018.", "06/05/2018", False),
        ("AB", "ABC-1234", True),
        ("quay suply", "Quay Supply", False),
        ("Supply Ltd of Leeds", "Supply Ltd of Leeds", False),
        ("\u4e1c\u4eac", "\u4e1c\u4eac", False),
    ],
)
def test_span_has_the_printed_words(answer, printed, is_superstring):
    page = build_page(
        "Date:06/05/2018", "Plate ABC-1234", "Quay Supply Ltd", "of Leeds", "\u5728\u4e1c\u4eac\u90fd"
    )
    span = locate_span(answer, page)
    assert (span.text, span.is_superstring) == (printed, is_superstring)


@pytest.mark.parametrize("answer", ["", "...", "elephant", "word " * 100])
def test_unrelated_text_has_no_span(answer):
    assert locate_span(answer, build_page("Total 12.50")) is None


def test_region_selects_among_equal_spans():
    page = build_page("Subtotal 12.50", "Total 12.50")
    assert locate_span("12.50", page, (0, 30, 200, 50)).lines[0].text == "Total 12.50"


@given(st.lists(st.text("abc123", min_size=1, max_size=6), min_size=1, max_size=12), st.data())
def test_any_run_of_words_is_located_exactly(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    text = " ".join(words[start : data.draw(st.integers(start + 1, len(words)))])
    span = locate_span(text, build_page(" ".join(words[:5]), " ".join(words[5:]) or "."))
    assert (span.text, span.similarity) == (text, 1)


@given(st.permutations([(row, column) for row in range(3) for column in range(4)]))
def test_skewed_table_is_grouped_into_rows(cells):
    boxes = {(r, c): (100 * c, 40 * r + 6 * c, 100 * c + 80, 40 * r + 6 * c + 20) for r, c in cells}
    page = PageText.from_lines(TextLine(f"{r}{c}", box) for (r, c), box in boxes.items())
    assert page.text == "00 01 02 03\n10 11 12 13\n20 21 22 23"


def test_phrase_outranks_its_separate_words():
    texts = ["A fee is due."] * 20 + ["It is late, and the date has a fee.", "Late fees: 5", "No match."]
    *_, separate, phrase, unrelated = scores = compute_bm25(texts, "What is the late fee?")
    assert phrase > separate > scores[0] > unrelated == 0
