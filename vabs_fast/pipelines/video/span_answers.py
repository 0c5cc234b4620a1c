"""Computes the answer to a question about time from spans. Small models cannot do this arithmetic."""

import re
from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

from vabs_fast.media import Video
from vabs_fast.parsing.temporal import Event, QuestionType, TemporalClause, strip_determiner
from vabs_fast.parsing.timestamps import parse_clock_time
from vabs_fast.pipelines.video.scan import Span

_CARDINALS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBER_WORDS = {"never": 0, "none": 0, "once": 1, "twice": 2} | {
    word: n for n, word in enumerate(_CARDINALS)
}
# Any other word, as in "more than 3" or "before 10 s", may change what the number means.
_QUANTITY = re.compile(
    r"(?:(?:at|for|about|around|approximately|roughly|exactly|only|just|the) |~)*"
    rf"(?P<number>\d+(?::\d\d)*(?:\.\d+)?|{'|'.join(_NUMBER_WORDS)})[ -]?"
    r"(?:(?P<unit>s|sec|second|min|minute|h|hr|hour|time)s?)?(?: in| mark)?"
)
_UNIT_SECONDS = {"min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}


class SpanAnswer(NamedTuple):
    text: str
    value: float | None = None  # the time or count in `text`, if it has exactly one


def compute_span_answer(
    question_type: QuestionType, event: Event, spans: Sequence[Span], video: Video
) -> SpanAnswer:
    """`spans` are those of `event`, in chronological order."""
    if event.verb == "leaves":
        if spans and spans[0][1] >= round(video.duration, 3) and question_type == "when":
            return SpanAnswer("It is still on screen at the end.")
        spans = [span for span in spans if span[1] < round(video.duration, 3)]
    if question_type == "whether":
        return SpanAnswer("Yes." if bool(spans) != event.is_negated else "No.")
    if question_type == "how often":
        return SpanAnswer("Once." if len(spans) == 1 else f"{len(spans)} times.", len(spans))
    if not spans and event.is_absence:
        is_duration = question_type == "how long"
        return SpanAnswer(f"The {event.subject} is on screen throughout.", 0 if is_duration else None)
    if not spans:
        return SpanAnswer(describe_spans(event.subject, spans))
    if question_type == "how long":
        seconds = sum(end - start for start, end in spans)
        return SpanAnswer(f"For {seconds:.1f} s.", seconds)
    timestamps = [get_event_time(event, span) for span in spans]
    value = timestamps[0] if len(timestamps) == 1 else None
    if event.verb == "stays" and event.ordinal_index is None:
        return SpanAnswer(f"{_format_spans(spans).capitalize()}.", value)
    return SpanAnswer(f"At {' and '.join(f'{timestamp:.1f} s' for timestamp in timestamps)}.", value)


def invert_spans(spans: Sequence[Span], video: Video) -> list[Span]:
    """Return the intervals of `video` that are in none of `spans`."""
    bounds = [round(video.start, 3), *chain(*spans), round(video.duration, 3)]
    return [(start, end) for start, end in batched(bounds, 2) if start < end]


def is_at_span_end(event: Event) -> bool:
    """An object is "last seen" at the end of a span, but "last appears" at its start."""
    return event.verb == "leaves" or (event.verb == "stays" and event.ordinal_index == -1)


def get_event_time(event: Event, span: Span) -> float:
    start, end = span
    return end if is_at_span_end(event) else start


def get_clause_interval(clause: TemporalClause, span: Span, video: Video) -> Span:
    """Return the interval before, after or during `span`, according to the clause's relation."""
    if clause.relation == "while":
        return span
    if clause.relation == "before":
        return video.start, get_event_time(clause.event, span)
    # "After the dog" means after it has left, unless it stays until the end.
    has_left = clause.event.verb is None and span[1] < round(video.duration, 3)
    return span[1] if has_left else get_event_time(clause.event, span), video.duration


def describe_spans(subject: str, spans: Sequence[Span]) -> str:
    return f"The {subject} is on screen {_format_spans(spans)}." if spans else f"No {subject} was found."


def select_option(span_answer: SpanAnswer, options: Sequence[str]) -> int | None:
    """Return the index of the equal option, or of the nearest if all are quantities, or else None."""
    normalized = [strip_determiner(text).casefold() for text in (span_answer.text, *options)]
    if normalized[0] in normalized[1:]:
        return normalized[1:].index(normalized[0])
    quantities = [
        _parse_quantity(*match.groups("")) for text in normalized[1:] if (match := _QUANTITY.fullmatch(text))
    ]
    if span_answer.value is None or not options or len(quantities) < len(options):
        return None
    errors = [abs(quantity - span_answer.value) for quantity in quantities]
    return errors.index(min(errors))


def _parse_quantity(number: str, unit: str) -> float:
    if number in _NUMBER_WORDS:
        return _NUMBER_WORDS[number] * _UNIT_SECONDS.get(unit, 1)
    if ":" in number:
        return parse_clock_time(number)
    return float(number) * _UNIT_SECONDS.get(unit, 1)


def _format_spans(spans: Sequence[Span]) -> str:
    return " and ".join(f"from {start:.1f} s to {end:.1f} s" for start, end in spans)
