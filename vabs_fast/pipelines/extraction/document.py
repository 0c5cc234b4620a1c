"""A request's pages with their text, and the prompt prefix that its fields share."""

import heapq
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from vabs_fast.backends.base import Parts
from vabs_fast.media import Box, are_pages
from vabs_fast.media.geometry import get_size, rotate_box
from vabs_fast.ocr import PageText, compute_bm25, normalize_text, read_text
from vabs_fast.parsing.schema import Field
from vabs_fast.parsing.values.conventions import Conventions
from vabs_fast.pipelines.answer import MAX_DIRECT_PAGES
from vabs_fast.pipelines.document.layout import measure_page
from vabs_fast.pipelines.extraction.candidates import Candidate, list_candidates
from vabs_fast.pipelines.extraction.excerpt import (
    build_excerpt,
    build_text_parts,
    build_text_view,
    select_labelled_values,
)
from vabs_fast.pipelines.extraction.labels import MIN_LABEL_MATCH, FieldQuery
from vabs_fast.pipelines.extraction.tables import Table, list_tables
from vabs_fast.request import RequestContext
from vabs_fast.scoring.views import LocatedImage, build_image_parts, build_whole_views
from vabs_fast.utils.cancellation import check_interrupt

_MAX_UNRANKED_PAGE_COUNT = 8  # Of a longer document, only the pages that match a field are searched.
_RANKED_PAGES_PER_FIELD = 3
_MIN_DOCUMENT_LINE_COUNT, _MIN_CHARACTER_COUNT, _MAX_DOWNSCALE = 20, 12, 2


class Document:
    def __init__(self, request: RequestContext, fields: Sequence[Field]) -> None:
        self._request, self._fields = request, fields
        budget = request.direct_budget if request.effort == "high" else request.config.view_tokens
        self.images = build_whole_views(request.media, request.config, budget)
        self.queries = {field.name: FieldQuery(field, fields) for field in fields}
        self._pages: dict[int, PageText] = {}
        self._candidates: dict[int, list[Candidate]] = {}

    def read_page(self, index: int) -> PageText:
        if index not in self._pages:
            check_interrupt()
            self._pages[index] = read_text(self.images[index].view.picture)
        return self._pages[index]

    def list_candidates(self, index: int) -> list[Candidate]:
        if index not in self._candidates:
            self._candidates[index] = list_candidates(self.read_page(index), index)
        return self._candidates[index]

    @cached_property
    def texts(self) -> list[str]:
        """The plain text of each page. A text layer gives that much faster than its boxes."""
        texts = []
        for index, image in enumerate(self.images):
            self._request.report_progress("Reading text", index, len(self.images))
            picture = image.view.picture
            texts.append(picture.text if picture.has_complete_text else self.read_page(index).text)
        return texts

    @cached_property
    def is_text(self) -> bool:
        """Whether an overview and the text show everything. A photo with a few words needs more detail."""
        return any(map(self._is_text_page, self.pages))

    def _is_text_page(self, index: int) -> bool:
        view, line_count = self.images[index].view, len(self.pages[index].lines)
        if not line_count or view.picture.has_complete_text or line_count >= _MIN_DOCUMENT_LINE_COUNT:
            return bool(line_count)
        if len(normalize_text(self.pages[index].text)) < _MIN_CHARACTER_COUNT:  # OCR reads a disc as "O".
            return False
        resolution = self._request.backend.get_resolution(view)
        return max(view.size) <= _MAX_DOWNSCALE * max(resolution) or bool(measure_page(view.picture))

    def has_label(self, field: Field) -> bool:
        query = self.queries[field.name]
        return any(
            query.match_label(line.text) >= MIN_LABEL_MATCH
            for page in self.pages.values()
            for line in page.lines
        )

    @cached_property
    def conventions(self) -> Conventions:
        return Conventions("\n".join(self.texts))

    @cached_property
    def pages(self) -> dict[int, PageText]:
        """The pages that may hold a field, by index. The first and the last are always among them."""
        indices = range(len(self.texts))
        if len(indices) > _MAX_UNRANKED_PAGE_COUNT:
            selected = {0, indices[-1]}
            for field in self._fields:
                scores = compute_bm25(self.texts, f"{field.label} {field.description}")
                selected.update(heapq.nlargest(_RANKED_PAGES_PER_FIELD, indices, key=scores.__getitem__))
            return {index: self.read_page(index) for index in sorted(selected)}
        return {index: self.read_page(index) for index in indices}

    @cached_property
    def candidates(self) -> list[Candidate]:
        return [each for index in self.pages for each in self.list_candidates(index)]

    @cached_property
    def tables(self) -> dict[int, list[Table]]:
        return {index: list_tables(page) for index, page in self.pages.items()}

    @cached_property
    def labelled_values(self) -> dict[str, list[tuple[str, Candidate]]]:
        return {name: select_labelled_values(query, self.candidates) for name, query in self.queries.items()}

    @cached_property
    def overviews(self) -> list[LocatedImage]:
        """The pages that most fields are on. One suffices, unless a field may be visible but not printed."""
        votes = Counter(values[0][1].page_index for values in self.labelled_values.values() if values)
        needs_pixels = any(field.value_type == "choice" for field in self._fields)
        count = MAX_DIRECT_PAGES if needs_pixels or not are_pages(self._request.media) else 1
        return list(
            map(self.build_overview, sorted(heapq.nlargest(count, self.pages, key=votes.__getitem__)))
        )

    def build_overview(self, index: int) -> LocatedImage:
        image = self.images[index]
        view = build_text_view(image.view.picture, self.read_page(index), image.view.budget)
        return image._replace(view=view)

    def restore_box(self, box: Box, index: int) -> Box:
        """Convert `box` from the coordinates of the page's upright overview to those of the file."""
        picture, turns = self.images[index].view.picture, self.read_page(index).quarter_turns
        return rotate_box(box, -turns, get_size(rotate_box(picture.box, turns, picture.size)))

    def build_prefix(self, images: Sequence[LocatedImage]) -> Parts:
        return (*build_image_parts(images), *build_text_parts(self._excerpt))

    @property
    def is_excerpt_complete(self) -> bool:
        return len(self.pages) == len(self.images) and all(
            page.text in self._excerpt for page in self.pages.values()
        )

    @cached_property
    def _excerpt(self) -> str:
        return build_excerpt(
            self.pages, [pair for values in self.labelled_values.values() for pair in values]
        )
