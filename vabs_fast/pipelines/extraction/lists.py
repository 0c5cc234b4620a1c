"""Gathers a list's items from every page, in reading order."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz import fuzz

from vabs_fast.media.geometry import get_size, get_union_box, rotate_box
from vabs_fast.ocr import PageText, normalize_text
from vabs_fast.parsing.schema import Field, Json
from vabs_fast.parsing.schema_traversal import Node, convert_leaves, select_alternative
from vabs_fast.parsing.values.conversion import get_value_type
from vabs_fast.pipelines.extraction import review
from vabs_fast.pipelines.extraction.candidates import SHAPES_BY_VALUE_TYPE, get_shape
from vabs_fast.pipelines.extraction.document import Document
from vabs_fast.pipelines.extraction.excerpt import build_text_parts, build_text_view
from vabs_fast.pipelines.extraction.fields import FieldReader
from vabs_fast.pipelines.extraction.labels import MIN_LABEL_MATCH
from vabs_fast.pipelines.extraction.structures import Grounder, get_subschema, relax_field
from vabs_fast.result import FieldValue

_MAX_CHUNK_LENGTH = 3000  # in characters, of the rows in one prompt
_MAX_ITEM_ROW_COUNT = 3
_TOKENS_PER_VALUE = 6  # of JSON punctuation
_MAX_ROW_PITCH = 1.5  # A row that is this many times farther than the items' spacing is not one of them.


class _Item(NamedTuple):
    value: FieldValue
    page_index: int
    rows: frozenset[int]  # empty if it is not printed
    is_valid: bool


def is_printed_list(field: Field) -> bool:
    """A tuple, or a list of choices, is one value for the whole document."""
    node, root = get_subschema(field)
    array = select_alternative(node, root, "items", "type")
    if not field.is_list or "prefixItems" in array or isinstance(array.get("items"), list):
        return False
    return _get_type(array.get("items"), root) != "choice"


def _get_type(node: Json, root: Node) -> str:
    return get_value_type(select_alternative(node, root, "type", "enum", "const"))


class ListReader:
    def __init__(self, reader: FieldReader, field: Field, document: Document) -> None:
        self._reader, self._field, self._document = reader, field, document
        self._printed_field, self._unbounded_field = relax_field(field), relax_field(field, as_printed=False)
        node, self._root = get_subschema(field)
        self._array = select_alternative(node, self._root, "items", "type")
        item = select_alternative(self._array.get("items"), self._root, "properties", "type")
        properties = item.get("properties", {})
        self._item_overhead = _TOKENS_PER_VALUE * (1 + len(properties)) + sum(map(len, properties)) // 2
        required = [properties.get(key) for key in item.get("required", ())] if properties else [item]
        value_types = {_get_type(each, self._root) for each in required}
        self._required_shapes = [
            SHAPES_BY_VALUE_TYPE[each] for each in value_types & SHAPES_BY_VALUE_TYPE.keys()
        ]
        self._items: list[_Item] = []
        self._keys: set[tuple[int, int, str]] = set()  # the page, row and JSON of each item
        self._probabilities: list[float] = []
        self._is_truncated = self._has_unread_rows = self._has_recovered_rows = False

    def read(self) -> FieldValue | None:
        """Return None if the items do not satisfy the field's schema."""
        request, page_count = self._reader.request, len(self._document.images)
        for index in range(page_count):
            request.report_progress("Answering", index, page_count)
            self._read_page(index)
        printed = [item for item in self._items if item.rows and item.is_valid]
        # A footer that the model made into an item lacks some values, and has a layout of its own.
        if layouts := {
            self._get_item_layout(item)
            for item in printed
            if item.value.review_reason != review.PARTLY_PRINTED
        }:
            printed = [item for item in printed if self._get_item_layout(item) in layouts]
        printed.sort(key=lambda item: (item.page_index, min(item.rows)))
        # A list that is mostly not printed, such as one of topics, is the model's own and is kept.
        items = printed or [item for item in self._items if item.is_valid and not self._field.is_optional]
        values = [item.value for item in items[: self._array.get("maxItems")]]
        if not values and self._field.is_optional:
            is_uncertain = self._is_truncated or self._document.has_label(self._field)
            return review.flag_value(FieldValue(None, None), is_uncertain and review.MAY_BE_PRESENT)
        if not self._field.matches_schema(data := [each.value for each in values]):
            return None
        value = FieldValue(
            data, min(self._probabilities, default=None), truncated=self._is_truncated, items=tuple(values)
        )
        if printed and values:
            first_page_boxes = [each.box for each in values if each.box and each.place == values[0].place]
            text = "\n".join(each.text or "" for each in values)
            value = replace(
                value, box=reduce(get_union_box, first_page_boxes), place=values[0].place, text=text
            )
        return review.flag_value(
            value,
            self._is_truncated and review.TRUNCATED,
            self._has_unread_rows and review.INCOMPLETE_LIST,
            *(each.review_reason for each in values),
            len(values) < len(self._items) and review.DROPPED_ITEMS,
            (self._has_recovered_rows or self._has_mixed_layouts(printed)) and review.UNCERTAIN_ITEMS,
            not values and review.MAY_BE_ABSENT,
            self._has_skipped_page(printed) and review.SKIPPED_PAGE,
        )

    def _read_page(self, index: int) -> None:
        page = self._document.read_page(index)
        shapes = {candidate.shape for candidate in self._document.list_candidates(index)}
        if any(map(shapes.isdisjoint, self._required_shapes)):  # A page without a number has no priced item.
            return
        pending = deque(_split_rows(page))
        while pending:
            rows = pending.popleft()
            items, is_truncated = self._read_rows(index, rows)
            if not (items or is_truncated) and self._expects_items(index, rows):
                items, is_truncated = self._read_rows(index, rows, min_item_count=1)
            last_row = max((row for item in items for row in item.rows), default=None)
            if is_truncated and last_row is None:
                self._is_truncated = True
            elif is_truncated:
                assert last_row is not None
                pending.extendleft(filter(None, [[row for row in rows if row > last_row]]))
                # The last row may hold further items.
                self._is_truncated |= sum(last_row in item.rows for item in items) > 1
        # A small model skips rows and stops early, so rows that look like items are shown again.
        while rows := self._find_unread_rows(index):
            if not any(item.rows for item in self._read_rows(index, rows)[0]):
                self._has_unread_rows = True
                break
            self._has_recovered_rows = True

    def _expects_items(self, index: int, rows: Sequence[int]) -> bool:
        """A small model may reply with an empty list, even below the list's own heading."""
        page, query = self._document.read_page(index), self._document.queries[self._field.name]
        return any(query.match_label(line.text) >= MIN_LABEL_MATCH for row in rows for line in page.rows[row])

    def _read_rows(
        self, index: int, rows: Sequence[int], min_item_count: int = 0
    ) -> tuple[list[_Item], bool]:
        """Return the new items, and whether the reply reached its length limit."""
        page, view = self._document.read_page(index), self._document.images[index].view
        shown = PageText(tuple(page.rows[row] for row in rows), page.quarter_turns)
        parts = (build_text_view(view.picture, shown, view.budget), *build_text_parts(shown.text))
        # A copy of every row needs fewer tokens than this, so only a reply that loops reaches it.
        token_limit = len(self._field.name) + len(shown.text) + (len(rows) + 2) * self._item_overhead
        node, root = get_subschema(self._printed_field)
        select_alternative(node, root, "items", "type")["minItems"] = min_item_count
        field = self._printed_field._replace(reply_schema=json.dumps(root))
        (reading,) = self._reader.generate_json([field], [parts], token_limit)
        start, values = len(self._items), reading.value if isinstance(reading.value, list) else []
        for value in values:
            self._add_item(value, index, rows, reading.probability)
        if self._items[start:] and reading.probability is not None:
            self._probabilities.append(reading.probability)
        is_looping = len(values) > 2 * len(self._items[start:]) and not any(
            each.rows for each in self._items[start:]
        )
        return self._items[start:], reading.truncated and not is_looping

    def _add_item(self, value: Json, index: int, rows: Sequence[int], probability: float | None) -> None:
        """Assign `value` to the best row that does not have it yet. Skip it if the model only repeats it."""
        page, node, key = self._document.read_page(index), self._array.get("items", {}), json.dumps(value)
        texts: list[str] = []
        convert_leaves(value, node, self._root, lambda text, *_: texts.append(normalize_text(text)))
        if texts and not any(texts):  # only punctuation
            return
        scores = {row: _score_row(texts, normalize_text(page.joined_rows[row].text)) for row in rows}
        best_score = max(scores.values())
        tied = [row for row in rows if scores[row] == best_score and (index, row, key) not in self._keys]
        used = self._list_used_rows(index)
        if not tied:
            return
        row = min(tied, key=lambda each: (each in used, each < max(used, default=0)))
        self._keys.add((index, row, key))
        scopes = [{row}, {row} | (set(range(row - 1, row + _MAX_ITEM_ROW_COUNT)) - used)]
        grounder = Grounder(self._document, [index], scopes)
        grounded = grounder.ground(value, node, self._root, probability)
        is_printed = len(grounder.matches) >= max(1, grounder.missing_count)
        if not is_printed:
            grounded = FieldValue(grounded.value, None, needs_review=True, review_reason=review.NOT_PRINTED)
        lines = {line for each in grounder.matches if is_printed for line in each.lines}
        item_rows = frozenset(each for each in rows if not lines.isdisjoint(page.rows[each]))
        self._items.append(
            _Item(grounded, index, item_rows, self._unbounded_field.matches_schema([grounded.value]))
        )

    def _list_used_rows(self, index: int) -> set[int]:
        return {row for item in self._items if item.page_index == index for row in item.rows}

    def _find_unread_rows(self, index: int) -> list[int]:
        """Return the unused rows that adjoin the items and have their layout."""
        page, used = self._document.read_page(index), self._list_used_rows(index)
        layouts = {_get_layout(page, row) for row in used}
        # Only a row with numbers differs from a heading above the items, or from prose below a single one.
        is_table = not any(map(all, layouts))
        if len(used) < (1 if is_table else 2):
            return []
        boxes = [rotate_box(row.box, page.quarter_turns, (0, 0)) for row in page.joined_rows]
        pitches = (boxes[row][1] - boxes[row - 1][1] for row in sorted(used)[1:])
        max_distance = _MAX_ROW_PITCH * min(pitches, default=2 * get_size(boxes[min(used)])[1])
        reached = set(used)
        for step in (1, -1) if is_table else (1,):
            for last_row, row in pairwise(range(len(boxes))[::step]):
                x_offset, y_offset = (abs(boxes[row][axis] - boxes[last_row][axis]) for axis in (0, 1))
                is_near = x_offset <= get_size(boxes[last_row])[1] and y_offset <= max_distance
                if last_row in reached and is_near and _get_layout(page, row) in layouts:
                    reached.add(row)
        return sorted(reached - used)

    def _get_item_layout(self, item: _Item) -> tuple[bool, ...]:
        return _get_layout(self._document.read_page(item.page_index), min(item.rows))

    def _has_skipped_page(self, items: Sequence[_Item]) -> bool:
        """Return whether a page after the first item gave none, although most of its rows look like items."""
        layouts, indices = set(map(self._get_item_layout, items)), {item.page_index for item in items}
        for index in {each + 1 for each in indices} - indices - {len(self._document.images)}:
            page = self._document.read_page(index)
            if 2 * sum(_get_layout(page, row) in layouts for row in range(len(page.rows))) > len(page.rows):
                return True
        return False

    def _has_mixed_layouts(self, items: Sequence[_Item]) -> bool:
        """Return whether a page, such as a cover letter, has no item with the most common layout."""
        layouts = [(item.page_index, self._get_item_layout(item)) for item in items]
        counts = Counter(layout for _, layout in layouts)
        main_layout = max(counts, key=counts.__getitem__, default=None)
        return any((index, main_layout) not in layouts for index in {index for index, _ in layouts})


def _split_rows(page: PageText) -> Iterator[list[int]]:
    chunk: list[int] = []
    length = 0
    for index, row in enumerate(page.joined_rows):
        if chunk and length + len(row.text) > _MAX_CHUNK_LENGTH:
            yield chunk
            chunk, length = [], 0
        chunk.append(index)
        length += len(row.text)
    if chunk:
        yield chunk


def _score_row(texts: Sequence[str], row_text: str) -> tuple[float, bool]:
    """Return how much of `texts` the row has, and whether it has nothing else."""
    scores = (
        len(text) * (fuzz.partial_ratio if len(text) <= len(row_text) else fuzz.ratio)(text, row_text)
        for text in texts
    )
    return sum(scores), "".join(texts) == row_text


def _get_layout(page: PageText, row: int) -> tuple[bool, ...]:
    """Return which of the row's cells are text rather than numbers."""
    return tuple(get_shape(line.text) == "text" for line in page.rows[row])
