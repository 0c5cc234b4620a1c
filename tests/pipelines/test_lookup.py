"""The values whose labels match a question."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.media import TextLine
from vabs_fast.ocr import PageText
from vabs_fast.pipelines.document.lookup import find_entries, match_answer

CROPS, YEARS = ("Wheat", "Barley", "Winter rye", "Oats"), ("2019", "2020", "2021")


def build_page(*rows):
    return PageText.from_lines(
        TextLine(text, (300 * column, 30 * row, 300 * column + 200, 30 * row + 20))
        for row, texts in enumerate(rows)
        for column, text in enumerate(texts)
        if text
    )


def find_values(page, query):
    return [entry.value for entry in find_entries([page], query)]


@given(
    values=st.lists(st.integers(3000, 99_999), min_size=12, max_size=12, unique=True),
    row=st.integers(0, 3),
    column=st.integers(0, 2),
)
def test_a_table_cell_is_found_by_its_row_and_column(values, row, column):
    cells = [[f"{value:,}" for value in values[3 * index : 3 * index + 3]] for index in range(4)]
    page = build_page(("", *YEARS), *((crop, *each) for crop, each in zip(CROPS, cells, strict=True)))
    assert (
        find_values(page, f"What was the yield of {CROPS[row]} in {YEARS[column]}?")[0] == cells[row][column]
    )


@pytest.mark.parametrize(
    ("rows", "query", "expected"),
    [
        ([("Vessel: Aurora",), ("Port: Bergen",)], "What is the port?", ["Bergen"]),
        ([("Port",), ("Bergen",)], "What is the port?", ["Bergen"]),
        ([("Fax (020) 555-0142",)], "What is the fax?", ["(020) 555-0142"]),
        ([("Deposit", "120.00"), ("Balance", "80.00")], "What is the deposit?", ["120.00"]),
        ([("Nettobetrag", "80,00"), ("Porto", "4,50")], "Was ist der Nettobetrag?", ["80,00"]),
        ([("Order 2041 Quantity: 4",)], "What is the quantity?", ["4"]),
        ([("Subtotal: 10.00 Tax: 0.80 Total: 10.80",)], "What is the subtotal?", ["10.00"]),
        ([("Grade: A",), ("Previous grade: C",)], "What is the grade?", ["A"]),
        ([("Address: 12 Mill Lane",), ("Leeds",)], "What is the address?", ["12 Mill Lane Leeds"]),
        ([("Deposit", "120.00")], "Who signed the letter?", []),
        ([("Deposit", "120.00")], "What is it?", []),
    ],
)
def test_form_values(rows, query, expected):
    assert find_values(build_page(*rows), query) == expected


def test_a_repeated_value_is_listed_once_with_its_first_page():
    pages = [build_page(("Port: Oslo",)), *[build_page(("Deposit", "120.00"))] * 2]
    (entry,) = find_entries(pages, "What is the deposit?")
    assert (entry.page_index, entry.match) == (1, 1)
    assert [match_answer(text, [entry]) for text in ("$120.00.", "120", "20.00", "")] == [1, 1, 0, 0]
