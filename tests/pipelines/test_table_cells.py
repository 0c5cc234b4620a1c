"""Fields and questions that name a table cell by its row and its column."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pipelines.test_printed_fields import NUMBER, TEXT, DraftBackend, build_pdf, extract
from tests.support.scripted import build_generation
from vabs_fast.media import TextLine
from vabs_fast.media.geometry import rotate_box
from vabs_fast.ocr import PageText
from vabs_fast.pipelines.document.lookup import find_entries
from vabs_fast.pipelines.extraction import review
from vabs_fast.pipelines.extraction.cells import extract_cell_terms, match_cells, select_cells
from vabs_fast.pipelines.extraction.tables import list_tables

HEADER_SETS = [
    ("FY 2022", "FY 2023", "FY 2024"),
    ("Q1", "Q2", "Q3", "Q4"),
    ("April", "May", "June"),
    ("Plan A", "Plan B"),
    ("Unit price", "Total price", "Tax"),
    ("250 ml", "500 ml"),
]
ROW_LABELS = ("Revenue", "Net revenue", "Cost of sales", "Rent")
COLUMN_WIDTH, CHARACTER_WIDTH, ROW_HEIGHT = 200, 10, 30
ALIGNMENTS = st.sampled_from([0, 0.5, 1])  # left, centre and right

ACCOUNTS = [
    ("", "2023", "2024"),
    ("Revenue", "410.50", "520.25"),
    ("Gross profit", "120.10", "140.75"),
    ("Grants", "15.00", ""),
    ("Fines", "2.50", "-"),
]
MENU = [("Size", "Price", "Calories"), ("Small", "2.50", "120"), ("Large", "4.10", "260")]
STAFF = [("Name", "Role", "Manager"), ("Ada", "Pilot", "Tom"), ("Tom", "Captain", "Li"), ("Li", "Owner", "")]
REGIONS = [
    "North",
    *ACCOUNTS[:3],
    "South",
    ACCOUNTS[0],
    ("Revenue", "71.00", "82.00"),
    ("Rent", "3.00", "4.00"),
]
SECTIONS = [ACCOUNTS[0], "Assets", ("Total", "10.00", "20.00"), "Debts", ("Total", "30.00", "40.00")]
GROUPS = [
    ("", "Men", "", "Women"),
    ("", "Min", "Max", "Min", "Max"),
    ("Height", "1.61", "1.92", "1.53", "1.84"),
]
ADJACENT = [("Income", "2024", "Costs", "2024"), ("Sales", "90.00", "Rent", "12.00")]
MONTHS = [("", "Jan", "Feb"), ("Rainfall", "81.5", "60.2")]


def build_lines(rows, top, header_alignment, alignment):
    for row_index, row in enumerate(rows):
        for column, text in enumerate(row):
            width, y = CHARACTER_WIDTH * len(text), top + ROW_HEIGHT * row_index
            fraction = column and (alignment if row_index else header_alignment)
            x = int(COLUMN_WIDTH * column + fraction * (COLUMN_WIDTH - 20 - width))
            if text:
                yield TextLine(text, (x, y, x + width, y + 20))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    header_sets=st.lists(st.sampled_from(HEADER_SETS), min_size=1, max_size=2, unique=True),
    corner=st.sampled_from(["", "Item"]),
    alignments=st.tuples(ALIGNMENTS, ALIGNMENTS),
    quarter_turns=st.integers(0, 3),
    random=st.randoms(use_true_random=True),
)
def test_every_cell_is_found_in_any_layout(header_sets, corner, alignments, quarter_turns, random):
    lines, expected = [], {}
    for index, headers in enumerate(header_sets):
        rows = [(corner, *headers)]
        for label in ROW_LABELS:
            cells = [f"{random.randrange(10 ** random.randint(2, 6)):,}" for _ in headers]
            if label == "Net revenue":
                cells[random.randrange(len(cells))] = ""
            rows.append((label, *cells))
            expected |= {f"{label} {header}": cell for header, cell in zip(headers, cells, strict=True)}
        lines += build_lines(rows, 8 * ROW_HEIGHT * index, *alignments)
    rotated = (line._replace(box=rotate_box(line.box, -quarter_turns, (0, 0))) for line in lines)
    tables = {0: list_tables(PageText.from_lines(rotated, quarter_turns))}
    for query, text in expected.items():
        cells = select_cells(match_cells(tables, extract_cell_terms(query)))
        assert [cell.line.text if cell.line else "" for cell in cells] == [text], query


def extract_cell(rows, name, declared, draft, required=None):
    backend = DraftBackend({name.replace("_", " "): draft})
    return extract(build_pdf(rows), {name: declared}, backend, required).fields[name]


@pytest.mark.parametrize(
    ("rows", "name", "declared", "draft", "expected"),
    [
        (ACCOUNTS, "revenue_2024", NUMBER, "410.50", 520.25),
        (ACCOUNTS, "revenue2023", NUMBER, "120.10", 410.5),
        (ACCOUNTS, "gross_profit_2024", TEXT, "520.25", "140.75"),
        (ACCOUNTS, "revenue", NUMBER | {"description": "The figure for 2024"}, "410.50", 520.25),
        (MENU, "price", NUMBER | {"description": "Price of the large size"}, "2.50", 4.1),
        (MENU, "small_calories", NUMBER, "260", 120),
        (STAFF, "role_of_tom", TEXT, "Pilot", "Captain"),
        (STAFF, "manager_of_tom", TEXT, "Tom", "Li"),
        (REGIONS, "south_revenue_2024", NUMBER, "520.25", 82),
        (REGIONS, "north_revenue_2023", NUMBER, "71.00", 410.5),
        (SECTIONS, "total_debts_2023", NUMBER, "10.00", 30),
        (GROUPS, "women_min_height", NUMBER, "1.61", 1.53),
        (GROUPS, "men_max_height", NUMBER, "1.84", 1.92),
        (ADJACENT, "sales_2024", NUMBER, "12.00", 90),
        (ADJACENT, "rent_2024", NUMBER, "90.00", 12),
        (MONTHS, "february_rainfall", NUMBER, "81.5", 60.2),
        ([*ACCOUNTS, "Revenue 2024: 530.00"], "revenue_2023", NUMBER, "530.00", 410.5),
    ],
)
def test_cell_outranks_a_draft_from_another_cell(rows, name, declared, draft, expected):
    field = extract_cell(rows, name, declared, draft)
    assert (field.value, field.review_reason) == (expected, None)


@pytest.mark.parametrize(
    ("rows", "name", "draft", "reason"),
    [
        (ACCOUNTS, "revenue", "410.50", review.AMBIGUOUS_CELL),
        (ACCOUNTS, "revenue_2025", "520.25", review.AMBIGUOUS_CELL),
        (ACCOUNTS, "net_profit_2024", "140.75", review.AMBIGUOUS_CELL),
        (MENU, "price", "2.50", review.AMBIGUOUS_CELL),
        (MENU, "medium_price", "4.10", review.AMBIGUOUS_CELL),
        (REGIONS, "revenue_2024", "520.25", review.AMBIGUOUS_CELL),
        (ACCOUNTS, "grants_2024", "15.00", review.EMPTY_CELL),
    ],
)
def test_doubtful_cell_needs_review(rows, name, draft, reason):
    assert extract_cell(rows, name, NUMBER, draft).review_reason == reason


def test_preposition_is_not_a_column_header():
    page = PageText.from_lines(build_lines([("Page 1", "of"), ("Deposit", "120.00")], 0, 0, 0))
    assert not select_cells(match_cells({0: list_tables(page)}, extract_cell_terms("deposit of the tenant")))


@pytest.mark.parametrize("name", ["grants_2024", "fines_2024"])
def test_optional_field_of_an_empty_cell_is_none(name):
    assert extract_cell(ACCOUNTS, name, NUMBER, "15.00", required=[]).value is None


def test_cell_that_a_confident_model_disputes_needs_review():
    backend = DraftBackend({"revenue 2024": ""})
    backend.generate_reply = lambda *_: build_generation(["410.50"], -0.01)
    (field,) = extract(build_pdf(ACCOUNTS), {"revenue_2024": NUMBER}, backend).fields.values()
    assert (field.value, field.review_reason) == (520.25, review.LOW_CONFIDENCE)


@pytest.mark.parametrize(
    ("rows", "question", "expected"),
    [
        (ACCOUNTS, "What was the revenue in 2024?", ("Revenue, 2024", "520.25")),
        (STAFF, "Who is the manager of Tom?", ("Tom, Manager", "Li")),
        (MONTHS, "How much rainfall was there in February?", ("Rainfall, Feb", "60.2")),
    ],
)
def test_question_looks_up_a_cell(rows, question, expected):
    page = PageText.from_lines(build_lines(rows, 0, header_alignment=0, alignment=1))
    assert [entry[:2] for entry in find_entries([page], question)] == [expected]
