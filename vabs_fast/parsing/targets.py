"""Target extraction by the model, with a few-shot prompt."""

import re

from vabs_fast.backends.base import Backend, Prompt, SamplingParams, generate_one

MAX_TARGETS = 16
MAX_PARSED_TARGETS = 4

_EXAMPLES = {
    "What is the color of the kite?": "kite",
    "Is the blue bench on the left or right side of the fountain?": "blue bench, fountain",
    "What is written on the wooden door?": "wooden door",
    "What material is the girl's bracelet made of?": "girl's bracelet",
    "How many ducks are there?": "ducks",
    "Which is closer to the camera, the ladder or the yellow crane?": "ladder, yellow crane",
}
_INSTRUCTION = "List the objects to look for in a photo to answer each question.\n\n" + "".join(
    f"Question: {question}\nObjects: {objects}\n\n" for question, objects in _EXAMPLES.items()
)
_ARTICLE = re.compile(r"^(the|an?) ", re.IGNORECASE)
_LEADING_PREPOSITION = re.compile(r"^(right )?(next to|beside|near|under|behind|above|below) ", re.I)
# An attribute or a direction is not a search target.
_NON_OBJECT = re.compile(
    r"image|picture|photo|scene|it|this|colou?r|(left|right)( side)?|side"
    r"|(\w+ )?number|name|text|letters|words?",
    re.IGNORECASE,
)


def extract_targets(question: str, backend: Backend) -> list[str]:
    """Return only the phrases that occur in `question`, since a small model hallucinates others."""
    prompt = Prompt((f"{_INSTRUCTION}Question: {question}",), "Objects:")
    items = generate_one(backend, prompt, SamplingParams(24, stop=("\n",))).text.split(",")
    phrases = (strip_article(_LEADING_PREPOSITION.sub("", phrase.strip(' ."?'))) for phrase in items)
    mentions = [
        match.span()
        for phrase in phrases
        if phrase and not _NON_OBJECT.fullmatch(phrase)
        for match in re.finditer(_build_phrase_pattern(phrase), question, re.IGNORECASE)
    ]
    # Mentions that overlap, or that a possessive joins, are one object.
    spans: list[tuple[int, int]] = []
    for start, end in sorted(mentions):
        if spans and question[spans[-1][1] : start].strip() in ("", "'s", "\u2019s"):
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return list(dict.fromkeys(question[start:end] for start, end in spans))[:MAX_PARSED_TARGETS]


def _build_phrase_pattern(phrase: str) -> str:
    """Match `phrase` as whole words, allowing any articles that the model omitted between them."""
    return r"(?<!\w)" + r"\s+(?:(?:the|an?)\s+)?".join(map(re.escape, phrase.split())) + r"(?!\w)"


def strip_article(target: str) -> str:
    """Remove a leading article, since the prompt templates supply their own."""
    return _ARTICLE.sub("", target.strip())
