"""Finds the pages or images that a question names by position, such as "page 2" or "the last image"."""

import re

_CARDINAL_WORDS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_ORDINAL_WORDS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_NUMBERS = {
    word: number
    for words in (_CARDINAL_WORDS, _ORDINAL_WORDS)
    for number, word in enumerate(words.split(), 1)
} | {"thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90}

_TENS = r"(?:(?:twen|thir|for|fif|six|seven|eigh|nine)ty[- ])?"
_NOT_A_MEASURE = r"(?![.:/]\d| ?(?:%|\u00d7|(?:x|by) ?\d|(?:mm|cm|px|dpi|inch\w*|\w*pixels?)\b))"
_CARDINAL = rf"\b(?:\d{{1,6}}\b{_NOT_A_MEASURE}|{_TENS}(?:{_CARDINAL_WORDS.replace(' ', '|')})\b)"
_ORDINAL = rf"\b(?:\d{{1,6}}(?:st|nd|rd|th)|{_TENS}(?:{_ORDINAL_WORDS.replace(' ', '|')}))\b"
_POSITION = (
    rf"(?:(?:{_ORDINAL}|\bnext)[- ](?:(?:to|from)[- ](?:the )?)?last\b|\b(?:last|final|penultimate)\b"
    rf"|{_ORDINAL})"
)
_RANGE_WORD = r" ?[-\u2013\u2014] ?| (?:to|through|thru|until) "
_SEPARATOR = rf"(?:{_RANGE_WORD}|,? (?:and|or|&) |, ?)"
_QUOTATION = re.compile(r"\"[^\"]*\"|“[^”]*”|(?<!\w)'[^']*'(?!\w)")
_EXCLUSION = re.compile(r"\b(?:except|excluding|other than|apart from|besides|ignor\w+|skip\w*|but not)\b")
_END = re.compile(r" (?:onwards?|(?:and|or) (?:later|after|beyond)|(?:to|until) the (?:end|last page))\b")


def _compile_reference(noun: str) -> re.Pattern[str]:
    numbers = rf"{_CARDINAL}(?:{_SEPARATOR}(?:{noun} ?)?{_CARDINAL}){{0,50}}"
    positions = rf"{_POSITION}(?:(?: {noun})?{_SEPARATOR}(?:the )?{_POSITION}){{0,50}}"
    # "The first page that mentions tax" describes a page, and "each page 2 lines" has no page number.
    return re.compile(
        rf"(?<!\beach )(?<!\bper )(?<!\bevery )\b{noun} ?(?:number |no\.? ?|#)?(?P<numbers>{numbers})"
        rf"|(?:\b(?P<side>first|last|final) (?P<count>{_CARDINAL})|(?P<positions>{positions})) {noun}"
        r"(?!\w| (?:that|which|where|with|containing|showing|mentioning|to (?:mention|show|contain))\b)"
    )


# Pages take precedence, because "the second image on page 3" is on page 3.
_REFERENCES = (
    _compile_reference(r"(?:pages?|slides?|pg\.?|pp?\.)"),
    _compile_reference(r"(?:image|picture|photo|photograph|screenshot|scan)s?"),
)


def parse_page_references(question: str, page_count: int) -> list[int] | None:
    """Return the sorted indices, from 0, of the pages or images that `question` names, or None if none.

    Numbers outside 1 to `page_count` are ignored, so the result is never empty.
    """
    text = " ".join(_QUOTATION.sub("_", question).lower().split())
    all_numbers = set(range(1, page_count + 1))
    for pattern in _REFERENCES:
        included: set[int] | None = None
        excluded: set[int] = set()
        previous_end = 0
        for match in pattern.finditer(text):
            prefix, previous_end = text[previous_end : match.start()].removesuffix("the "), match.end()
            numbers = _resolve_reference(match, prefix, page_count)
            if _EXCLUSION.search(" ".join(prefix.split()[-3:])):
                excluded |= numbers
            else:
                included = (included or set()) | numbers
        if previous_end:
            selected = (all_numbers if included is None else included & all_numbers) - excluded
            return sorted(number - 1 for number in selected) or None
    return None


def _resolve_reference(match: re.Match[str], prefix: str, page_count: int) -> set[int]:
    """Return the page numbers, from 1, of one match, widened by a preposition at the end of `prefix`."""
    if match["count"]:
        count = min(_parse_number(match["count"]), page_count)
        first = 1 if match["side"] == "first" else page_count - count + 1
        numbers = set(range(first, first + count))
    else:
        numbers = _parse_list(match["numbers"] or match["positions"], page_count)
    if not numbers:
        return numbers
    low, high = min(numbers), max(numbers)
    if prefix.endswith("after "):
        low, high = high + 1, page_count
    elif prefix.endswith("before "):
        low, high = 1, low - 1
    elif prefix.endswith("up to "):
        low = 1
    elif _END.match(match.string, match.end()):
        high = page_count
    elif not (prefix.endswith("between ") and match[0].startswith(("pages", "slides", "pp"))):
        return numbers
    return set(range(low, min(high, page_count) + 1))


def _parse_list(text: str, page_count: int) -> set[int]:
    numbers: set[int] = set()
    previous = 0
    for is_range, term in re.findall(
        rf"(?:({_RANGE_WORD})(?:the |(?!{_POSITION}|{_CARDINAL})[a-z.]+ ?)?)?({_POSITION}|{_CARDINAL})", text
    ):
        number = _parse_number(term)
        if term.endswith(("last", "final", "penultimate")):
            number = page_count + 1 - (2 if term.startswith(("next", "penultimate")) else number or 1)
        numbers |= {number, *range(previous, min(number, page_count + 1))} if is_range else {number}
        previous = number
    return numbers


def _parse_number(text: str) -> int:
    return sum(
        int(word) if word.isdigit() else _NUMBERS.get(word, 0) for word in re.findall(r"\d+|[a-z]+", text)
    )
