"""Finds a lettered list in a question, and decides whether its entries are options.

Letters also label a figure's panels and a task's parts. A list that is wrongly left in an open question
still reaches the model, while one that is wrongly parsed as options forces a meaningless choice. So a
list is options only if the surrounding text shows that one entry is to be chosen.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise, product
from string import ascii_lowercase, ascii_uppercase

from vabs_fast.parsing.instructions import has_other_request
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS

# One-to-one, so that offsets in the normalized text are valid in the original.
_ASCII_TRANSLATION = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u3000\u3002\u061f", " .?"
)

_BRACKETS = r"\({}\)"
# The full stop in a.png or A.D. is not a marker. Chinese and Japanese put no space after theirs.
_MARKER_STYLES = (_BRACKETS, r"{}\.(?![A-Za-z])", r"{}\)", r"{}:(?![A-Za-z\\])", r"{}\u3001")
_BETWEEN_WORDS = r"(?<![!-+\-/-:<-~])"  # after a space, a separator, or a script that has no spaces
_OR = r"(?<!\S)or|还是|還是|或者|或"
_SEPARATOR = re.compile(rf"(?:[,;\u3001]\s?)?(?:{_OR})$|[,;\u3001]$")

_HEADING = re.compile(r"(?:^|(?<=[\n.?!]))[ \t]{0,8}(?:options|choices|选项|選項) ?:\s*\Z", re.I)
_INSTRUCTION = re.compile(
    r"\b(please )?((answer|reply|respond) (with|using|the option)|(select|choose) the (best|correct))\b.*",
    re.I,
)
# An instruction that follows the last entry on its line, possibly with no punctuation between them.
_SAME_LINE_INSTRUCTION = re.compile(
    r"(?<=\s)(?:(?:Please|Answer|Reply|Respond|Explain|Justify|Describe|Think|Output|Put|Give|Select|Read)"
    r" [a-zYJ]"
    r"|(?<!\bto )(?:(?:answer|reply|respond) (?:with|using|in|(?i:yes))|(?:explain|justify) your)\b)"
)
_ENTRY_BREAK = re.compile(r"[.!?;,]\s|\s[-(\u2013\u2014]|\s(?=and\s)|[.!?,](?=[^\x00-\x7f])")
_CHOICE_REQUEST = re.compile(
    r"\b(answer|reply|respond)\b[^.?\n]{0,30}\b(letter|option)\b|(^|[\n.?!] ?|please )(select|choose|pick)\b",
    re.I,
)
_QUESTION_WORD = re.compile(r"(what|which|who|whose|where|when|why|how)\b", re.I)
# An imperative that asks for one value, as a question does: "Read the sign."
_VALUE_REQUEST = re.compile(
    r"(please )?(read|identify|name|find|count|determine|estimate|calculate|compute|classify|guess|state|give"
    r"|tell me) (?!.*\b(both|each|all|these|following|two)\b)",
    re.I,
)
_CLOZE = re.compile(r"___|\( {0,4}\)|(\b(is|are|was|were)|[是为為]) ?:?\Z")
# The start of a subtask, or of a panel's caption: "(a) Name the bar", "(b) shows the result".
_SUBTASK_START = re.compile(
    r"(name|give|describe|explain|list|state|find|identify|count|read|calculate|compute|estimate|compare"
    r"|determine|summari[sz]e|tell|write|what|which|how|is|was|shows) \w",
    re.I,
)
_JOINED_BY_AND = re.compile(r"(\band|\bthen|&|以及|和)\Z")
_SENTENCE_BREAK = re.compile(r"[a-z]{3}[.!] +\w|[^\x00-\x7f][.!] ?\w")
_LINKING_WORDS = {"and", "or", "with", "from", "to", "than", "in", "of", "vs", "vs.", "versus"}
_MAX_PHRASE_WORDS = 5


class _Layout(Enum):
    LINES = auto()  # each entry starts a line
    INLINE = auto()  # the list starts after a sentence, and its entries may share a line
    IN_SENTENCE = auto()


_MARKER_PREFIXES = {
    _Layout.LINES: r"(?<=\n)[ \t]*",
    _Layout.INLINE: r"(?<=[?:.!\n])[ \t]*",
    _Layout.IN_SENTENCE: _BETWEEN_WORDS,
}


@dataclass(frozen=True)
class LetteredList:
    question: str  # the text without the list, unless the list is part of its sentence
    entries: tuple[str, ...]
    is_choice: bool  # whether the entries can only be options
    is_quoted: bool = False  # whether the prompt only quotes the question, and requests something else


def normalize_width(text: str) -> str:
    """Convert full-width letters and punctuation to ASCII."""
    return text.translate(_ASCII_TRANSLATION)


def find_lettered_list(text: str) -> LetteredList | None:
    normalized = normalize_width(text)
    for layout, markers in _iter_marker_sequences(normalized):
        if layout is _Layout.IN_SENTENCE:
            found = _parse_embedded_list(text, markers)
        else:
            found = _parse_separate_list(text, markers, layout)
        if found and found.question and all(found.entries):
            if _is_quoted(normalized, markers, layout):
                return replace(found, is_choice=False, is_quoted=True)
            return found
    return None


def has_quoted_options(text: str) -> bool:
    """Return whether `text` quotes a lettered question and requests something other than a letter."""
    lettered = find_lettered_list(text)
    return bool(lettered and lettered.is_quoted)


def _is_quoted(text: str, markers: list[re.Match[str]], layout: _Layout) -> bool:
    before = text[: markers[0].start()]
    last_line, _, after = text[markers[-1].end() :].lstrip().partition("\n")
    has_open_quote = before.count('"') % 2 or before.count("\u201c") > before.count("\u201d")
    if has_open_quote and re.search('["\u201d]', last_line + after) and not re.search(r'\d"', before):
        return True
    if instruction := _SAME_LINE_INSTRUCTION.search(last_line):
        last_line, after = last_line[: instruction.start()], f"{last_line[instruction.start() :]}\n{after}"
    if heading := _HEADING.search(before):
        before = before[: heading.start()]
    entry_break = _ENTRY_BREAK.search(last_line)
    entry_suffix = last_line[entry_break.start() :] if entry_break else ""
    if any(_ENTRY_BREAK.search(_strip_separator(entry)) for entry in _get_inner_entries(text, markers)):
        entry_suffix = ""  # The other entries have several clauses too.
    last_sentence = re.split(r"[.!?]\s|\n", before.rstrip())[-1].strip()
    is_stem = layout is _Layout.IN_SENTENCE or bool(
        _CLOZE.search(last_sentence) or _QUESTION_WORD.match(last_sentence)
    )
    return has_other_request(before, after, entry_suffix, is_stem)


def _iter_marker_sequences(text: str) -> Iterator[tuple[_Layout, list[re.Match[str]]]]:
    """Yield each sequence of two or more markers from A in one style, least ambiguous layout first."""
    for layout, style, letters in product(_Layout, _MARKER_STYLES, (ascii_uppercase, ascii_lowercase)):
        if layout is _Layout.IN_SENTENCE and style != _BRACKETS:  # "signed A. Smith or B. Jones"
            continue
        later_prefix = _MARKER_PREFIXES[layout] if layout is _Layout.LINES else _BETWEEN_WORDS
        markers: list[re.Match[str]] = []
        for letter in letters:
            before = later_prefix if markers else _MARKER_PREFIXES[layout]
            marker = re.compile(before + style.format(letter)).search(
                text, markers[-1].end() if markers else 0
            )
            if not marker:
                break
            markers.append(marker)
        if len(markers) >= 2:
            yield layout, markers


def _get_inner_entries(text: str, markers: list[re.Match[str]]) -> list[str]:
    return [text[marker.end() : next_marker.start()].strip() for marker, next_marker in pairwise(markers)]


def _strip_separator(entry: str) -> str:
    separator = _SEPARATOR.search(normalize_width(entry))
    return entry[: separator.start()].strip() if separator else entry


def _parse_separate_list(text: str, markers: list[re.Match[str]], layout: _Layout) -> LetteredList:
    """Parse a list that has its own lines or follows a sentence."""
    before, entries = text[: markers[0].start()], _get_inner_entries(text, markers)
    if layout is _Layout.INLINE:
        entries = [_strip_separator(entry) for entry in entries]
    # The multiple-choice template has its own instruction.
    last, _, after = _INSTRUCTION.sub("", text[markers[-1].end() :]).lstrip().partition("\n")
    entries.append(last.strip())
    heading = _HEADING.search(normalize_width(before))
    stem = (before[: heading.start()] if heading else before).removeprefix("Question:").strip()

    normalized = [normalize_width(entry) for entry in entries]
    if all(entry.endswith("?") for entry in normalized):
        is_choice = False
    elif heading or _CHOICE_REQUEST.search(normalize_width(f"{stem}\n{text[markers[-1].end() :]}")):
        is_choice = "?" not in normalized[-1]
    else:
        has_capitals = markers[0][0].isupper()
        is_exam_style = has_capitals and layout is _Layout.LINES
        is_asked = _is_unanswered_question(
            normalize_width(stem), normalize_width(after).strip(), normalized, is_exam_style
        )
        is_choice = is_asked and _are_answers(normalized, layout, has_capitals)
    return LetteredList(f"{stem}\n{after.strip()}".strip(), tuple(entries), is_choice)


def _is_unanswered_question(stem: str, after: str, entries: list[str], is_exam_style: bool) -> bool:
    """Return whether the text asks something just before the list, and nothing after it."""
    if "?" in after or re.search(r"\([aA]\)", stem):  # a stem that cites (a) has the list as its legend
        return False
    if stem.rstrip("\"')*\u201d").endswith("?") or ("?" in stem and is_exam_style):
        return True
    last_sentence = re.split(r"[.!?]\s|\n", stem)[-1]
    if _VALUE_REQUEST.match(last_sentence):
        # In "Find: A. the area B. the perimeter" the entries are the verb's objects.
        return not (stem.endswith(":") and all(entry.lower().startswith("the ") for entry in entries))
    return not after and bool(_QUESTION_WORD.match(last_sentence) or _CLOZE.search(last_sentence))


def _are_answers(entries: list[str], layout: _Layout, has_capitals: bool) -> bool:
    if any("?" in entry or _SUBTASK_START.match(entry) for entry in entries):
        return False
    if _JOINED_BY_AND.search(entries[-2]):
        return False
    if layout is _Layout.LINES:
        return True
    are_parts = not has_capitals and all(entry.endswith(".") for entry in entries)
    return not are_parts and not _SENTENCE_BREAK.search(entries[-1])


def _parse_embedded_list(text: str, markers: list[re.Match[str]]) -> LetteredList | None:
    """Parse only the forms "Is it (A) red or (B) green?" and "What colour is the van (A) red (B) green"."""
    stem, separated = text[: markers[0].start()].strip(), _get_inner_entries(text, markers)
    last = _INSTRUCTION.sub("", text[markers[-1].end() :]).strip()
    entries = [_strip_separator(entry) for entry in separated]
    if re.search(rf"(?:{_OR})$", separated[-1]):
        entries.append(last.rstrip("?\uff1f").strip())
        is_one_clause = not any(re.search(r"[?,;\n]|\.(\s|$)", normalize_width(entry)) for entry in entries)
        are_separated = all(_SEPARATOR.search(normalize_width(entry)) for entry in separated)
        # In "Is (a) brighter or (b) darker?" the letters are the subjects.
        has_subject = len(stem.split()) > 1 or not stem.isascii()
        if is_one_clause and are_separated and has_subject and normalize_width(last).endswith("?"):
            return LetteredList(_INSTRUCTION.sub("", text).strip(), tuple(entries), True)
        return None
    if not (markers[0][0].isupper() and _QUESTION_WORD.match(stem) and len(stem.split()) > 3):
        return None
    if all(re.fullmatch(r"[\w-]+", entry) and entry not in _LINKING_WORDS for entry in [*entries, last]):
        return LetteredList(stem, (*entries, last), True)
    entries.append(last.removesuffix("?").strip())
    return LetteredList(stem, tuple(entries), True) if _are_parallel_phrases(stem, entries) else None


def _are_parallel_phrases(stem: str, entries: list[str]) -> bool:
    """Distinguish "(A) 20 km/h (B) 50 km/h" from a sentence that continues across labels (A) and (B)."""
    phrases, last_stem_word = [entry.lower().split() for entry in entries], stem.lower().split()[-1]
    if not all(1 <= len(words) <= _MAX_PHRASE_WORDS for words in phrases):
        return False
    if any(re.search(r"[?;\n]|[.,]\s", entry) for entry in entries) or last_stem_word in _LINKING_WORDS:
        return False
    if all(re.match(r"\W?\d", entry) for entry in entries):
        return phrases[-2][-1] not in _LINKING_WORDS
    # After "why" or "how does", the labels name subjects: "Why does the curve (A) cross line (B) twice".
    if re.match(r"why|how (do|does|did|is|are)\b", stem, re.I):
        return False
    is_incomplete = any(
        words[-1] in _LINKING_WORDS | {"the", "a", last_stem_word}
        or words[0] in ("and", "or", "vs", "versus")
        for words in phrases
    )
    has_comparison = any(not {"than", "from", "with"}.isdisjoint(words[1:]) for words in phrases[:-1])
    start_classes = {words[0] in FUNCTION_WORDS - {"a", "an", "the"} for words in phrases}
    return len(start_classes) == 1 and not (is_incomplete or has_comparison)
