"""Corrects an open answer from the printed text: the model selects the words, and OCR spells them."""

import re

from vabs_fast.media import Box
from vabs_fast.ocr import PageText, Span, extract_terms, locate_span, normalize_text
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS
from vabs_fast.scoring.answer import Answer

_PUNCTUATION = " .,;:!?\"'\u201c\u201d"
_MIN_CODE_SIMILARITY, _MIN_WORD_SIMILARITY = 0.6, 0.8
_MAX_DOUBTFUL_PROBABILITY = 0.85
_MIN_PART_LENGTH = 3
_MAX_BARE_WORD_COUNT = 3  # A longer answer that repeats the question's words is a sentence.


def extract_value(answer: str, question: str) -> str:
    """Return the part of `answer` that may be printed: in "The code is AB 12.", that is "AB 12"."""
    question_terms = set(extract_terms(question))
    words = list(re.finditer(r"\S+", answer))
    if len(words) > _MAX_BARE_WORD_COUNT and question_terms.intersection(extract_terms(answer)):
        if quoted := re.search(r'["\u201c]([^"\u201d]+)["\u201d]', answer):
            return quoted[1].strip(_PUNCTUATION)
        # The value starts at the first content word after the last word of the question.
        repeats = [word for word in words if set(extract_terms(word[0])) & question_terms]
        rest = [word for word in words if word.start() > repeats[-1].start()] if repeats else words
        content = [word for word in rest if word[0].strip(_PUNCTUATION) not in FUNCTION_WORDS]
        answer = answer[content[0].start() :] if content else answer
    return answer.strip(_PUNCTUATION)


def is_code(value: str) -> bool:
    """Return whether `value` has digits or a run of capitals, so that it was probably read from print."""
    return any(map(str.isdigit, value)) or bool(re.search(r"\b[A-Z]{2,}\b", value))


def locate_answer(answer: Answer, question: str, page: PageText, region: Box | None = None) -> Span | None:
    return locate_span(extract_value(answer.text, question), page, region)


def correct_answer(
    answer: Answer, question: str, span: Span | None, is_cut: bool = False, completes_codes: bool = False
) -> Answer:
    """Replace a value that was misread, or read only in part, with the printed one.

    `is_cut` says that a crop's edge cuts the span. `completes_codes` is for a photo, where a part of a code
    is seldom the intended answer.
    """
    if not span or answer.choice is not None or answer.truncated:
        return answer
    value, printed = extract_value(answer.text, question), span.text.strip(_PUNCTUATION)
    probability = 1 if answer.probability is None else answer.probability
    if value.casefold() in ("yes", "no"):
        return answer
    if span.similarity == 1:
        should_replace, printed = True, value
    elif span.is_superstring:
        should_replace = is_cut or (completes_codes and _is_part_of_code(value, printed))
        should_replace |= probability < _MAX_DOUBTFUL_PROBABILITY and _stops_inside_number(value, printed)
    else:
        should_replace = _is_misspelling(value, probability, span)
    if not should_replace:
        return answer
    start, _, end = answer.text.rpartition(value)
    # A bare value is not a sentence, so it keeps a final period only if that is printed.
    if not start and end == "." and not span.text.endswith("."):
        end = ""
    return answer._replace(text=start + printed + end)


def _is_alphanumeric_code(text: str) -> bool:
    return text.isupper() and any(map(str.isdigit, text))


def _is_part_of_code(value: str, printed: str) -> bool:
    is_distinctive = len(value) >= _MIN_PART_LENGTH or value.isupper()
    return is_distinctive and is_code(value) and _is_alphanumeric_code(printed)


def _stops_inside_number(value: str, printed: str) -> bool:
    """A whole part of a word may be intended, as the year of a date is, and so may its last digits."""
    return (
        len(value) >= _MIN_PART_LENGTH
        and printed.startswith(value)
        and printed[len(value) - 1 :][:2].isdigit()
    )


def _is_misspelling(value: str, probability: float, span: Span) -> bool:
    """A word or a number may be a computed answer that merely resembles the print. A code cannot."""
    if _is_alphanumeric_code(span.text) and is_code(value):
        return probability < span.confidence and span.similarity >= _MIN_CODE_SIMILARITY
    is_near = abs(len(normalize_text(value)) - len(normalize_text(span.text))) <= 1
    return is_near and probability < _MAX_DOUBTFUL_PROBABILITY and span.similarity >= _MIN_WORD_SIMILARITY
