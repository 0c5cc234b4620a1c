"""How right an open answer is, from 0 to 1. Benchmarks and training rewards share these."""

import math
import re
import unicodedata
from collections.abc import Callable
from statistics import fmean

from vabs_fast.errors import InputError, require_extra
from vabs_fast.evaluate.equivalence import is_equivalent

_NUMBER = re.compile(
    r"(?<![\w.^])(?<!\^\{)[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
)
# A number keeps its sign and its decimals. Chinese and Japanese have no spaces, so a character is a token.
_TOKEN = re.compile(r"(?:(?<!\S)-?\.?)?\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+")
_LETTER = r"[(\[]?[A-Z][.)\]]?"


def _fold_case(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_answer(text: str) -> str:
    """Drops case, quotes, a closing stop and a leading article. Signs and decimal points stay."""
    return re.sub(r"^(the|an?) ", "", _fold_case(text).rstrip(".! ").strip("\"'").rstrip(".! "))


def parse_letters(text: str) -> set[str]:
    """Reads "A, C", "(a) and (c)", "AC" or "B. red". A letter inside a sentence is only a word."""
    text = re.sub(r"(?i)^answers?:", "", text.strip(" *\n")).strip(" *\n")
    if re.fullmatch(r"[A-Z]+\.?", text) and len(set(text)) == len(text):
        return set(text) - {"."}
    words = [word for word in re.split(r"[\s,;/&]+", text.upper()) if word not in ("", "AND")]
    if all(re.fullmatch(_LETTER, word) for word in words):
        return {word.strip("()[].") for word in words}
    return set(re.findall(r"(?:^|[,;\n]|\band )\s*[(\[]?([A-Z])[.)\]:](?!\w)", text))


def parse_last_number(text: str) -> float | None:
    """Returns the last number in the text, since working comes before a result."""
    numbers = _NUMBER.findall(text.lower().replace("\u2212", "-"))
    return float(numbers[-1].replace(",", "")) if numbers else None


def _grade_exact(answer: str, expected: str) -> float:
    return normalize_answer(answer) == normalize_answer(expected)


def _grade_contains(answer: str, expected: str) -> float:
    """Whether the expected words and numbers come in a row in the answer, whatever the punctuation."""
    answer_words, expected_words = (" ".join(_TOKEN.findall(_fold_case(text))) for text in (answer, expected))
    return f" {expected_words} " in f" {answer_words} " if expected_words else _grade_exact(answer, expected)


def _grade_letters(answer: str, expected: str) -> float:
    return parse_letters(answer) == parse_letters(expected) != set()


def _grade_yes_no(answer: str, expected: str) -> float:
    """This is MME's metric, in which the first word decides."""
    return re.findall(r"\w+", _fold_case(answer))[:1] == [normalize_answer(expected)]


def _grade_numerical(answer: str, expected: str) -> float:
    return _grade_exact(answer, expected) or is_equivalent(answer, expected)


def _grade_ocr(answer: str, expected: str) -> float:
    from rapidfuzz.distance import Levenshtein

    words = expected.split()
    return (
        math.exp(-Levenshtein.distance(answer.split(), words) / max(1, len(words))) if answer.strip() else 0
    )


def _grade_anls(answer: str, expected: str) -> float:
    """DocVQA's metric: 1 minus the normalized Levenshtein distance, or 0 if that distance is 0.5 or more."""
    from rapidfuzz.distance import Levenshtein

    similarity = Levenshtein.normalized_similarity(_fold_case(answer), _fold_case(expected))
    return similarity if similarity > 0.5 else 0


class _Words:
    """rouge-score's own tokenizer drops every letter outside ASCII. Chinese and Japanese have no spaces."""

    def tokenize(self, text: str) -> list[str]:
        kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in _fold_case(text))
        return re.findall(r"[\u3040-\u9fff]|[^ \u3040-\u9fff]+", kept)


def _grade_rouge(answer: str, expected: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    words = _Words()
    # One word has no pairs, which would cap a right answer at two thirds.
    kinds = ["rouge1", "rougeL"] + ["rouge2"] * (len(words.tokenize(expected)) > 1)
    return fmean(
        score.fmeasure for score in RougeScorer(kinds, tokenizer=words).score(expected, answer).values()
    )


def _grade_regression(answer: str, expected: str) -> float:
    """VSI-Bench's mean relative accuracy: the share of the tolerances 5%, 10%, ... 50% that are met."""
    given, true = parse_last_number(answer), parse_last_number(expected)
    if given is None or true is None:
        return 0
    error = round(abs(given - true) / abs(true), 9) if true else math.inf if given else 0
    return fmean(error < step / 20 for step in range(1, 11))


_GRADERS: dict[str, Callable[[str, str], float]] = {
    "exact": _grade_exact,
    "contains": _grade_contains,
    "letters": _grade_letters,
    "yes_no": _grade_yes_no,
    "numerical": _grade_numerical,
    "ocr": _grade_ocr,
    "anls": _grade_anls,
    "rouge": _grade_rouge,
    "regression": _grade_regression,
}
_NEEDS = {"numerical": "math-verify", "ocr": "rapidfuzz", "anls": "rapidfuzz", "rouge": "rouge-score"}
METRICS = tuple(_GRADERS)


def check_metric(metric: str) -> None:
    """Checks that the metric exists, and that its library is installed."""
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}: use one of {', '.join(METRICS)}")
    if package := _NEEDS.get(metric):
        require_extra(package.replace("-", "_"), "eval", f"the {metric} metric", package)


def grade(metric: str, answer: str, expected: str) -> float:
    check_metric(metric)
    return float(_GRADERS[metric](answer, expected))
