"""Lookups in Babel's CLDR data: currencies, month names, magnitude words, and each locale's conventions."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from babel import Locale, UnknownLocaleError, localedata, numbers
from babel.core import get_global

# Month names and magnitude words are known in these languages. If two disagree, the earlier is the default.
LANGUAGES = (
    *("en", "de", "fr", "es", "it", "pt", "nl", "pl", "cs", "sk", "hu", "ro", "sv", "da", "no", "fi", "tr"),
    *("id", "ms", "vi", "el", "ru", "uk", "bg", "ar", "he", "hi", "th", "zh", "ja", "ko"),
)
_MIN_REGIONAL_AGREEMENT = 2 / 3
_MIN_LANGUAGE_PROBABILITY, _MIN_LANGUAGE_ODDS = 0.3, 4
_LANGUAGE_SAMPLE_LENGTH = 2000

type ConventionGetter = Callable[[Locale], str]


def get_decimal_mark(locale: Locale) -> str:
    return numbers.get_decimal_symbol(locale)


def get_date_order(locale: Locale) -> str:
    """Return "DMY", "MDY" or "YMD"."""
    return "".join(dict.fromkeys(re.findall("[dMy]", locale.date_formats["short"].pattern))).upper()


def find_majority(votes: Iterable[str], min_fraction: float) -> str | None:
    counts = Counter(votes)
    return next((vote for vote, count in counts.items() if count >= min_fraction * counts.total()), None)


def detect_languages(text: str) -> list[str]:
    """Return the plausible languages of `text`, most probable first, or none if it has too few words."""
    words = re.findall(r"[^\W\d_]{2,}", text[:_LANGUAGE_SAMPLE_LENGTH])
    ranking = _load_language_identifier().rank(" ".join(words)) if words else [("", 0)]
    if (top_probability := ranking[0][1]) < _MIN_LANGUAGE_PROBABILITY:
        return []
    return [
        language for language, probability in ranking if probability * _MIN_LANGUAGE_ODDS > top_probability
    ]


def infer_language_convention(languages: Iterable[str], getter: ConventionGetter) -> str | None:
    """Return the convention that all of `languages` share, or None."""
    conventions = {_get_language_convention(language, getter) for language in languages}
    return conventions.pop() if len(conventions) == 1 else None


def infer_currency_convention(symbol: str, getter: ConventionGetter) -> str | None:
    """Return the convention of the territories that use `symbol`, or None if they differ, as for "$"."""
    conventions = {
        find_majority(map(getter, _load_currency_locales()[code]), _MIN_REGIONAL_AGREEMENT)
        for code in load_currency_codes()[symbol]
    }
    return conventions.pop() if len(conventions) == 1 else None


def has_three_decimals(symbol: str) -> bool:
    return any(numbers.get_currency_precision(code) == 3 for code in load_currency_codes()[symbol])


@functools.cache
def load_currency_codes() -> Mapping[str, set[str]]:
    """Map each ISO code and local symbol to its currencies. A single letter is too ambiguous to be one."""
    codes = defaultdict(set)
    for code, locales in _load_currency_locales().items():
        for symbol in (code, *(numbers.get_currency_symbol(code, locale) for locale in locales)):
            symbol = re.sub("[\u200b-\u200f]", "", symbol).removesuffix(".")
            if len(symbol) > 1 or (symbol and not symbol.isalpha()):
                codes[symbol].add(code)
    return dict(codes)


@functools.cache
def load_month_numbers() -> Mapping[str, int]:
    """Map each case-folded month name or abbreviation to its number."""
    months: dict[str, int] = {}
    for language in (*LANGUAGES, "en_GB"):
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                for number, name in Locale(*language.split("_")).months[context][width].items():
                    months.setdefault(name.casefold().removesuffix("."), number)
    return months


@functools.cache
def load_magnitudes() -> Mapping[str, Mapping[str, int]]:
    """Map each case-folded word such as "mio" or "lakh" to its factor in each language that has it."""
    magnitudes = defaultdict[str, dict[str, int]](dict)
    for name in ("en_GB", "en_IN", *LANGUAGES):
        locale = Locale(*name.split("_"))
        for patterns in (each for form in locale.compact_decimal_formats.values() for each in form.values()):
            for factor, pattern in patterns.items():
                if match := re.fullmatch(r"0\s?([^\W\d]+)(?:'\.')?", pattern.pattern):
                    magnitudes[match[1].casefold()].setdefault(locale.language, int(factor))
    return dict(magnitudes)


@functools.cache
def _get_language_convention(language: str, getter: ConventionGetter) -> str | None:
    """Return None if the regional variants differ from the default locale, as English dates do."""
    names = [name for name in localedata.locale_identifiers() if name.partition("_")[0] == language]
    majority = find_majority((getter(Locale.parse(name)) for name in names), _MIN_REGIONAL_AGREEMENT)
    return majority if majority == getter(Locale(language)) else None


@functools.cache
def _load_currency_locales() -> Mapping[str, list[Locale]]:
    """Map each current currency to the main locale of its issuer, or of each member of its union."""
    locales = defaultdict[str, dict[str, Locale]](dict)
    for territory in get_global("territory_currencies"):
        for code in numbers.get_territory_currencies(territory):
            with suppress(UnknownLocaleError):
                locales[code][territory] = Locale.parse(f"und_{territory}")
    # An ISO 4217 code starts with its issuer's territory code.
    return {
        code: [users[code[:2]]] if code[:2] in users and code != "EUR" else list(users.values())
        for code, users in locales.items()
        if users
    }


@functools.cache
def _load_language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(LANGUAGES)
    return identifier
