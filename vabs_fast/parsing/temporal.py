"""A rule-based parser for English questions about time."""

import re
from typing import Literal, NamedTuple

from vabs_fast.parsing.noun_phrases import AUXILIARIES

type QuestionType = Literal["when", "how often", "how long", "whether"]
type Verb = Literal["arrives", "stays", "leaves"]
type Relation = Literal["before", "after", "while"]


def _compile(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_AUXILIARY = f"(?:{'|'.join(sorted(AUXILIARIES))})"
_DETERMINER = "(?:the|an?|any|some|his|her|their|my|our)"
_ORDINALS = {"first": 0, "second": 1, "third": 2, "last": -1}
_ORDINAL = f"((?a:{'|'.join(_ORDINALS)}))"  # Otherwise a dotless i would match, and not be a key.
_SCREEN = "(?:the )?(?:screen|view|frame|scene|picture|shot|sight|room|camera)"
_ARRIVES = (
    rf"(?:re)?appear(?:s|ed)?|(?:show|turn)(?:s|ed)? up|arrive[sd]?|enter(?:s|ed)?"
    rf"|c[oa]mes? in(?:to {_SCREEN})?"
)
_STAYS = rf"(?:stays? |remains? |be )?(?:visible|seen|shown|present|there|(?:on|in)[ -]{_SCREEN})"
_ABSENT = rf"(?:stays? |remains? |be )?(?:absent|missing|invisible|(?:off|out of)[ -]{_SCREEN})"
_ADVERB = "not|never|no longer|always"
_LEAVES = rf"disappear(?:s|ed)?|vanish(?:es|ed)?|leaves?|exit(?:s|ed)?|go(?:es)? (?:away|out of {_SCREEN})"
_LEAVES += rf"|gone|(?:stop(?:s|ped)? being|cease[sd]? to be) {_STAYS}"

_VIDEO_MENTION = _compile(
    r" ?\b(?:(?:in|of|from|during|throughout) )?(?:the|this) (?:whole |entire )?"
    r"(?:video|clip|footage|recording)(?: clip)?(?= ?(?:[?.,!]|$)| (?:before|after|while|when)\b)"
)
_QUESTION_PATTERNS: dict[QuestionType, re.Pattern[str]] = {
    "when": _compile(
        rf"(?:when|(?:at )?(?:what|which) (?:times?|points?|moments?|seconds?)) {_AUXILIARY} (.+)"
    ),
    "how often": _compile(rf"(?:how many (?:\w+ )?times|how often) {_AUXILIARY} (.+)"),
    "how long": _compile(rf"(?:for )?how (?:long|many seconds) {_AUXILIARY} (.+)"),
    "whether": _compile(rf"{_AUXILIARY} (.+)"),
}
# An ordinal indexes occurrences only in these positions, so "the first aid kit" keeps its name.
_EVENT_ORDINAL = _compile(
    rf"(?:for )?the {_ORDINAL} time\b(?: that\b)?"
    rf"|\b{_ORDINAL}(?= (?:{_ARRIVES}|{_STAYS}|{_LEAVES}|{_ABSENT}|not|see)\b|$)"
)
_AT_ANY_TIME = _compile(r"\b(?:ever|at any (?:point|time))\b")
_FILLER = _compile(rf"{_AT_ANY_TIME.pattern}|\b(?:at all|in total|in all|altogether)\b")
_CONTRACTED_NOT = _compile(r"(?<=\bcan)(?:not|['\u2019]t)\b|(?<!\bca)n['\u2019]t\b")
_ANYMORE = _compile(r" any ?(?:more|longer)$")
_VIEWER_CLAUSE = _compile(rf"(?:you|we|i) (?:{_AUXILIARY} )?(?:(?P<adverb>{_ADVERB}) )?see (?P<subject>.+)")
_EXISTENTIAL = _compile(rf"there (?:{_AUXILIARY} )?(?:(?P<adverb>{_ADVERB}) )?(?P<subject>.+)")
_VERB = _compile(
    rf"(?P<subject>.+?) (?:{_AUXILIARY} )?(?:(?P<adverb>{_ADVERB}) )?"
    rf"(?:(?P<leaves>{_LEAVES})|(?P<stays>{_STAYS})|(?P<absent>{_ABSENT})|{_ARRIVES})"
    rf"(?: (?:on |in |from )?{_SCREEN})?"
)
_NEGATIVE_SUBJECT = _compile(r"no[ -]?(?:one|body)|no (?P<noun>.+)")
_LEADING_CLAUSE = _compile(rf"(?:just |right )?(before|after|while|when) ({_DETERMINER} [^,]+), (.+)")
_TRAILING_CLAUSE = _compile(rf"(.+?),? (?:just |right )?(before|after|while|when) ({_DETERMINER} .+)")
_ORDER_QUESTION = _compile(
    rf"(?:which|what|who)\b[^,:]*? (?:{_ARRIVES}|{_STAYS}|comes) ((?a:first|last))(?:[,:] (.+))?"
)
_ORDINAL_TARGET = _compile(rf"{_ORDINAL} (.+)")
_PRONOUN = _compile(r"it|he|she|they|this|that|(?:any|some)thing")
# These ask about an activity, which no single frame shows.
_ACTIVITY = _compile(
    r"\b(?:summar(?:y|i[sz]e)|recap|happen(?:s|ed|ing)?|doing|going on|(?:do|describe|explain)$)\b"
)
_MAX_QUESTION_LENGTH = 400  # A longer sentence is not a simple question about time.


class Event(NamedTuple):
    """An event in a question, such as "the dog first leaves"."""

    subject: str  # empty for a pronoun; the whole clause, such as "man opens the door", if `verb` is None
    verb: Verb | None = None
    ordinal_index: int | None = None  # of the occurrence, if the question has an ordinal
    is_absence: bool = False  # whether its spans are those in which the subject is not visible
    is_negated: bool = False  # whether the answer is Yes if it does not occur


class TemporalClause(NamedTuple):
    """A clause that limits a question to a part of the video, such as "after the dog leaves"."""

    relation: Relation
    event: Event
    main_clause: str  # the question without this clause


def extract_core_question(question: str) -> str:
    """Return the interrogative sentence, without end punctuation or any mention of the video itself."""
    text = re.split(r"(?<=\?)\s", question)[0]
    if text.endswith("?"):
        text = re.split(r"(?<=[.!])\s+(?=[A-Z])", text)[-1]
    return (
        _VIDEO_MENTION.sub("", " ".join(text.split())).strip(" ?.,")
        if len(text) <= _MAX_QUESTION_LENGTH
        else ""
    )


def parse_timed_event(text: str) -> tuple[QuestionType, Event] | None:
    """Parse a core question that asks when, how often, how long or whether an object is visible."""
    text = _CONTRACTED_NOT.sub(" not", text)
    for question_type, pattern in _QUESTION_PATTERNS.items():
        if not (match := pattern.fullmatch(text)):
            continue
        event = _parse_polar_event(match[1]) if question_type == "whether" else _parse_event(match[1])
        if question_type == "how long" and event.verb == "leaves":
            event = event._replace(verb="stays", is_absence=True)
        elif question_type != "whether" and event.is_negated:
            event = Event(strip_determiner(match[1]))  # "When does the dog not leave?" has no spans.
        # "Is the van red?" and "How long is the bridge?" are about what a frame shows.
        return (question_type, event) if event.verb or question_type in ("when", "how often") else None
    return None


def parse_temporal_clause(text: str) -> TemporalClause | None:
    if match := _LEADING_CLAUSE.fullmatch(text):
        conjunction, clause, main_clause = match.groups()
    elif match := _TRAILING_CLAUSE.fullmatch(text):
        main_clause, conjunction, clause = match.groups()
    else:
        return None
    relations: dict[str, Relation] = {"before": "before", "after": "after"}
    return TemporalClause(relations.get(conjunction.lower(), "while"), _parse_event(clause), main_clause)


def parse_order_question(text: str, options: tuple[str, ...]) -> tuple[int, list[str]] | None:
    """Parse "Which appears first, the dog or the cat?" into an ordinal index and the subjects."""
    if match := _ORDER_QUESTION.fullmatch(text):
        names = re.split(r",? or |, ", match[2]) if match[2] else options
        if len(names) > 1:
            return _ORDINALS[match[1].lower()], list(map(strip_determiner, names))
    return None


def parse_ordinal_event(target: str) -> Event:
    """Parse a target such as "last car"."""
    match = _ORDINAL_TARGET.fullmatch(target)
    return Event(match[2], ordinal_index=_ORDINALS[match[1].lower()]) if match else Event(target)


def is_activity_question(text: str) -> bool:
    return bool(_ACTIVITY.search(text))


def strip_determiner(phrase: str) -> str:
    return re.sub(f"^{_DETERMINER} ", "", phrase.strip(" ."), flags=re.IGNORECASE)


def _parse_polar_event(clause: str) -> Event:
    """Parse the clause of a Yes/No question. "Isn't the dog visible?" asks whether it is."""
    event = _parse_event(re.sub(r"^not ", "", clause, flags=re.IGNORECASE))
    if _EXISTENTIAL.fullmatch(clause) and not (event.is_absence or event.verb == "leaves"):
        return Event(clause)  # "Is there a dog?" needs one frame, and no spans.
    if event.is_absence and not (event.is_negated or _AT_ANY_TIME.search(clause)):
        return event._replace(is_absence=False, is_negated=True)  # It is absent throughout.
    return event


def _parse_event(clause: str) -> Event:
    ordinal = _EVENT_ORDINAL.search(clause)
    ordinal_index = _ORDINALS[(ordinal[1] or ordinal[2]).lower()] if ordinal else None
    clause = " ".join(_FILLER.sub("", _EVENT_ORDINAL.sub("", _CONTRACTED_NOT.sub(" not", clause))).split())
    clause = re.sub(f" {_AUXILIARY}$", "", clause)  # "... before the dog does"
    clause, anymore_count = _ANYMORE.subn("", clause)
    # "When isn't the dog visible?" has its "not" before the subject.
    subject, negation_count = re.subn(r"^not ", "", clause, flags=re.IGNORECASE)
    event, adverbs = Event(subject, None, ordinal_index), ["not"] * negation_count
    if match := _VIEWER_CLAUSE.fullmatch(subject) or _EXISTENTIAL.fullmatch(subject):
        event = event._replace(subject=match["subject"], verb="stays")
        adverbs.append(match["adverb"])
    if match := _VERB.fullmatch(event.subject):
        verb: Verb = "leaves" if match["leaves"] else "stays" if match["stays"] else "arrives"
        event = event._replace(subject=match["subject"], verb="stays" if match["absent"] else verb)
        adverbs += [match["adverb"], match["absent"] and "not"]
    if not event.verb:
        return Event("" if _PRONOUN.fullmatch(clause) else strip_determiner(clause), None, ordinal_index)
    if match := _NEGATIVE_SUBJECT.fullmatch(event.subject):
        event = event._replace(subject=match["noun"] or "person")
        adverbs.append("not")
    subject = "" if _PRONOUN.fullmatch(event.subject) else strip_determiner(event.subject)
    adverbs += ["anymore"] * anymore_count
    return _apply_adverbs(event._replace(subject=subject), [each.lower() for each in adverbs if each])


def _apply_adverbs(event: Event, adverbs: list[str]) -> Event:
    is_negative = sum(adverb in ("not", "never", "no longer") for adverb in adverbs) % 2 == 1
    if event.verb == "leaves":
        return event._replace(is_negated=is_negative)
    if is_negative and {"no longer", "anymore"}.intersection(adverbs):
        return event._replace(verb="leaves")
    if "always" in adverbs:  # It is always visible if it is never absent.
        return event._replace(verb="stays", is_absence=not is_negative, is_negated=True)
    return event._replace(verb="stays", is_absence=True) if is_negative else event
