"""Scores and choice probabilities from the first token's `top_logprobs`, or from a reply's text."""

import math
import re
from collections.abc import Sequence

import numpy as np

from vabs_fast.backends.base import ScoringRule

type TokenLogprobs = list[tuple[str, float]]

_TEXT_LOGPROB = math.log(0.9)  # Text carries no probability, so a generated word gets a moderate one.
_MIN_UNLISTED_MASS = 1e-8  # A log-probability of 0 was rounded: it does not exclude the other tokens.


def compute_score(top_logprobs: TokenLogprobs, rule: ScoringRule) -> float:
    bound = _compute_unlisted_bound(top_logprobs, unlisted_count=1)
    if rule.reduction == "sum_logs":
        return sum(max(_compute_logprob(top_logprobs, [word]), bound) for word in rule.positive)
    positive = max(_compute_logprob(top_logprobs, rule.positive), bound)
    if rule.reduction == "positive":
        return positive
    return positive - max(_compute_logprob(top_logprobs, rule.negative), bound)


def compute_probabilities(top_logprobs: TokenLogprobs, choices: Sequence[str]) -> list[float]:
    logprobs = np.array([_compute_logprob(top_logprobs, [choice]) for choice in choices])
    bound = _compute_unlisted_bound(top_logprobs, unlisted_count=max(1, int(np.isinf(logprobs).sum())))
    logprobs = logprobs.clip(min=bound - 1e-3)  # The offset keeps a listed choice above an unlisted one.
    return np.exp(logprobs - np.logaddexp.reduce(logprobs)).tolist()


def has_probability_mass(top_logprobs: TokenLogprobs, words: Sequence[str]) -> bool:
    """Return whether `words` have more than 0.001 times the probability of the top token."""
    max_logprob = max(logprob for _, logprob in top_logprobs)
    return _compute_logprob(top_logprobs, words) > max_logprob + math.log(1e-3)


def parse_scored_word(text: str, rule: ScoringRule) -> TokenLogprobs:
    """Return the word of `rule` that starts `text`. If none does, both classes get probability 0.5."""
    word = _find_leading_word(text, (*rule.positive, *rule.negative))
    if word is None:
        return [(words[0], math.log(0.5)) for words in (rule.positive, rule.negative) if words]
    return [(word, _TEXT_LOGPROB)]


def parse_choice(text: str, choices: Sequence[str]) -> TokenLogprobs:
    """Return the choice that starts `text`, else the only choice in it, else an empty list."""
    if choice := _find_leading_word(text, choices):
        matches = {choice}
    else:
        matches = {choice for choice in choices if re.search(_build_word_pattern(choice), text)}
    return [(matches.pop(), _TEXT_LOGPROB)] if len(matches) == 1 else []


def _find_leading_word(text: str, words: Sequence[str]) -> str | None:
    text = re.sub(r"^\W*(answer\W+)?", "", text, flags=re.IGNORECASE)
    return next((word for word in words if re.match(_build_word_pattern(word), text)), None)


def _build_word_pattern(word: str) -> str:
    """Match `word` as a whole word. In "A red van" and "I think", the capital is not an option letter."""
    if word in ("A", "I"):
        return rf"(?<!\w){word}(?![\w']| (?!is\b|or\b|and\b)[a-z])"
    return rf"(?<!\w){re.escape(word)}(?!\w)" if len(word) == 1 else rf"(?<!\w)(?i:{re.escape(word)})(?!\w)"


def _compute_unlisted_bound(top_logprobs: TokenLogprobs, unlisted_count: int) -> float:
    """Bound an unlisted word's log-probability by every listed one, and by its share of the unlisted mass."""
    listed_mass = sum(math.exp(min(logprob, 0)) for _, logprob in top_logprobs)
    unlisted_mass = max(1 - listed_mass, _MIN_UNLISTED_MASS)
    return min(math.log(unlisted_mass / unlisted_count), *(logprob for _, logprob in top_logprobs))


def _compute_logprob(top_logprobs: TokenLogprobs, words: Sequence[str]) -> float:
    """Return the total log-probability of `words`, ignoring case and leading spaces; -inf if unlisted."""
    normalized = set(map(_normalize_case, words))
    logprobs = [
        logprob
        for token, logprob in top_logprobs
        if _normalize_case(token.strip().lstrip("\u0120\u2581")) in normalized
    ]
    return float(np.logaddexp.reduce(logprobs)) if logprobs else -math.inf


def _normalize_case(word: str) -> str:
    """Keep the case of a single letter: a lowercase one is usually an article, not an option."""
    return word if len(word) == 1 else word.lower()
