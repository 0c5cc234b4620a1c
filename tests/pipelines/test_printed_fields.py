"""Fields that are printed on a page. The model is scripted with the mistakes that a small one makes."""

import datetime
import json
import re
from string import ascii_letters

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel

from tests.support.files import pdf
from tests.support.scripted import AttentionBackend, ScriptedBackend, build_generation, build_reasoner
from vabs_fast import Config
from vabs_fast.backends.base import View
from vabs_fast.media import read_media
from vabs_fast.media.geometry import rotate_box
from vabs_fast.pipelines.extraction import review

NUMBER, TEXT, DATE = {"type": "number"}, {"type": "string"}, {"type": "string", "format": "date"}
GERMAN = ["Rechnung", "Hafenbedarf GmbH, Kiel"]
ENGLISH = ["Statement", "Quay Supplies"]
FRUITS = ["apples", "pears", "plums", "figs", "dates", "limes", "lemons", "melons", "grapes", "quinces"]


def build_pdf(*pages):
    """Each page is a list of rows, and a row is a text or a tuple of cells."""
    contents = [
        " ".join(
            f"BT /F 12 Tf {40 + 130 * column} {750 - 18 * index} Td <{cell.encode().hex()}> Tj ET"
            for index, row in enumerate(rows)
            for column, cell in enumerate([row] if isinstance(row, str) else row)
        )
        for rows in pages
    ]
    return pdf(contents, size=(612, 792))


class DraftBackend(AttentionBackend):
    """Answers each field's question from `drafts`, and each list from the rows in its prompt."""

    def __init__(self, drafts=(), list_rows=None):
        super().__init__({})
        self.drafts, self.list_rows = dict(drafts), list_rows

    def score(self, prompts, _):
        is_known = [any(name in prompt.parts[-1] for name in self.drafts) for prompt in prompts]
        return np.where(is_known, 1.0, -1.0)

    def generate_reply(self, prompt, params):
        self.asked.append(prompt)
        label = re.search(r"What \w+ the (.*?)[?(]|$", prompt.parts[-1])[1]
        if not params.schema:
            return build_generation(
                [self.drafts.get(label, "Quay Supplies")], -0.3 if label in self.drafts else -2
            )
        value = self.list_rows(prompt.parts[1].splitlines()[1:-1]) if self.list_rows else self.drafts[label]
        return build_generation(list(json.dumps({label: value} if label else value)), -0.01, params)


def extract(document, properties, backend, required=None, **options):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
    }
    return build_reasoner(backend).ask(document, "Read this.", schema=schema, **options)


def extract_field(rows, declared, draft, name="total"):
    backend = DraftBackend({name.replace("_", " "): draft})
    return extract(build_pdf(rows), {name: declared}, backend).fields[name]


@pytest.mark.parametrize(
    ("header", "printed", "draft", "expected"),
    [
        (GERMAN, "1.250 EUR", "1.250 EUR", 1250),
        (GERMAN, "1.234,56 EUR", "1.23456", 1234.56),
        (GERMAN, "1 234,56 EUR", "234,56", 1234.56),
        (GERMAN, "1.250", "1.25", 1250),
        (GERMAN, "5 Mio", "5", 5_000_000),
        (ENGLISH, "Rp 25.000", "25.000", 25000),
        (ENGLISH, "(45.20)", "45.20.", -45.2),
        (ENGLISH, "45.20-", "45.20", -45.2),
        (ENGLISH, "-45.20", "-45.20", -45.2),
    ],
)
def test_amount_is_parsed_from_its_printed_text(header, printed, draft, expected):
    field = extract_field([*header, f"Total: {printed}"], NUMBER, draft)
    assert (field.value, field.text, field.needs_review) == (expected, printed, False)
    assert field.confidence > 0.5


@pytest.mark.parametrize("printed", ["25.04.2026", "04/25/2026", "25 April 2026"])
def test_date_is_parsed_for_a_pydantic_model(printed):
    class Invoice(BaseModel):
        date: datetime.date

    document, backend = build_pdf([*ENGLISH, f"Date: {printed}"]), DraftBackend({"date": printed})
    for mode in ("auto", "direct"):
        result = build_reasoner(backend).ask(document, "Read this.", schema=Invoice, mode=mode)
        assert (result.data.date, result.fields["date"].needs_review) == (datetime.date(2026, 4, 25), False)


