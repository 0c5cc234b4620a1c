"""Validates a question, and separates any inline options from its text."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from vabs_fast.errors import InputError
from vabs_fast.parsing.options import find_lettered_list, normalize_width

MAX_CHARACTERS = 100_000
LETTERS = ascii_uppercase


class Question(NamedTuple):
    text: str
    options: tuple[str, ...] = ()
    context: str = ""  # used only in the answer's prompt


def validate_text(name: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{name} must be text and not empty, but is {text!r:.60}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode") from None
    return text


def validate_texts(name: str, texts: str | Iterable[object]) -> list[str]:
    """Treat a single string as a list of one text."""
    return [validate_text(name, text) for text in ([texts] if isinstance(texts, str) else texts)]


def parse_question(text: str, options: Sequence[object] | None = None) -> Question:
    """Extract inline options if `options` is None. An empty `options` keeps the question open."""
    full_text = _normalize_spaces(validate_text("the question", text))
    inline = find_lettered_list(full_text)
    if options is None or len(options) == 0:
        if inline and inline.is_choice and options is None:
            return Question(inline.question, inline.entries)
        return Question(full_text)
    if isinstance(options, str) or not 2 <= len(options) <= len(LETTERS):
        raise InputError(f"options must be a list of 2 to {len(LETTERS)} texts")
    numbers_as_text = (str(o) if isinstance(o, int | float) else o for o in options)
    given_options = tuple(map(_normalize_spaces, validate_texts("an option", numbers_as_text)))
    return Question(
        inline.question if inline and inline.entries == given_options else full_text, given_options
    )


def match_option(reply: str, options: Sequence[str]) -> int | None:
    """Return the index of the option that `reply` names by its letter, its text, or both."""
    reply = re.sub(r"^\\boxed\{(.*)\}$", r"\1", normalize_width(reply).strip(" *$\n"))
    letter = re.match(r"\(?([A-Z])(?:[.):\u3001](?![A-Za-z0-9])|$)", reply)
    if letter and letter[1] in LETTERS[: len(options)]:
        return LETTERS.index(letter[1])
    texts = [normalize_width(option).casefold().rstrip(".") for option in options]
    return texts.index(text) if (text := reply.casefold().rstrip(".")) in texts else None


def parse_multiple_choice(text: str) -> Question:
    """Parse a question that is known to be multiple-choice, even if its list is ambiguous."""
    if not (inline := find_lettered_list(_normalize_spaces(validate_text("the question", text)))):
        raise InputError("the question lists no options, such as (A) red (B) white")
    return Question(inline.question, inline.entries)


def _normalize_spaces(text: str) -> str:
    return text.replace("\xa0", " ").strip()  # Pasted text often contains no-break spaces.
