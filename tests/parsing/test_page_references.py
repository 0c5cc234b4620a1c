import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vabs_fast.parsing.page_references import parse_page_references


@pytest.mark.parametrize(
    ("question", "page_numbers"),
    [
        ("What is written on page 2?", [2]),
        ("Read Page  Two.", [2]),
        ("Who signed on p. 7, and when?", [7]),
        ("What is the total on page no. 3 of 30?", [3]),
        ("What is on page twenty-one?", [21]),
        ("What is on the twenty-third page?", [23]),
        ("What's in the 3rd slide's title?", [3]),
        ("Who signed the last page?", [30]),
        ("Read the second to last page.", [29]),
        ("Read the third-last page and the penultimate page.", [28, 29]),
        ("What is in the second image?", [2]),
        ("Compare photo 1 with photo 3.", [1, 3]),
        ("Do the first and last pages match?", [1, 30]),
        ("What is in the second image on page 3?", [3]),
        ("Summarize pages 2-4, 7 and 9.", [2, 3, 4, 7, 9]),
        ("Summarize pp. 2\N{EN DASH}4.", [2, 3, 4]),
        ("Read from page 2 to page 4.", [2, 3, 4]),
        ("Read pages two through four.", [2, 3, 4]),
        ("Read page two to page four.", [2, 3, 4]),
        ("Read from the second page to the fourth page.", [2, 3, 4]),
        ("List the items between pages 2 and 4.", [2, 3, 4]),
        ("What is the difference between page 2 and page 4?", [2, 4]),
        ("Read the first three pages.", [1, 2, 3]),
        ("Read the last 2 pages.", [29, 30]),
        ("Is there a total after page 28?", [29, 30]),
        ("Is there a total before the third page?", [1, 2]),
        ("Read up to page 2.", [1, 2]),
        ("Read page 28 onwards.", [28, 29, 30]),
        ("Read pages 29 to 999999.", [29, 30]),
        ("Read pages 1 to 3 except page 2.", [1, 3]),
        ("Ignoring the first page, who signed?", list(range(2, 31))),
    ],
)
def test_named_pages_are_returned(question, page_numbers):
    assert parse_page_references(question, 30) == [number - 1 for number in page_numbers]


@pytest.mark.parametrize(
    "question",
    [
        "What is the total?",
        "How many pages are there?",
        "Which page has 2 signatures?",
        'Which page says "see page 2"?',
        "What is the first page that mentions tax?",
        "Is the page 21 cm wide?",
        "Is the image 12 x 8?",
        "Is each page 2 columns?",
        "What is the last name on the page?",
        "What is the price of the top. 2 items?",
        "What is on page 31?",
        "What is on page 0?",
    ],
)
def test_other_questions_name_no_page(question):
    assert parse_page_references(question, 30) is None


WORDS = "page pages image the first last second to and , - 0 2 7 999999 twenty one after between except"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=10), st.integers(1, 9))
def test_indices_are_sorted_distinct_and_in_range(words, page_count):
    indices = parse_page_references(" ".join(words), page_count)
    assert indices is None or (indices and indices == sorted(set(indices) & set(range(page_count))))