@pytest.mark.parametrize(
    ("name", "declared", "printed", "other_row", "expected"),
    [
        ("date", DATE, "03.04.2026", "Due: 04.25.2026", "2026-03-04"),
        ("date", DATE, "03.04.2026", "Rechnung der Hafenbedarf GmbH", "2026-04-03"),
        ("total", NUMBER, "1.250", "Tax: 19,50", 1250),
    ],
)
def test_ambiguous_value_needs_review_unless_the_page_decides(name, declared, printed, other_row, expected):
    row = f"{name.title()}: {printed}"
    decided, undecided = (extract_field(rows, declared, printed, name) for rows in ([row, other_row], [row]))
    assert (decided.value, decided.needs_review) == (expected, False)
    assert (undecided.text, undecided.needs_review) == (printed, True)
    assert "ambiguous" in undecided.review_reason
    assert undecided.confidence <= 0.5


def test_code_keeps_its_leading_zeros():
    field = extract_field([*ENGLISH, "Order number: 0009035"], TEXT, "0", "order_number")
    assert (field.value, field.text) == ("0009035", "0009035")


@pytest.mark.parametrize(
    ("name", "printed", "draft"),
    [
        ("phone_number", "(802) 893-5110", "802 893-5110"),
        ("fax_number", "+44 20 7946 0958", "+44 20 7946"),
        ("iban", "DE89 3704 0044 0532 0130 00", "DE89 3704"),
    ],
)
def test_code_in_groups_is_read_whole(name, printed, draft):
    row = f"{name.replace('_', ' ').title()}: {printed}"
    assert extract_field([*ENGLISH, row], TEXT, draft, name).value == printed


def test_description_may_be_the_printed_label():
    document = build_pdf([*GERMAN, ("Netto", "100,00"), ("Gesamtbetrag", "119,00")])
    backend = DraftBackend({"total ": "100,00"})
    assert (
        extract(document, {"total": NUMBER | {"description": "Gesamtbetrag"}}, backend).data["total"] == 119
    )


def test_excerpt_has_the_amounts_of_a_long_page_in_another_language():
    terms = [
        f"Die Lieferung der Ware erfolgt frei Haus an Standort {letter}" for letter in ascii_letters[:30]
    ]
    backend = DraftBackend({"total": "119,00"})
    result = extract(build_pdf([*terms, ("Gesamtbetrag", "119,00")]), {"total": NUMBER}, backend)
    assert "Gesamtbetrag: 119,00" in backend.asked[0].parts[-2]
    assert result.data == {"total": 119}


def test_unlabelled_address_is_not_replaced_by_the_letterhead():
    rows = ["Quay Supplies", "12 Dock Road,", "Hull HU1 2AB", "Total: 45.20"]
    assert extract_field(rows, TEXT, "12 Dock Road, Hull HU1 2AB", "address").text == " ".join(rows[1:3])


def test_required_value_that_is_not_printed_is_the_models_own():
    field = extract_field([*ENGLISH, "Total: 45.20"], TEXT, "English", "language")
    assert (field.value, field.text, field.review_reason) == ("English", None, review.NOT_PRINTED)


def test_end_label_has_priority_over_another_range():
    rows = ["Billing period: 04/20/26 - 04/26/26", "Start date: 01/15/26", "End date: 12/31/26"]
    assert extract_field(rows, DATE, "12/31/26", "lease_end_date").value == "2026-12-31"


def test_start_and_end_of_a_range_are_told_apart():
    document = build_pdf([*ENGLISH, "Rental period", "04/20/26 - 04/26/26"])
    backend = DraftBackend({"rental start": "04/20/26 - 04/26/26", "rental end": "04/20/26 - 04/26/26"})
    result = extract(document, {"rental_start": DATE, "rental_end": DATE}, backend)
    assert result.data == {"rental_start": "2026-04-20", "rental_end": "2026-04-26"}


