from datetime import date, time
from decimal import Decimal

import pytest
from babel.dates import format_date
from babel.numbers import format_currency
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.parsing.values.conventions import Conventions
from vabs_fast.parsing.values.dates import find_dates, find_times
from vabs_fast.parsing.values.locales import LANGUAGES
from vabs_fast.parsing.values.numbers import find_numbers

GERMAN = "Rechnung\nHafenbedarf GmbH, Kiel"
ENGLISH = "Invoice\nThank you for your order. Payment is due within thirty days."


def parse_number(text, context=""):
    (number,) = find_numbers(text)
    return [float(value) for value in Conventions(f"{context}\n{text}").resolve_number(number)]


def parse_date(text, context=""):
    (printed,) = find_dates(text)
    return [value.isoformat() for value in Conventions(f"{context}\n{text}").resolve_date(printed)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("1.250 EUR", 1250), ("Rp 25.000", 25000), ("Rp. 25.000,-", 25000), ("$1,250", 1250)],
        *[("1'250.00", 1250), ("1.234,56 EUR", 1234.56), ("1 234,56 \u20ac", 1234.56), ("$.50", 0.5)],
        *[("$1,234.50", 1234.5), ("Rs. 12,34,567", 1234567), ("1.234.567", 1234567), ("0.125", 0.125)],
        *[("RM9.00", 9), ("12,5", 12.5), ("19%", 19), ("5\u00bd", 5.5), ("\u0661\u0662\u0663", 123)],
        *[
            ("5 Mio", 5e6),
            ("1,5 Mrd. \u20ac", 1.5e9),
            ("$2.5M", 2.5e6),
            ("\u00a33bn", 3e9),
            ("\u00a35m", 5e6),
        ],
        *[("2 lakh", 2e5), ("5\u4e07\u5186", 5e4), ("12k", 12e3), ("5 m", 5), ("5 min", 5), ("3 kg", 3)],
        *[
            ("(45.20)", -45.2),
            ("($45.20)", -45.2),
            ("$ (45.20)", -45.2),
            ("45.20-", -45.2),
            ("-45.20", -45.2),
        ],
        *[("\u221245.20", -45.2), ("-$45.20", -45.2), ("$-45.20", -45.2), ("45,20 EUR-", -45.2)],
        *[("- 45.20", -45.2), ("Total - 45.20", 45.2), ("Total:45.20", 45.2), ("(45.20 due)", 45.2)],
        *[("TotalEUR15.40", 15.4), ("Total15.40", 15.4)],
    ],
)
def test_number_is_decided_by_its_own_notation(text, expected):
    assert parse_number(text) == [expected]


@pytest.mark.parametrize(
    ("text", "context", "expected"),
    [
        ("1.250", "", [1.25, 1250]),
        ("1.250", "Total", [1.25, 1250]),
        ("1.250", GERMAN, [1250]),
        ("1.250", ENGLISH, [1.25]),
        ("1,250", ENGLISH, [1250]),
        ("1.250", "12,50", [1250]),
        ("1.250", "12.50", [1.25]),
        ("1.250", f"{GERMAN}\nVersion 1.2", [1.25, 1250]),
        ("1,459 EUR", f"{GERMAN}\n58,36 EUR", [1.459]),
        ("Rp 25.000", ENGLISH, [25000]),
        ("1,250 EUR", ENGLISH, [1250]),
        ("$1.250", ENGLISH, [1250, 1.25]),
        ("KWD 1.250", ENGLISH, [1.25]),
        ("(3)", "", [-3, 3]),
        ("45.20 CR", "", [-45.2, 45.2]),
        ("2 Bio Bananen", "", [2e12, 2]),
        ("2 Billion", GERMAN, [2e12]),
        ("2 billion", ENGLISH, [2e9]),
    ],
)
def test_ambiguous_number_is_decided_by_its_document_or_has_all_readings(text, context, expected):
    assert parse_number(text, context) == expected


@pytest.mark.parametrize(
    "text", ["25.04.2026", "04/25/2026", "12:30", "INV-2041", "AB12", "555-0100", "1.2.3"]
)
def test_digits_of_a_date_or_a_code_are_not_a_number(text):
    assert not list(find_numbers(text))


@pytest.mark.parametrize(
    "text",
    [
        *["25.04.2026", "04/25/2026", "4/25/26", "25-04-26", "2026-04-25", "2026/4/25", "20260425"],
        *["25 April 2026", "April 25th, 2026", "Apr. 25, 2026", "25-APR-26", "25APR2026", "25. April 2026"],
        *["25 de abril de 2026", "25 avril 2026", "2026\u5e744\u670825\u65e5", "Date:25/04/202612:30"],
        "Saturday, the 25th of April 2026",
    ],
)
def test_date_is_decided_by_its_own_notation(text):
    assert parse_date(text) == ["2026-04-25"]


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("", ["2026-04-03", "2026-03-04"]),
        ("Date", ["2026-04-03", "2026-03-04"]),
        (ENGLISH, ["2026-04-03", "2026-03-04"]),
        (f"{ENGLISH} $5.00", ["2026-04-03", "2026-03-04"]),
        ("04.25.2026 25.04.2026", ["2026-04-03", "2026-03-04"]),
        (GERMAN, ["2026-04-03"]),
        (f"{ENGLISH} \u00a35.00", ["2026-04-03"]),
        (f"{ENGLISH} 5.00 USD", ["2026-03-04"]),
        (f"{GERMAN} 04.25.2026", ["2026-03-04"]),
        (f"{ENGLISH} 25.04.2026", ["2026-04-03"]),
    ],
)
def test_ambiguous_date_is_decided_by_its_document_or_has_all_readings(context, expected):
    assert parse_date("03.04.2026", context) == expected


@pytest.mark.parametrize("text", ["31.02.2026", "1.234.567", "192.168.10.20", "5 apples 2026", "April 2026"])
def test_invalid_or_partial_date_is_not_found(text):
    assert not list(find_dates(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("9:05", time(9, 5)), ("12:30:15 AM", time(0, 30, 15)), ("3 p.m.", time(15)), ("18h45", time(18, 45))],
)
def test_time_is_parsed(text, expected):
    assert [each.value for each in find_times(text)] == [expected]


@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from(["en_US", "en_IN", "de_DE", "de_CH", "fr_FR", "pt_BR", "nl_NL", "sv_SE", "pl_PL"]),
    st.sampled_from(["USD", "EUR", "CHF"]),
    st.sampled_from(["standard", "accounting"]),
)
def test_formatted_amount_round_trips(amount, locale, currency, format_type):
    text = format_currency(amount, currency, locale=locale, format_type=format_type)
    (number,) = find_numbers(text)
    assert Conventions(text).resolve_number(number) == [Decimal(amount)]


@given(
    st.dates(date(1970, 1, 1), date(2060, 1, 1)), st.sampled_from(sorted(set(LANGUAGES) - {"he", "th", "vi"}))
)
def test_formatted_date_round_trips(value, language):
    assert parse_date(format_date(value, "long", language)) == [value.isoformat()]
