"""Generates an answer from given views, with the model's probability for it."""

import contextlib
import math
import re
from typing import NamedTuple

import numpy as np

from vabs_fast.backends.base import (
    Backend,
    Generation,
    InspectableBackend,
    Parts,
    Prompt,
    SamplingParams,
    TextCallback,
    generate_one,
)
from vabs_fast.errors import InputError
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS
from vabs_fast.parsing.question import LETTERS, Question
from vabs_fast.parsing.targets import strip_article
from vabs_fast.scoring.crop_scorer import AttentionQuery
from vabs_fast.scoring.prompts import build_choice_prompt

_MAX_BRIEF_TOKENS = 3  # An answer this short may be a word from the question.
_MAX_SCORED_TOKENS = 16  # Only this many are scored, or length alone would make an answer improbable.
_MAX_DEBIASED_PROBABILITY = 0.95
_OPTION_CROSS_REFERENCE = re.compile(r"(?i:\bthe above\b)|\b[A-Z]\)? (and|or|&) \(?[A-Z]\b")


class Answer(NamedTuple):
    text: str
    choice: int | None = None
    probabilities: list[float] | None = None  # of each option
    probability: float | None = None  # of `text`; None if the backend gives no log-probabilities
    token_count: int = 0
    truncated: bool = False


def generate_answer(
    question: Question,
    parts: Parts,
    backend: Backend,
    max_tokens: int,
    on_text: TextCallback | None = None,
    predictions: tuple[str, ...] = (),
) -> Answer:
    preface = f"{question.context}\n" if question.context else ""
    if question.options:
        prompt = build_choice_prompt(parts, question, preface)
        (probabilities,) = backend.score_choices([prompt], LETTERS[: len(question.options)])
        return _select_option(question, probabilities)
    prompt = Prompt((*parts, preface + question.text))
    generation = generate_one(
        backend, prompt, SamplingParams(max_tokens, on_text=on_text, predictions=predictions)
    )
    return Answer(
        generation.text,
        probability=compute_content_probability(generation, question.text),
        token_count=generation.token_count,
        truncated=generation.finish_reason == "length",
    )


def _select_option(question: Question, probabilities: list[float]) -> Answer:
    choice = probabilities.index(max(probabilities))
    return Answer(question.options[choice], choice, probabilities, probabilities[choice])


def compute_content_probability(generation: Generation, question: str) -> float | None:
    """Return the joint probability of the tokens that are neither function words nor words of `question`."""
    if not generation.tokens:
        return None
    question_words = re.findall(r"\w+", question.lower())
    ignored = FUNCTION_WORDS.union(word for word in question_words if not word.isdigit()) - {
        "yes",
        "no",
        "not",
    }
    text = "".join(generation.tokens).lower()
    # A word may span several tokens, so each token is classified by the word that contains it.
    is_ignored = [False] * len(text)
    for word in re.finditer(r"\w+", text):
        is_ignored[slice(*word.span())] = [word[0] in ignored] * len(word[0])
    word_logprobs, content_logprobs, end = [], [], 0
    for token, logprob in zip(generation.tokens, generation.logprobs, strict=True):
        start, end = end, end + len(token.lower())
        if letter := re.search(r"\w", text[start:end]):
            word_logprobs.append(logprob)
            content_logprobs += [] if is_ignored[start + letter.start()] else [logprob]
    # A valid answer to "left or right?" has only words of the question. A sentence of them is an echo.
    if not content_logprobs and ("or" in question_words or len(word_logprobs) <= _MAX_BRIEF_TOKENS):
        content_logprobs = word_logprobs
    return math.exp(sum(content_logprobs[:_MAX_SCORED_TOKENS])) if content_logprobs else 0.0


def debias_option_order(answer: Answer, question: Question, parts: Parts, backend: Backend) -> Answer:
    """Return the geometric mean of `answer`, the answer with reversed options, and one without letters.

    An uncertain small model prefers A or B whatever they stand for. A local model has `parts` in its KV
    cache, so the extra prompts cost only their text. An endpoint is skipped.
    """
    options = question.options
    if not answer.probabilities or max(answer.probabilities) >= _MAX_DEBIASED_PROBABILITY:
        return answer
    if not isinstance(backend, InspectableBackend) or any(map(_OPTION_CROSS_REFERENCE.search, options)):
        return answer
    reversed_answer = generate_answer(question._replace(options=options[::-1]), parts, backend, 0)
    assert reversed_answer.probabilities
    distributions = [answer.probabilities, reversed_answer.probabilities[::-1]]
    words = [strip_article(option) for option in options]
    if all(word.isalpha() and len(word) > 1 for word in words):
        text = "\n".join(filter(None, (question.context, AttentionQuery.from_question(question.text).text)))
        with contextlib.suppress(InputError):  # Only single-token words can be scored.
            distributions += backend.score_choices([Prompt((*parts, text))], words)
    mean = np.exp(np.log(np.array(distributions) + 1e-6).mean(0))
    return _select_option(question, (mean / mean.sum()).tolist())
