"""Converts AdaTooler-V's RL records, in either published spelling, to the columns of a user's own file."""

import re
from itertools import count
from typing import Any

_METRICS = {
    "multiple_choice": "letters",
    "numerical": "numerical",
    "math": "numerical",
    "ocr": "ocr",
    "free_form": "rouge",
    "regression": "regression",
}
_PLACEHOLDER = re.compile(r"<(image|video)(?:[ _]?(\d+))?>")
# This matches the placeholders that are no part of a sentence. They stand at the start of the text, unless
# one is its subject, or at the end of a line, after a whole sentence.
_EDGES = re.compile(
    r"\A(?:\s*<(?:image|video)>)+(?! +[a-z]|['\u2019,])|(?<=[\n?.])(?<!\n[A-Z]\.)(?: *<(?:image|video)>)+ *$",
    re.MULTILINE,
)


def remove_placeholders(question: str) -> str:
    """Drops the <image> and <video> tags around the text. One in a sentence becomes, say, "image 2"."""
    numbers = count(1)
    edges = [match.span() for match in _EDGES.finditer(question)]

    def name(match: re.Match[str]) -> str:
        number = match[2] or next(numbers)
        if any(start <= match.start() < end for start, end in edges):
            return ""
        return "the video" if match[1] == "video" else f"image {number}"

    return _PLACEHOLDER.sub(name, question).strip()


def is_rl_record(record: dict[str, Any]) -> bool:
    """One spelling has `problem` and `solution`. The other has `question` and `answer`, with `is_video`."""
    if "question" in record:
        return "is_video" in record and bool({"qid", "problem_type"} & set(record))
    return "problem" in record


def convert_to_custom(record: dict[str, Any]) -> dict[str, Any]:
    """The record's names must be in lower case."""
    kind = record.get("problem_type", "")
    metric = _METRICS.get(re.sub(r"[ -]", "_", kind.lower()))
    if kind and not metric and "metric" not in record:
        raise ValueError(f"no metric is known for the problem_type {kind!r}: name one in a metric column")
    medium = record.get("data_type")
    if medium is None and "is_video" in record:
        medium = "video" if str(record["is_video"]).lower() in ("true", "1") else "image"
    defaults = {
        "id": record.get("qid"),
        "category": "/".join(filter(None, (medium, kind))) or None,
        "metric": metric,
        "benefit": record.get("tool_benefit_score"),
    }
    cleaned = {
        "question": remove_placeholders(record["question" if "question" in record else "problem"]),
        "answer": _remove_tags(record.get("answer", record.get("solution"))),
    }
    return {name: value for name, value in (defaults | record | cleaned).items() if value is not None}


def _remove_tags(answer: Any) -> Any:
    if isinstance(answer, list):
        return list(map(_remove_tags, answer))
    tagged = re.search(r"<answer>((?:(?!<answer>).)*?)</answer>", str(answer), re.DOTALL)
    return tagged[1] if tagged else answer