def test_address_field_is_not_the_end_of_a_date_range():
    document = build_pdf(
        ["Period: 04/20/26 - 04/26/26", "Ship from: Leeds", "Ship to: Hull", "Customer: Acme"]
    )
    backend = DraftBackend({"ship from": "Leeds", "ship to": "Hull", "bill to": "Acme"})
    result = extract(document, dict.fromkeys(["ship_from", "ship_to", "bill_to"], TEXT), backend)
    assert result.data == {"ship_from": "Leeds", "ship_to": "Hull", "bill_to": "Acme"}


def test_decisive_draft_outranks_a_label_and_needs_review():
    class CertainBackend(DraftBackend):
        def generate_reply(self, prompt, params):
            return build_generation(["48.00"], -0.01)

    document = build_pdf([("Total", "40.00"), ("Payable", "48.00")])
    field = extract(document, {"total": NUMBER}, CertainBackend({"total": ""})).fields["total"]
    assert (field.value, field.needs_review) == (48, True)


def test_evidence_is_the_values_own_box_on_its_page():
    pages = [[f"Terms, part {number}", "Delivery is by road."] for number in range(12)]
    pages[9] = [("Subtotal", "40.00"), ("Total", "45.20")]
    document, backend = build_pdf(*pages), DraftBackend({"total": "45.20"})
    result = extract(document, {"total": NUMBER}, backend)
    expected_box = read_media(document)[9].text_lines[-1].box
    assert (result.fields["total"].place, result.fields["total"].box) == (9, expected_box)
    assert (result.place, result.boxes) == (9, {"total": expected_box})


def test_fields_share_one_view_and_one_excerpt():
    backend = DraftBackend({"total": "45.20", "vendor": "Quay Supplies"})
    extract(build_pdf([*ENGLISH, "Total: 45.20"], ["Terms"]), {"total": NUMBER, "vendor": TEXT}, backend)
    ((_, view, text),) = {prompt.parts[:-1] for prompt in backend.asked}
    assert isinstance(view, View)
    assert (view.budget, "Total: 45.20" in text) == (None, True)


@pytest.mark.parametrize("draft", ["DE89 3704 0044", "Quay Supplies", "45.20", "Not provided"])
def test_missing_field_needs_review_if_required_and_is_null_if_optional(draft):
    class HallucinatingBackend(DraftBackend):
        def generate_reply(self, prompt, params):
            return build_generation([draft], -2)

    document = build_pdf([*ENGLISH, "Total: 45.20"])
    required = extract(document, {"iban": TEXT}, HallucinatingBackend()).fields["iban"]
    assert required.review_reason in (review.NOT_PRINTED, review.MAY_BE_ABSENT)
    assert required.needs_review
    assert (required.text is None) == (required.box is None) == (draft not in ("Quay Supplies", "45.20"))
    result = extract(document, {"iban": {"type": ["string", "null"]}}, HallucinatingBackend())
    assert (result.data, result.missing) == ({"iban": None}, ["iban"])


def test_backend_without_logprobs_gives_evidence_but_no_confidence():
    class Endpoint(ScriptedBackend):
        def generate_reply(self, prompt, params):
            return build_generation(["45.20"])

    field = extract(build_pdf([*ENGLISH, "Total: (45.20)"]), {"total": NUMBER}, Endpoint({})).fields["total"]
    assert (field.value, field.confidence, field.needs_review) == (-45.2, None, False)


