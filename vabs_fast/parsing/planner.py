"""Derives a question's search targets, if any, from its words."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from vabs_fast.backends.base import Backend
from vabs_fast.parsing.noun_phrases import (
    AUXILIARIES,
    DEMONSTRATIVES,
    FUNCTION_WORDS,
    INDEFINITE_DETERMINERS,
    QUESTION_WORDS,
    Phrase,
    find_modifier_end,
    find_noun_phrases,
    split_words,
    tokenize,
)
from vabs_fast.parsing.options import has_quoted_options
from vabs_fast.parsing.question import Question
from vabs_fast.parsing.targets import MAX_PARSED_TARGETS, extract_targets

# A phrase with one of these heads names an attribute, a region, or the picture itself.
_NON_OBJECT_NOUNS = split_words(
    "color colour shape size material kind type sort style pattern brand way direction purpose meaning "
    "side left right top bottom middle center centre corner edge front back end foot half part position "
    "location foreground background distance camera viewer answer question option letter "
    "image picture photo photograph scene shot frame view video clip screenshot scan page document "
    "subject theme topic gist idea mood atmosphere weather season setting place caption description summary "
    "content contents thing things object objects"
)
# Alone, these refer to any text. With a modifier they name a target: "the serial number".
_TEXT_NOUNS = split_words("number numbers name text word words letters message writing")
_COMPARISON_WORDS = split_words(
    "or than relative relation compared closer nearer farther further same both difference"
)
_CROSS_REFERENCE_WORDS = split_words(
    "compare similar similarity different differ differs differences match matches previous "
    "preceding other others"
)
_QUANTITY_WORDS = split_words(
    "more fewer less only two three four five six seven eight nine ten several multiple"
)
_LOCATION_WORDS = split_words("position positioned located location")
_OPPOSITE_DIRECTIONS = (split_words("left right"), split_words("above below"))
# The reference object of a comparison follows the last of these words.
_RELATION_WORDS = split_words("left right above below than relative relation compared")
# These aggregate over the whole picture, so no single crop answers the question.
_AGGREGATE_WORDS = split_words(
    "all every everything each most least highest lowest largest smallest biggest tallest longest shortest "
    "maximum minimum average sum trend"
)
_ENGLISH_MARKERS = QUESTION_WORDS | AUXILIARIES | split_words("the this")
_MAX_QUESTION_LENGTH = 2000  # A question with more characters is a task for the whole picture.


class Plan(NamedTuple):
    targets: tuple[str, ...] = ()  # empty for a question about the whole picture
    asks_presence: bool = False  # whether the answer is No if the target is absent
    is_local: bool = False  # whether a crop of one target is enough for the answer
    asks_location: bool = False  # whether the targets' locations are enough for the answer


def plan_question(question: Question, given_targets: Sequence[str], backend: Backend) -> Plan:
    """`given_targets` override the parsed ones. The model extracts targets only from non-English text."""
    if len(question.text) > _MAX_QUESTION_LENGTH:
        return Plan(tuple(given_targets))
    words = _list_words(question.text)
    if not _ENGLISH_MARKERS.intersection(words) and len(FUNCTION_WORDS.intersection(words)) < 2:
        return Plan(tuple(given_targets or extract_targets(question.text, backend)))
    # Instructions on how to answer often follow the question mark, and name nothing in the picture.
    text = re.split(r"(?<=\?)\s", question.text)[0]
    # Earlier sentences are context, and are used only if the question itself names no object.
    last_sentence = re.split(r"(?<=[.!])\s+(?=[A-Z])", text)[-1]
    if last_sentence.endswith("?") and _find_objects(last_sentence):
        text = last_sentence
    words = _list_words(text)
    objects = _find_objects(text)
    is_yes_no = words[0] in AUXILIARIES and "or" not in words
    asks_presence = (
        is_yes_no and bool(objects) and objects[0].determiner in INDEFINITE_DETERMINERS | {"there"}
    )
    if asks_presence and _QUANTITY_WORDS.intersection(words):
        return Plan(tuple(given_targets))
    if not asks_presence:
        objects = [phrase for phrase in objects if not _is_generic(phrase)] or objects
    if given_targets:
        targets = tuple(given_targets)
    elif asks_presence:  # The whole phrase, such as "a dog on the sofa", must be present.
        targets = (text[objects[0].start : objects[-1].end],)
    elif _AGGREGATE_WORDS.intersection(words):
        return Plan()
    else:
        if is_yes_no or _COMPARISON_WORDS.intersection(words):
            spans = _find_compared_spans(objects, text)
        else:  # The other objects only locate the first.
            spans = [(phrase.start, phrase.end) for phrase in objects[:1]]
        targets = tuple(dict.fromkeys(text[start:end] for start, end in spans))[:MAX_PARSED_TARGETS]
    # In "the left tower", the direction is part of the target's name.
    other_words = {*words, *_list_words(" ".join(question.options))} - set(_list_words(" ".join(targets)))
    has_directions = any(pair <= other_words for pair in _OPPOSITE_DIRECTIONS)
    asks_location = has_directions or bool(_LOCATION_WORDS.intersection(words)) or words[0] == "where"
    is_single = len(targets) == 1
    # A prompt that only quotes the question may request something about the whole picture.
    is_local = is_single and not asks_location and not has_quoted_options(question.text)
    return Plan(targets, asks_presence and is_single, is_local, asks_location)


def is_comparison(question: str) -> bool:
    return bool((_COMPARISON_WORDS - {"or"} | _CROSS_REFERENCE_WORDS).intersection(_list_words(question)))


def extract_query(question: str) -> str:
    """Return the line that asks, without any instructions on how to answer that follow or precede it."""
    asking = re.search(r"^.*[?\uff1f]", question[:_MAX_QUESTION_LENGTH], re.MULTILINE)
    return asking[0] if asking else question[:_MAX_QUESTION_LENGTH].partition("\n")[0]


def _find_compared_spans(objects: Sequence[Phrase], text: str) -> list[tuple[int, int]]:
    """Return the spans of the compared objects. The other objects only describe them."""
    tokens = tokenize(text)
    for word, start, _ in reversed(tokens):
        is_in_phrase = any(phrase.start <= start < phrase.end for phrase in objects)
        later_objects = [phrase for phrase in objects if phrase.start > start]
        if word in _RELATION_WORDS and not is_in_phrase and 0 < len(later_objects) < len(objects):
            return [
                (phrase.start, find_modifier_end(phrase, text)) for phrase in (objects[0], later_objects[0])
            ]
    is_list = "," in text
    return [(phrase.start, phrase.end) for phrase in (objects if is_list else [*objects[:1], *objects[-1:]])]


def _list_words(text: str) -> list[str]:
    return [word for word, _, _ in tokenize(text)]


def _find_objects(text: str) -> list[Phrase]:
    words = _list_words(text)
    return [phrase for phrase in find_noun_phrases(text) if _is_object(phrase, words)]


def _is_generic(phrase: Phrase) -> bool:
    """A noun after "which" is the answer's category, and a label is identified by its object."""
    return phrase.determiner in QUESTION_WORDS or phrase.words in (("label",), ("tag",))


def _is_object(phrase: Phrase, words: Sequence[str]) -> bool:
    if phrase.words[-1] in _NON_OBJECT_NOUNS or (len(phrase.words) == 1 and phrase.words[0] in _TEXT_NOUNS):
        return False
    # "This receipt" is the picture, and what is counted may be anywhere in it.
    if phrase.determiner in DEMONSTRATIVES | {"many"}:
        return False
    # "Is this a kitchen?" and "what animal is it?" classify the picture.
    pairs = pairwise(words)
    is_classification = any(verb in ("is", "was") and subject in ("this", "it") for verb, subject in pairs)
    return not (is_classification and phrase.determiner in INDEFINITE_DETERMINERS | QUESTION_WORDS)
