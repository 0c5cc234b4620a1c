"""Correcting an answer from the printed text."""

import pytest

from vabs_fast.media import TextLine
from vabs_fast.ocr import PageText
from vabs_fast.pipelines.steps.grounding import correct_answer, extract_value, locate_answer
from vabs_fast.scoring.answer import Answer

QUESTION = "What is the code on the label?"


def correct(text, printed, probability=0.6, **options):
    answer = Answer(text, probability=probability)
    page = PageText.from_lines([TextLine(printed, (0, 0, 300, 20), 0.95)])
    return correct_answer(answer, QUESTION, locate_answer(answer, QUESTION, page), **options).text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("AB 12.", "AB 12"),
        ("The code on the label is AB 12.", "AB 12"),
        ('The label reads "Keep dry", in red.', "Keep dry"),
        ("Policy on Confidential Information", "Policy on Confidential Information"),
    ],
)
def test_value_omits_the_repeated_question(text, value):
    assert extract_value(text, QUESTION) == value


@pytest.mark.parametrize(
    ("text", "printed", "expected"),
    [
        ("The code is ABC-1284.", "Lot ABC-1234", "The code is ABC-1234."),
        ("121.90.", "Total 121.90", "121.90"),
        ("Quay Ltd.", "Quay Ltd.", "Quay Ltd."),
        ("0009", "Order 0009035", "0009035"),
        ("Quay Suply", "From Quay Supply", "Quay Supply"),
        # A whole part of a word may be what was asked for.
        ("1948", "12/05/1948", "1948"),
        ("15.15", "RM15.15", "15.15"),
        # These are not misreadings.
        ("Red", "Redwood Avenue", "Red"),
        ("11", "Page 17", "11"),
        ("total", "TOTAL", "total"),
        ("25", "Sales 2025", "25"),
        ("20", "Sales 2025", "20"),
        ("1250", "Rent 1200", "1250"),
        ("15%", "$115.00", "15%"),
        ("4821", "5500123412344821", "4821"),
        ("Decrease", "increase", "Decrease"),
        ("Inactive", "Active", "Inactive"),
    ],
)
def test_answer_on_a_page(text, printed, expected):
    assert correct(text, printed) == expected


def test_code_in_a_photo_and_a_cut_word_are_completed():
    assert correct("ABC", "ABC-1234", completes_codes=True) == "ABC-1234"
    assert correct("Red", "Redwood Avenue", completes_codes=True) == "Red"
    assert correct("2019", "12/03/2019", completes_codes=True) == "2019"
    assert correct("120", "120km/h", completes_codes=True) == "120"
    assert correct("NO", "NOTICE", is_cut=True) == "NO"
    assert correct("Red", "Redwood Avenue", is_cut=True) == "Redwood"


def test_model_that_is_surer_than_the_ocr_keeps_its_spelling():
    assert correct("ABC-1284", "ABC-1234", probability=0.99) == "ABC-1284"
