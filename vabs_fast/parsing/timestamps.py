"""Parses the moment or the interval of a video that an English question names, such as "at 36 seconds"."""

import math
import re
from typing import NamedTuple

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,6}(?:\.\d{1,6})?"
_UNIT = r"(?:hours?|hrs?|h|minutes?|mins?|seconds?|secs?|s)\b"
_DURATION = rf"{_NUMBER}(?:st|nd|rd|th)?[ -]?{_UNIT}"
_TIME = (
    rf"(?:\d{{1,3}}(?::\d\d){{1,2}}(?:\.\d{{1,6}})?\b(?! ?[ap]\.?m\b)"
    rf"|{_DURATION}(?: (?:and )?{_DURATION}){{0,2}}|(?:second|minute) {_NUMBER})"
)
_REFERENCE = re.compile(
    rf"\b(?:(?:between|from) (?P<start>{_NUMBER} ?(?:{_UNIT})?|{_TIME}) (?:and|to|until) (?P<end>{_TIME})"
    rf"|(?:in|during|within) the (?P<side>first|last|final) (?P<length>{_TIME}|second\b(?=,|$)|minute\b)"
    rf"|(?P<relation>before|until|after|at|around)(?: about| around)?(?: the)? (?P<time>{_TIME})"
    r"(?: mark\b| in(?:to)?(?=,|$))?"
    rf"|(?P<elapsed>{_TIME}) in(?:to)?(?=,|$)"
    r"|at the (?:very )?(?P<edge>start|beginning|end)(?=,|$)),?",
    re.IGNORECASE,
)


class TimeReference(NamedTuple):
    start: float
    end: float  # equal to `start` for a moment
    main_clause: str  # the question without the reference


def parse_time_reference(text: str, duration: float) -> TimeReference | None:
    """Return the only time that a core question names, in a video that ends at `duration` seconds."""
    matches = list(_REFERENCE.finditer(text))
    if len(matches) != 1 or " or " in text[matches[0].end() :]:  # Alternative times are the options.
        return None
    (match,) = matches
    if match["start"]:
        # In "between 10 and 20 seconds", the first number has the second one's unit.
        unit = "".join(re.findall(_UNIT, match["end"], re.IGNORECASE)[:1]) or "s"
        start, end = _parse_seconds(f"{match['start']} {unit}"), _parse_seconds(match["end"])
    elif match["side"]:
        length = _parse_seconds(match["length"])
        start, end = (0, length) if match["side"].lower() == "first" else (duration - length, duration)
    elif match["edge"]:
        start = end = duration if match["edge"].lower() == "end" else 0
    else:
        time, relation = _parse_seconds(match["time"] or match["elapsed"]), (match["relation"] or "").lower()
        start, end = 0 if relation in ("before", "until") else time, math.inf if relation == "after" else time
    return TimeReference(start, end, " ".join(f"{text[: match.start()]} {text[match.end() :]}".split()))


def parse_clock_time(text: str) -> float:
    """Return the seconds of "1:05" or "1:02:03"."""
    return sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))


def _parse_seconds(text: str) -> float:
    if ":" in text:
        return parse_clock_time(text.split()[0])
    numbers = re.findall(_NUMBER, text) or ["1"]  # "the last minute"
    units = re.findall(rf"(?<![a-z]){_UNIT}", text.casefold())
    return sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in zip(numbers, units, strict=False))