@pytest.mark.parametrize("quarter_turns", [0, 1, 2])
def test_scan_is_shown_upright_and_boxed_in_the_files_coordinates(quarter_turns):
    image = Image.new("RGB", (400, 220), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    draw.text((20, 15), "Quay Supplies", "black", font)
    draw.text((20, 65), "Total: (45.20)", "black", font)
    draw.text((20, 115), "Payment is due on delivery", "black", font)
    draw.text((20, 165), "Thank you for your order", "black", font)
    backend = DraftBackend({"total": "45.20"})
    field = extract(image.rotate(90 * quarter_turns, expand=True), {"total": NUMBER}, backend).fields["total"]
    assert (field.value, field.text) == (-45.2, "(45.20)")
    expected_box = draw.textbbox((20 + font.getlength("Total: "), 65), "(45.20)", font)
    assert field.box == pytest.approx(rotate_box(expected_box, quarter_turns, image.size), abs=22)
    assert np.array_equal(backend.asked[0].parts[0].picture.to_pil(), image)


def extract_list(pages, list_rows, items=TEXT, keywords=(), **options):
    declared = {"type": "array", "items": items, **dict(keywords)}
    return extract(
        build_pdf(*pages), {"items": declared}, DraftBackend(list_rows=list_rows), **options
    ).fields["items"]


def list_fruits(rows):
    return [row for row in rows if row in FRUITS]


def test_list_has_the_items_of_every_page_in_order():
    pages = [["Shopping list", *FRUITS[start : start + 2]] for start in range(0, 10, 2)]
    field = extract_list(pages, list_fruits, keywords={"minItems": 3})
    assert (field.value, field.needs_review) == (FRUITS, False)
    assert [(item.text, item.place) for item in field.items] == [
        (name, n // 2) for n, name in enumerate(FRUITS)
    ]


def test_table_cells_are_parsed_and_identical_rows_are_kept():
    def list_rows(rows):
        matches = filter(None, (re.fullmatch(r"(\w+) (\d) \(?([\d.,]+)\)?", row) for row in rows))
        return [
            {"name": name, "count": count, "price": price, "discount": "7"}
            for name, count, price in map(re.Match.groups, matches)
        ]

    header, rope = ("Artikel", "Menge", "Preis"), ("Seil", "2", "1.250")
    pages = [[header, rope, rope], [header, ("Anker", "1", "12,50"), ("Pfand", "1", "(3,00)")]]
    properties = {"name": TEXT, "count": {"type": "integer"}, "price": NUMBER, "discount": NUMBER}
    row = {"type": "object", "properties": properties, "required": ["name", "count", "price"]}
    field = extract_list(pages, list_rows, row)
    expected = [("Seil", 2, 1250), ("Seil", 2, 1250), ("Anker", 1, 12.5), ("Pfand", 1, -3)]
    assert ([tuple(item.values()) for item in field.value], field.needs_review) == (expected, False)


@pytest.mark.parametrize("read_slice", [slice(1), slice(1, 2), slice(-2, None)])
def test_table_rows_that_the_model_skips_are_read_again(read_slice):
    def list_rows(rows):
        items = [{"name": row.split()[0], "price": row.split()[1]} for row in rows if row.endswith("0")]
        return items[read_slice] if len(items) == 4 else items

    page = [("Item", "Price"), *((name, f"{n}.50") for n, name in enumerate(FRUITS[:4])), "Thank you"]
    row = {"type": "object", "properties": {"name": TEXT, "price": NUMBER}, "required": ["name", "price"]}
    field = extract_list([page], list_rows, row)
    assert field.value == [{"name": name, "price": n + 0.5} for n, name in enumerate(FRUITS[:4])]


@pytest.mark.parametrize(("name", "reason"), [("Rope", None), ("48.00", review.REPEATED_TEXT)])
def test_unquoted_number_is_located_and_a_cell_that_is_read_twice_needs_review(name, reason):
    properties = {"name": TEXT, "count": {"type": "integer"}, "price": NUMBER, "sum": NUMBER}
    row = {"type": "object", "properties": properties, "required": list(properties)}
    item = {"name": name, "count": 1, "price": "48.00", "sum": "48.00"}
    field = extract_list([[("Rope", "1", "48.00", "48.00")]], lambda _: [item], row)
    assert (field.text, field.review_reason) == (f"{name} 1 48.00 48.00", reason)


@pytest.mark.parametrize("generated", [3.1, 3100.5, "3.100,50"])
def test_amount_of_an_item_is_the_printed_one(generated):
    row = {"type": "object", "properties": {"name": TEXT, "price": NUMBER}, "required": ["name", "price"]}
    field = extract_list([[("Gehalt", "3.100,50")]], lambda _: [{"name": "Gehalt", "price": generated}], row)
    assert (field.value, field.needs_review) == ([{"name": "Gehalt", "price": 3100.5}], False)


def test_boolean_is_asked_as_a_yes_or_no_question():
    class Backend(DraftBackend):
        def generate_reply(self, prompt, params):
            return build_generation(["No." if "is paid? Answer Yes or No" in prompt.parts[-1] else "?"], -0.1)

    field = extract(build_pdf(ENGLISH), {"is_paid": {"type": "boolean"}}, Backend()).fields["is_paid"]
    assert (field.value, field.needs_review) == (False, False)


def test_footer_is_not_an_item_and_a_page_without_numbers_is_skipped():
    def list_rows(rows):
        return [{"name": "Rope", "price": "48.00"}, {"name": "Thank you", "price": "48.00"}]

    backend = DraftBackend(list_rows=list_rows)
    row = {"type": "object", "properties": {"name": TEXT, "price": NUMBER}, "required": ["name", "price"]}
    document = build_pdf([("Rope", "48.00"), "Thank you"], ["Terms and conditions"])
    result = extract(document, {"items": {"type": "array", "items": row}}, backend)
    assert (result.data, len(backend.asked)) == ({"items": [{"name": "Rope", "price": 48}]}, 1)


def test_empty_reply_is_retried_below_the_heading_and_flagged_on_a_later_page():
    class ReluctantBackend(DraftBackend):
        def generate_reply(self, prompt, params):
            self.list_rows = list_fruits if '"minItems": 1' in params.schema else lambda _: []
            return super().generate_reply(prompt, params)

    document, declared = build_pdf(["Items", *FRUITS[:3]], FRUITS[3:]), {"type": "array", "items": TEXT}
    field = extract(document, {"items": declared}, ReluctantBackend()).fields["items"]
    assert (field.value, field.review_reason) == (FRUITS[:3], review.SKIPPED_PAGE)


def test_list_is_continued_past_the_length_limit():
    field = extract_list([FRUITS], list_fruits, config=Config(max_new_tokens=6))
    assert (field.value, field.truncated, field.needs_review) == (FRUITS, False, False)


@pytest.mark.parametrize(
    ("list_rows", "keywords", "expected", "reason"),
    [
        (lambda rows: list_fruits(rows) * 2, {}, FRUITS, None),
        (lambda rows: list_fruits(rows)[:3], {}, FRUITS, review.UNCERTAIN_ITEMS),
        (
            lambda rows: [row for row in rows if row != "figs"],
            {},
            FRUITS[:3] + FRUITS[4:],
            review.INCOMPLETE_LIST,
        ),
        (lambda rows: [*rows, "kiwi"], {}, FRUITS, review.DROPPED_ITEMS),
        (list_fruits, {"maxItems": 4}, FRUITS[:4], review.DROPPED_ITEMS),
        (lambda rows: ["food"], {}, ["food"], review.NOT_PRINTED),
        (lambda rows: ["x" * 2000], {}, [], review.TRUNCATED),
    ],
)
def test_list_errors_are_corrected_or_flagged(list_rows, keywords, expected, reason):
    field = extract_list([FRUITS], list_rows, keywords=keywords)
    assert (field.value, field.review_reason) == (expected, reason)


def test_optional_object_is_parsed_if_printed_and_otherwise_null():
    payment = {
        "type": ["object", "null"],
        "properties": {"due": DATE, "amount": NUMBER},
        "required": ["due", "amount"],
    }
    backend = DraftBackend({"payment": {"due": "25.04.2026", "amount": "1.250"}})
    printed, absent = (
        extract(build_pdf([*GERMAN, *rows]), {"payment": payment}, backend).data["payment"]
        for rows in (["1.250 EUR bis 25.04.2026"], [])
    )
    assert (printed, absent) == ({"due": "2026-04-25", "amount": 1250}, None)


def test_value_that_a_latency_budget_left_unchecked_needs_review():
    document, backend = build_pdf(["Total: (45.20)"]), DraftBackend({"total": "45.20"})
    field = extract(document, {"total": NUMBER}, backend, latency_budget=0).fields["total"]
    assert (field.text, field.review_reason) == (None, review.UNVERIFIED)
