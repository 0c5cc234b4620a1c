"""Selects a single value among a document's candidates, and parses its printed text."""

import heapq
from collections.abc import Sequence
from functools import reduce

from vabs_fast.media import Box, TextLine
from vabs_fast.media.geometry import get_union_box
from vabs_fast.ocr import PageText, locate_span
from vabs_fast.parsing.schema import Field, Json
from vabs_fast.parsing.values.conversion import ValueType, convert_text
from vabs_fast.pipelines.extraction import review
from vabs_fast.pipelines.extraction.candidates import Candidate
from vabs_fast.pipelines.extraction.document import Document
from vabs_fast.pipelines.extraction.drafts import Draft
from vabs_fast.pipelines.extraction.field_cells import FieldCells
from vabs_fast.pipelines.extraction.fields import is_null_answer
from vabs_fast.pipelines.extraction.labels import MIN_LABEL_MATCH
from vabs_fast.pipelines.extraction.ranking import (
    Option,
    compute_probabilities,
    list_options,
    load_coefficients,
)
from vabs_fast.result import FieldValue

_MAX_VALIDATED_COUNT = 20
# The weights were fitted on a small model, which is seldom this sure. Such a draft outranks the labels.
_DECISIVE_DRAFT_PROBABILITY = 0.85
# A candidate is considered if it is this probable, or this similar to the draft, or has the field's label.
_MIN_PROBABILITY, _MIN_SIMILARITY = 0.3, 0.4


def select_value(field: Field, draft: Draft, document: Document) -> FieldValue | None:
    """Return None if no printed value is plausible and `field` must have one."""
    is_calibrated = draft.probability is not None
    cells = FieldCells(field, document.tables, document.candidates)
    if cells.is_empty and field.is_optional:
        return review.flag_value(FieldValue(None, None), review.EMPTY_CELL)
    options = list_options(document.queries[field.name], cells, draft, document.candidates, document.pages)
    none_probability, *probabilities = compute_probabilities(options, load_coefficients()).tolist()
    for probability, option in _rank_options(field, draft, cells, options[1:], probabilities):
        candidate = option.candidate
        assert candidate
        readings = list(filter(field.is_valid, convert_candidate(candidate, field.value_type, document)))
        if not readings:
            continue
        is_denied = is_null_answer(draft.text) and option.features["draft_similarity"] < 1
        may_be_absent = (is_denied or none_probability > probability) and not _is_labelled(option)
        is_disputed = cells.has_value and _is_decisive(draft) and not option.features["draft_similarity"]
        if may_be_absent and field.is_optional:
            break
        box = locate_box(candidate.text, candidate.lines, document.pages[candidate.page_index])
        confidence = probability / len(readings) if is_calibrated else None
        return review.flag_value(
            FieldValue(readings[0], confidence, box, candidate.page_index, text=candidate.text),
            cells.is_empty and review.EMPTY_CELL,
            may_be_absent and review.MAY_BE_ABSENT,
            cells.is_ambiguous(candidate) and review.AMBIGUOUS_CELL,
            review.describe_ambiguity(readings),
            (is_denied or is_disputed or probability < review.MIN_CONFIDENCE) and review.LOW_CONFIDENCE,
        )
    if not field.is_optional:
        return None
    is_uncertain = not is_null_answer(draft.text) and (
        none_probability < review.MIN_CONFIDENCE or _is_decisive(draft)
    )
    absent = FieldValue(None, none_probability if is_calibrated else None)
    return review.flag_value(absent, (is_uncertain or document.has_label(field)) and review.MAY_BE_PRESENT)


def _rank_options(
    field: Field, draft: Draft, cells: FieldCells, options: Sequence[Option], probabilities: Sequence[float]
) -> list[tuple[float, Option]]:
    """Return the plausible options with their probabilities, best first."""
    similarities = [option.features["draft_similarity"] for option in options]
    # A draft that resembles nothing on the page, such as a category, is better than an unrelated text.
    is_unprinted = field.value_type == "text" and max(similarities, default=0) < _MIN_SIMILARITY
    plausible = (
        (probability, option)
        for probability, option, similarity in zip(probabilities, options, similarities, strict=True)
        if (probability >= _MIN_PROBABILITY and not is_unprinted)
        or similarity >= _MIN_SIMILARITY
        or _is_labelled(option)
    )

    def has_priority(option: Option) -> bool:
        if cells.has_value:
            return _is_labelled(option)
        return _is_decisive(draft) and option.features["draft_similarity"] == 1

    return heapq.nlargest(_MAX_VALIDATED_COUNT, plausible, key=lambda pair: (has_priority(pair[1]), pair[0]))


def _is_decisive(draft: Draft) -> bool:
    return (draft.probability or 0) >= _DECISIVE_DRAFT_PROBABILITY


def _is_labelled(option: Option) -> bool:
    return max(option.features["left_label"], option.features["upper_label"]) >= MIN_LABEL_MATCH


def locate_box(text: str, lines: Sequence[TextLine], page: PageText) -> Box:
    """Return the box of `text` within `lines`, which are on `page`."""
    span = locate_span(text, PageText((tuple(lines),), page.quarter_turns))
    return span.box if span and len(lines) == 1 else reduce(get_union_box, (line.box for line in lines))


def convert_candidate(candidate: Candidate, value_type: ValueType, document: Document) -> list[Json]:
    """Return the readings of `candidate`. A date-time also takes the time that is printed beside its date."""
    row = document.read_page(candidate.page_index).joined_rows[candidate.row_index].text
    texts = [row, candidate.lines[0].text] if value_type == "date-time" else []
    readings = (convert_text(text, value_type, document.conventions) for text in (*texts, candidate.text))
    return next(filter(None, readings), [])
