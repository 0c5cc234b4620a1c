"""Chooses among the readings of a printed number or date by the rest of its document."""

from collections import Counter
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from functools import cached_property

from vabs_fast.parsing.values import locales
from vabs_fast.parsing.values.dates import PrintedDate, find_dates
from vabs_fast.parsing.values.numbers import PrintedNumber, find_numbers

_MIN_AGREEMENT = 0.8  # of a document's unambiguous values
_SAMPLE_LENGTH = 50_000


class Conventions:
    """Each `resolve` method returns one value, or all readings, most probable first, if nothing decides."""

    def __init__(self, text: str = "") -> None:
        self._text = text[:_SAMPLE_LENGTH]

    def resolve_number(self, number: PrintedNumber) -> list[Decimal]:
        marks = self._select_decimal_marks(number)
        factors = self._select_factors(number) + [1] * number.is_magnitude_uncertain
        values = (
            sign * number.values[mark] * factor
            for mark in marks
            for factor in factors
            for sign in number.signs
        )
        return list(dict.fromkeys(values))

    def resolve_date(self, printed: PrintedDate) -> list[date]:
        values = dict(printed.values)
        if len(set(values.values())) > 1:
            if self._date_order in values:
                return [values[self._date_order]]
            values.pop("YMD", None)  # Without evidence for that order, a leading year has four digits.
        return list(dict.fromkeys(values.values()))

    def _select_factors(self, number: PrintedNumber) -> list[int]:
        factors = list(dict.fromkeys(number.factors.values())) or [1]
        if len(factors) > 1:  # A German "Billion" is a thousand times an English "billion".
            for language in (*self._languages[:1], "en"):
                if language in number.factors:
                    return [number.factors[language]]
        return factors

    def _select_decimal_marks(self, number: PrintedNumber) -> Sequence[str]:
        if len(set(number.values.values())) == 1:
            return list(number.values)[:1]
        # Only a single separator before three digits is ambiguous. One reading has three decimals.
        fractional, integral = sorted(number.values, key=number.values.__getitem__)
        if self._observed_decimal_mark == integral:
            return [integral]
        currency = number.currency if number.currency in locales.load_currency_codes() else ""
        clues = [
            self._observed_decimal_mark,
            locales.infer_language_convention(self._languages, locales.get_decimal_mark),
            self._infer_from_currency(currency or self._main_currency, locales.get_decimal_mark),
        ]
        marks = [mark for mark in clues if mark]
        if currency and not (
            self._observed_decimal_mark or number.factors or locales.has_three_decimals(currency)
        ):
            return [integral] if integral in marks or not marks else [integral, fractional]
        if len(set(marks)) == 1:
            return marks[:1]
        return list(dict.fromkeys([*marks, ".", ","]))

    @cached_property
    def _date_order(self) -> str | None:
        orders = (each.values.keys() - {"YMD", ""} for each in find_dates(self._text))
        votes = [order for each in orders if len(each) == 1 for order in each]
        observed = locales.find_majority(votes, _MIN_AGREEMENT)
        # "25/04/26" excludes MDY, but is also a valid YMD date.
        if votes and observed != "DMY":
            return observed
        regional = locales.infer_language_convention(self._languages, locales.get_date_order)
        regional = regional or self._infer_from_currency(self._main_currency, locales.get_date_order)
        return regional if regional == "YMD" or not observed else observed

    @cached_property
    def _numbers(self) -> list[PrintedNumber]:
        return list(find_numbers(self._text))

    @cached_property
    def _observed_decimal_mark(self) -> str | None:
        votes = (mark for each in self._numbers if len(each.values) == 1 for mark in each.values)
        return locales.find_majority(votes, _MIN_AGREEMENT)

    @cached_property
    def _main_currency(self) -> str:
        counts = Counter(each.currency for each in self._numbers)
        return max(counts.keys() & locales.load_currency_codes(), key=lambda s: (counts[s], s), default="")

    @cached_property
    def _languages(self) -> list[str]:
        return locales.detect_languages(self._text)

    @staticmethod
    def _infer_from_currency(symbol: str, getter: locales.ConventionGetter) -> str | None:
        return locales.infer_currency_convention(symbol, getter) if symbol else None
