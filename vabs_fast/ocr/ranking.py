"""Ranks texts by their lexical match with a query."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import regex

from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS

# Chinese and Japanese have no spaces, so each character is a word.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}\p{Hiragana}\p{Katakana}]+", regex.V1)
_STEM_LENGTH = 6
_SATURATION = 1.2  # BM25's k1


def extract_terms(text: str) -> list[str]:
    """Return the approximate stems of the words of `text`, without English function words."""
    words = (word for word in _WORD.findall(text.casefold()) if word not in FUNCTION_WORDS)
    return [word[:_STEM_LENGTH].removesuffix("s") if word.isalpha() else word for word in words]


def compute_bm25(texts: Sequence[str], query: str) -> list[float]:
    """Return each text's BM25 score, without length normalization, on words and bigrams."""
    query_terms = set(_extract_ngrams(query))
    counts = [Counter(filter(query_terms.__contains__, _extract_ngrams(text))) for text in texts]
    frequencies = Counter(term for count in counts for term in count)
    return [
        math.fsum(
            math.log(1 + len(texts) / frequencies[term]) * n / (n + _SATURATION) for term, n in count.items()
        )
        for count in counts
    ]


def _extract_ngrams(text: str) -> list[str]:
    terms = extract_terms(text)
    return terms + [f"{first} {second}" for first, second in pairwise(terms)]
