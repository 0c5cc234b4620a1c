"""A rule-based noun phrase chunker for English questions, driven by closed-class words.

Small models extract a question's objects poorly, and the prompt costs half as much as a view.
"""

import re
from typing import NamedTuple


def split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


INDEFINITE_DETERMINERS = split_words("a an any some")
DEMONSTRATIVES = split_words("this these")
AUXILIARIES = split_words("is are was were do does did can could will would should must may has have had")
QUESTION_WORDS = split_words("what which who whose where when why how")
_DETERMINERS = (
    INDEFINITE_DETERMINERS | DEMONSTRATIVES | split_words("the that those his her its their my our your each")
)
_PREPOSITIONS = split_words(
    "about above across after against along among around at atop before behind below beneath beside between "
    "beyond by during for from in inside into near next of off on onto opposite outside over past through "
    "to toward towards under underneath upon with within without"
)
_OTHER_FUNCTION_WORDS = split_words(
    "and or but than as if not there here it they he she i we you me be been being just right directly "
    "immediately closer closest nearer nearest farther farthest further furthest anywhere somewhere like "
    "relative compared please visible present shown seen written made held worn hidden "
    "given taken kept found anything something anyone someone anybody somebody"
)
_MODIFIER_PREPOSITIONS = split_words("with in wearing")
_RELATION_NOUNS = split_words("left right front relation comparison")
FUNCTION_WORDS = _DETERMINERS | _PREPOSITIONS | AUXILIARIES | QUESTION_WORDS | _OTHER_FUNCTION_WORDS

_WORD = re.compile(r"\"[^\"]{1,60}\"|\u201c[^\u201d]{1,60}\u201d|\w+(?:[-'\u2019./]\w+)*|[^\w\s]")
_CONTRACTION = re.compile(r"(what|where|who|how|when|there|it|that)['\u2019]s")
_PARTICIPLE = re.compile(r"\w{2,}(?:[^e]ed|ing)")
_NOUNS_LIKE_PARTICIPLES = split_words(
    "awning booking building ceiling clothing crossing drawing earring heading lettering marking meeting "
    "opening painting railing rating reading setting spring string swing warning writing"
)


class Phrase(NamedTuple):
    start: int  # offset in the question, after the determiner
    end: int
    determiner: str  # the preceding word, in lowercase; a question word counts as a determiner
    words: tuple[str, ...]  # in lowercase


def tokenize(question: str) -> list[tuple[str, int, int]]:
    """Return each word or punctuation mark in lowercase, with its span. Quoted text is one token."""
    tokens = []
    for match in _WORD.finditer(question):
        if contraction := _CONTRACTION.fullmatch(word := match[0].lower()):
            tokens += [(contraction[1], *match.span()), ("is", *match.span())]
        else:
            tokens.append((word, *match.span()))
    return tokens


def find_noun_phrases(question: str) -> list[Phrase]:
    tokens = tokenize(question)
    words = [word for word, _, _ in tokens]
    spans, index = [], 0
    while index < len(words) - 1:
        index += 1
        follows_there = words[index - 1] == "there" and words[index - 2] in AUXILIARIES
        if words[index - 1] in _DETERMINERS | {"what", "which", "many"} or follows_there:
            end = _find_phrase_end(words, index)
            if end > index:
                spans.append([index, end])
                index = end
    _drop_main_verb(words, spans)
    return [Phrase(tokens[a][1], tokens[b - 1][2], words[a - 1], tuple(words[a:b])) for a, b in spans]


def find_modifier_end(phrase: Phrase, question: str) -> int:
    """Return the end offset of `phrase` with its postmodifier, as in "man with a hat" or "girl in red"."""
    tokens = [token for token in tokenize(question) if token[1] >= phrase.end]
    words = [word for word, _, _ in tokens]
    if len(words) < 2 or words[0] not in _MODIFIER_PREPOSITIONS:
        return phrase.end
    start = 2 if words[1] in INDEFINITE_DETERMINERS else 1
    relation_indices = (index for index, word in enumerate(words) if word in _RELATION_NOUNS)
    end = _find_phrase_end(words[: next(relation_indices, len(words))], start)
    return tokens[end - 1][2] if end > start else phrase.end


def _find_phrase_end(words: list[str], start: int) -> int:
    end = start
    while end < len(words):
        word, next_word = words[end], words[end + 1] if end + 1 < len(words) else "?"
        if end == start:
            is_in_phrase = is_content_word(word) or word == "right"
        elif next_word == "than" or (word == "left" and next_word in ("of", "or")):
            is_in_phrase = False  # "is the van larger than the car", "is the van left of the car"
        elif word == "and":  # "the green and white sign"
            is_in_phrase = is_content_word(next_word)
        elif word == "can":  # "the soda can", but not "which animal can you see"
            is_in_phrase = words[start - 1] in _DETERMINERS and next_word not in ("be", "you", "i", "we")
        elif _PARTICIPLE.fullmatch(word) and word not in _NOUNS_LIKE_PARTICIPLES:
            is_in_phrase = is_content_word(
                next_word
            )  # "the blue parking sign", but not "the man standing there"
        else:
            is_in_phrase = is_content_word(word)
        if not is_in_phrase:
            break
        end += 1
    return end


def is_content_word(word: str) -> bool:
    return word not in FUNCTION_WORDS and (word[0].isalnum() or len(word) > 1)


def _drop_main_verb(words: list[str], spans: list[list[int]]) -> None:
    """Remove the verb from a phrase. After "does" it parses as a noun: "what does the sign say"."""
    auxiliary = next((index for index, word in enumerate(words) if word in ("do", "does", "did")), None)
    if auxiliary is None or not (later_spans := [span for span in spans if span[0] > auxiliary]):
        return
    if later_spans[0][0] != auxiliary + 2:  # the subject is a pronoun, as in "do you see"
        return
    # With a question word, the object has moved to the front, so the verb comes last.
    span = later_spans[-1] if auxiliary and later_spans[-1][1] - later_spans[-1][0] > 1 else later_spans[0]
    if span[1] - span[0] > 1:
        span[1] -= 1
