"""Finds printed numbers, and lists their values under each decimal mark."""

import functools
import unicodedata
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import regex
from babel.numbers import parse_decimal

from vabs_fast.parsing.values.locales import load_currency_codes, load_magnitudes

_LOCALE_BY_DECIMAL_MARK = {".": "en", ",": "de"}
_SPACES_AND_APOSTROPHES = " '\u2019"
_MINUS = r"[-\u2212\u2013]"
_LATIN_OR_DIGIT = r"[\p{Latin}\d]"
_MAX_DIGIT_COUNT = 40


class PrintedNumber(NamedTuple):
    start: int
    end: int
    values: Mapping[str, Decimal]  # unsigned, by each decimal mark under which the digits are well formed
    signs: tuple[int, ...]  # both, the more probable first, if the notation is ambiguous
    currency: str
    factors: Mapping[str, int]  # of its magnitude word, by language; empty if it has none
    is_magnitude_uncertain: bool


def find_numbers(text: str) -> Iterator[PrintedNumber]:
    """Yield each number with its sign, currency and magnitude. Digits in a date or a code are skipped."""
    for match in _compile_pattern().finditer(regex.sub(r"\p{Zs}", " ", text)):
        if not (values := _parse_digits(match["digits"], match["fraction"])):
            continue
        currency = match["currency"] or ""
        start, end = match.span("number")
        is_negative, is_ambiguous = bool(match["minus"] or match["credit"]), bool(match["credit"])
        if match["open"] and match["close"]:
            # "(3)" may be a count or a footnote.
            is_negative, is_ambiguous = True, match["digits"].isdigit() and not currency
            start, end = match.span()
        signs = (-1, 1) if is_ambiguous else (-1,) if is_negative else (1,)
        magnitude = (match["magnitude"] or "").casefold()
        # In "2 Bio Bananen", the abbreviation of a trillion is an ordinary word.
        may_be_word = len(magnitude) == 3 and not currency and regex.match(r" \pL", text, pos=end)
        yield PrintedNumber(
            start, end, values, signs, currency, load_magnitudes().get(magnitude, {}), bool(may_be_word)
        )


def _parse_digits(digits: str, fraction: str | None) -> dict[str, Decimal]:
    values = {}
    for mark, locale in _LOCALE_BY_DECIMAL_MARK.items():
        group = rf"[{'.' if mark == ',' else ','}{_SPACES_AND_APOSTROPHES}]"
        # The second form is Indian: 12,34,567.
        grouped = rf"(?!0)\d{{1,3}}(?:{group}\d{{3}})+|(?!0)\d\d?(?:{group}\d\d)+{group}\d{{3}}"
        if len(digits) <= _MAX_DIGIT_COUNT and regex.fullmatch(rf"(?:{grouped}|\d*)(?:[{mark}]\d+)?", digits):
            value = parse_decimal(regex.sub(f"[{_SPACES_AND_APOSTROPHES}]", "", digits), locale)
            values[mark] = value + Decimal(str(unicodedata.numeric(fraction))) if fraction else value
    return values


@functools.cache
def _compile_pattern() -> Any:
    # A word of one or two letters is more often a unit, as in "5 m", so only the usual English ones count.
    words = [word for word in load_magnitudes() if len(word) > 2 or not word.isascii()]
    return regex.compile(
        rf"""
        (?(DEFINE)(?<symbol>
            \$[A-Z]{{2}}\b|(?&word_start)\L<currencies>(?!\p{{Latin}})|[A-Z]{{0,2}}\p{{Sc}})
            # OCR may drop the space after a label, as in "TotalEUR15.40".
            (?<word_start>(?<!\p{{Latin}})|(?<=\p{{Ll}}{{3}})(?=\p{{Lu}})))
        (?<open>(?:(?<currency>(?&symbol))\ ?)?\(\ ?)?
        (?<number>
            (?:(?<minus>(?<![\w%)]){_MINUS}|(?:^{_MINUS}|\u2212)\ ))?
            (?:(?<currency>(?&symbol))(?:(?<=\pL)\.)?\ ?(?<minus>{_MINUS})?
              |(?<!{_LATIN_OR_DIGIT}|\d[.,:/']|{_LATIN_OR_DIGIT}[-/])
              |(?<=\p{{Ll}}{{4}})(?=\d+[.,]\d\d(?![.,]?\d)))
            (?<digits>(?>
                [1-9]\d{{0,2}}(?:[{_SPACES_AND_APOSTROPHES}]\d{{3}})+(?:,\d+|\.\d+)?(?![\d/:]|[.,-]\d)
                |\d+(?:[.,]\d+)*|(?<![\w.])\.\d+))
            (?![-/:]\d|\p{{Latin}}{{1,3}}\d)
            (?:\ ?(?<fraction>[\u00bc-\u00be\u2150-\u215e])|[.,]{_MINUS}{{1,2}})?
            (?:\ ?(?<magnitude>(?i:\L<words>|bn|mn)|[kKMB]|Cr|(?<=\p{{Sc}}[\d.,]+)m)(?!{_LATIN_OR_DIGIT})
               (?:\.(?=\ (?&symbol)))?)?
            (?<minus>{_MINUS}(?!\w))?
            (?:\ ?(?<currency>(?&symbol))(?!\ ?\.?\d)|\ ?%)?
            (?:(?<minus>{_MINUS}(?!\w))|\ ?(?<credit>CR)\b)?
        )
        (?(open)(?<close>\ ?\))?)
        """,
        regex.VERBOSE | regex.MULTILINE,
        currencies=list(load_currency_codes()),
        words=words,
    )
