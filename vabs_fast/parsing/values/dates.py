"""Finds printed dates and times, and lists a date's values under each order of its parts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from typing import NamedTuple

import regex

from vabs_fast.parsing.values.locales import load_month_numbers

_DATE = regex.compile(
    r"""
    (?(DEFINE)
        # OCR often drops the space between a year and a time.
        (?<year_digits>(?:(?:1[5-9]|2[01])\d\d|\d\d)(?=\d\d:\d\d|(?![\d:]|[.,]\d)))
        (?<ordinal>(?:st|nd|rd|th|er|\u00ba|\u00b0)?)
        (?<gap>[.,/-]?\ ?(?:(?:of|del?)\ )?)
    )
    (?<!\d|\d[.,/])
    (?: (?<year>\d{4})\ ?[-./\u5e74\ub144]\ ?(?<month>\d\d?)\ ?[-./\uc6d4\u6708]\ ?(?<day>\d\d?)
        (?:\ ?[\u65e5\uc77c]|(?=\d\d:\d\d)|(?!\d))
      | (?<part>\d\d?)\ ?(?<separator>[-./])\ ?(?<part>\d\d?)\ ?(?P=separator)\ ?(?<part>(?&year_digits))
      | (?<day>\d\d?)(?&ordinal)(?&gap)(?<name>[\pL\pM]{3,})(?&gap)'?(?<year>(?&year_digits))
      | (?<!\pL)(?<name>[\pL\pM]{3,})(?&gap)(?<day>\d\d?)(?!\d)(?&ordinal)(?&gap)(?<year>(?&year_digits))
      | (?<year>\d{4})(?&gap)(?<name>[\pL\pM]{3,})(?&gap)(?<day>\d\d?)(?!\d)
      | ^(?<year>(?:19|20)\d\d)(?<month>\d\d)(?<day>\d\d)$
    )
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_TIME = re.compile(
    r"(?<![\d:])(\d\d?)(?:[:h](\d\d)(?::(\d\d)(?:\.\d+)?)?|(?:\.(\d\d))?(?= ?[ap]\.?m\b))"
    r"(?: ?([ap])\.?m\b)?(Z\b| ?UTC\b|(?<=:\d\d:\d\d)[+-]\d\d:\d\d)?",
    re.IGNORECASE,
)


class PrintedDate(NamedTuple):
    start: int
    end: int
    values: Mapping[str, date]  # by each valid order of its parts, such as "DMY"; "" if its form fixes that


class PrintedTime(NamedTuple):
    start: int
    end: int
    value: time


def find_dates(text: str) -> Iterator[PrintedDate]:
    text, position = regex.sub(r"\p{Zs}", " ", text), 0
    while match := _DATE.search(text, position):
        if values := _list_dates(match):
            yield PrintedDate(match.start(), match.end(), values)
        position = match.end() if values else match.start() + 1


def find_times(text: str) -> Iterator[PrintedTime]:
    for match in _TIME.finditer(text):
        hour, minute, second = (int(part or 0) for part in (match[1], match[2] or match[4], match[3]))
        if match[5] and hour <= 12:
            hour = hour % 12 + 12 * (match[5].lower() == "p")
        zone = (match[6] or "").upper().strip().replace("UTC", "Z")
        try:
            yield PrintedTime(*match.span(), time.fromisoformat(f"{hour:02}:{minute:02}:{second:02}{zone}"))
        except ValueError:
            continue


def _list_dates(match: regex.Match[str]) -> dict[str, date]:
    if parts := match.captures("part"):
        orders = ("DMY", "MDY", "YMD") if len(parts[0]) == len(parts[2]) else ("DMY", "MDY")
        readings = {order: [parts[order.index(letter)] for letter in "YMD"] for order in orders}
    else:
        month = load_month_numbers().get(match["name"].casefold(), 0) if match["name"] else match["month"]
        readings = {"": [match["year"], str(month), match["day"]]}
    values = {}
    for order, (year, month, day) in readings.items():
        with suppress(ValueError):
            full_year = datetime.strptime(f"{int(year):02}", "%y").year if len(year) == 2 else int(year)
            values[order] = date(full_year, int(month), int(day))
    return values
