"""Reads a field that is generated as JSON, and replaces each of its strings with the printed text."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

from vabs_fast.media.geometry import get_union_box
from vabs_fast.ocr import normalize_text
from vabs_fast.parsing.schema import Field, Json, find_grammar_error
from vabs_fast.parsing.schema_traversal import Node, convert_leaves, relax_schema
from vabs_fast.parsing.values.conversion import PARSED_TYPES, ValueType, convert_text
from vabs_fast.pipelines.extraction import review
from vabs_fast.pipelines.extraction.candidates import SHAPES_BY_VALUE_TYPE, Candidate
from vabs_fast.pipelines.extraction.document import Document
from vabs_fast.pipelines.extraction.drafts import DraftMatcher, locate_draft
from vabs_fast.pipelines.extraction.fields import FieldReader
from vabs_fast.pipelines.extraction.scalars import convert_candidate, locate_box
from vabs_fast.result import FieldValue

_MIN_SIMILARITY = 0.6  # of a generated number or date to a printed one


def read_structure(reader: FieldReader, field: Field, document: Document) -> FieldValue | None:
    """Return None if the printed values do not satisfy the field's schema."""
    (reading,) = reader.generate_json([relax_field(field)], [document.build_prefix(document.overviews)])
    grounder = Grounder(document, document.pages)
    value = grounder.ground(reading.value, *get_subschema(field), reading.probability)
    if field.is_optional and (reading.value is None or (grounder.missing_count and not value.text)):
        return review.flag_value(FieldValue(None, None), document.has_label(field) and review.MAY_BE_PRESENT)
    if reading.truncated or not field.matches_schema(value.value):
        return None
    return review.flag_value(
        value, _contains_list(value.value) and not document.is_excerpt_complete and review.PARTIAL_TEXT
    )


def relax_field(field: Field, as_printed: bool = True) -> Field:
    relaxed = relax_schema(json.loads(field.reply_schema), as_printed)
    # Relaxing can make the alternatives of a oneOf overlap, which no grammar can enforce.
    return field if find_grammar_error(relaxed) else field._replace(reply_schema=json.dumps(relaxed))


def get_subschema(field: Field) -> tuple[Node, Node]:
    """Return the field's own subschema, and the root that has its definitions."""
    root = json.loads(field.reply_schema)
    return root["properties"][field.path[-1]] if field.path else root, root


class Grounder:
    """Locates the strings of one JSON value on some pages, or in some rows of one page."""

    def __init__(
        self, document: Document, page_indices: Collection[int], rows: Sequence[Collection[int]] = ()
    ) -> None:
        """`rows` are tried in order. If there are none, the whole pages are."""
        self._document, self._page_indices, self._rows = document, page_indices, rows
        self.matches: list[Candidate] = []
        self.missing_count = 0
        self._ambiguities: list[str | None] = []

    def ground(self, value: Json, node: Node, root: Node, probability: float | None) -> FieldValue:
        converted = convert_leaves(value, node, root, self._convert_leaf)
        counts = Counter((each.text, each.lines[0]) for each in self.matches)
        is_repeated = any(count > max(1, line.text.count(text)) for (text, line), count in counts.items())
        reasons = [
            bool(self.missing_count) and review.PARTLY_PRINTED,
            is_repeated and review.REPEATED_TEXT,
            *self._ambiguities,
        ]
        if not self.matches:
            return review.flag_value(FieldValue(converted, probability), *reasons)
        index = self.matches[0].page_index
        page = self._document.read_page(index)
        boxes = (locate_box(each.text, each.lines, page) for each in self.matches if each.page_index == index)
        text = " ".join(each.text for each in self.matches)
        grounded = FieldValue(converted, probability, reduce(get_union_box, boxes), index, text=text)
        return review.flag_value(grounded, *reasons)

    def _convert_leaf(self, text: str, value_type: ValueType, is_optional: bool) -> Json:
        found = (self._find_match(text, value_type, rows) for rows in self._rows or (None,))
        if not (match := next(filter(None, found), None)):
            if is_optional:
                return None
            self.missing_count += 1
            return next(iter(convert_text(text, value_type, self._document.conventions)), text)
        self.matches.append(match)
        if value_type == "other":  # Only the grammar can check its format, so the generated text is kept.
            return text
        readings = convert_candidate(match, value_type, self._document)
        self._ambiguities.append(review.describe_ambiguity(readings))
        return readings[0] if readings else text

    def _find_match(self, text: str, value_type: ValueType, rows: Collection[int] | None) -> Candidate | None:
        if value_type not in PARSED_TYPES:
            pages = {index: self._document.read_page(index) for index in self._page_indices}
            if rows:  # Emptying the other rows keeps the row indices.
                pages = {
                    index: replace(
                        page, rows=tuple(row if n in rows else () for n, row in enumerate(page.rows))
                    )
                    for index, page in pages.items()
                }
            match = locate_draft(text, pages)
            is_altered = (
                match and value_type == "other" and normalize_text(match.text) != normalize_text(text)
            )
            return None if is_altered else match
        matcher = DraftMatcher(text)

        def measure_similarity(candidate: Candidate) -> float:
            """A JSON number ends at a comma, so an item may have 3.1 for the "3.100,50" in its row."""
            key = normalize_text(text)
            is_start = rows and len(key) > 1 and normalize_text(candidate.text).startswith(key)
            return max(matcher.compute_similarity(candidate), _MIN_SIMILARITY * bool(is_start))

        scored = [
            (measure_similarity(each), each not in self.matches, each)
            for index in self._page_indices
            for each in self._document.list_candidates(index)
            if each.shape in SHAPES_BY_VALUE_TYPE[value_type] and (rows is None or each.row_index in rows)
        ]
        similarity, _, match = max(scored, key=lambda entry: entry[:2], default=(0, False, None))
        return match if similarity >= _MIN_SIMILARITY else None


def _contains_list(value: Json) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and any(map(_contains_list, value.values())))
