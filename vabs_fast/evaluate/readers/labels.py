"""Reads a label as one of a question's options, and keeps labels out of what the model is shown."""

import math
import re
from collections.abc import Sequence
from typing import Any

from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.metrics import normalize_answer
from vabs_fast.parsing.options import normalize_width
from vabs_fast.parsing.question import LETTERS


def is_blank(cell: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return cell in (None, "", []) or (isinstance(cell, float) and math.isnan(cell))


def parse_letter_index(label: str, count: int) -> int | None:
    """Returns the index that a label such as B, (b) or B. names, among `count` options."""
    letter = re.fullmatch(r"\(?([A-Z])[.)\u3001]?", normalize_width(label).strip().upper())
    return LETTERS.index(letter[1]) if letter and letter[1] in LETTERS[:count] else None


def find_option_index(answer: str, options: tuple[str, ...], lettered: Sequence[str] = ()) -> int:
    """Finds the option that an answer names by its text, its letter or both, and refuses if they differ."""
    exact = [index for texts in (options, lettered) for index, text in enumerate(texts) if text == answer]
    meant = set(
        exact or [index for index, option in enumerate(options) if option.casefold() == answer.casefold()]
    )
    if (index := parse_letter_index(answer, len(options))) is not None:
        meant.add(index)
    if not meant:
        meant = {
            index
            for index, option in enumerate(options)
            if answer.endswith(option)
            and parse_letter_index(answer.removesuffix(option), len(options)) == index
        }
    if len(meant) != 1:
        fault = "could mean more than one option" if meant else "is neither an option's text nor its letter"
        raise ValueError(f"the answer {answer!r} {fault}")
    return meant.pop()


def check_not_an_index(answer: str, options: tuple[str, ...]) -> None:
    """Refuses a number that is one option's text and another's position, counted from 0 or from 1."""
    if answer not in options:
        return
    for first in (0, 1):
        for position, option in enumerate(options, first):
            if answer == str(position) and option != answer:
                raise ValueError(
                    f"the answer {answer} could be the option {answer!r} or the position of {option!r}: "
                    "give the right option's letter"
                )


def check_targets(item: Item) -> None:
    """The model is shown each target's name, so none may say more of the answer than the question does."""
    options = item.orders[0]
    if options and all(any(_mentions(target, option) for target in item.targets) for option in options):
        return  # Targets that name every option favour none of them.
    labels = [options[label] if isinstance(label, int) else label for label in item.expected]
    for target in item.targets:
        suspects = [label for label in (*labels, *item.alternatives) if _mentions(target, label)]
        if not labels:  # With no answer column, this one may hold the answers.
            suspects = [option for option in options if normalize_answer(option) == normalize_answer(target)]
        if parse_letter_index(target, len(options)) is not None:
            suspects.append(target)
        if any(not _mentions(item.question, suspect) for suspect in suspects):
            raise ValueError(
                f"{target!r}, in the column of targets, would show the model the answer: "
                "name the object to zoom on without it, or call the column answer"
            )


def _mentions(text: str, phrase: str) -> bool:
    """Says whether the text holds the phrase. In the Latin script, it must match whole words."""
    words = normalize_answer(phrase)
    return bool(words and re.search(rf"(?<![a-z0-9]){re.escape(words)}(?![a-z0-9])", normalize_answer(text)))
