"""The steps for a page of text, or for a question that names no object.

They show the model an overview, the values whose labels match the question, an excerpt, a crop where the
question attends, a coarse tiling, and its own.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from vabs_fast.backends.base import Parts
from vabs_fast.media import Box, are_pages
from vabs_fast.media.geometry import compute_overlap, get_mean_side, get_size
from vabs_fast.ocr import compute_bm25, extract_terms
from vabs_fast.parsing.planner import extract_query
from vabs_fast.parsing.targets import strip_article
from vabs_fast.pipelines.answer import MAX_DIRECT_PAGES, build_native_views, finalize_draft, generate_draft
from vabs_fast.pipelines.document.excerpt import (
    EXCERPT_HEADING,
    build_excerpt,
    build_relevance_map,
    estimate_token_count,
)
from vabs_fast.pipelines.document.lookup import Entry, find_entries, match_answer
from vabs_fast.pipelines.document.sections import (
    Section,
    list_sections,
    read_best_sections,
    read_section,
)
from vabs_fast.pipelines.steps.drafts import (
    DRAFT_COST,
    MAX_SHOWN_IMAGES,
    Draft,
    build_coarse_tiling,
    build_step,
    estimate_cost,
    has_more_detail,
    measure_downscale,
    observe_draft,
    reuse_overview,
)
from vabs_fast.pipelines.steps.grounding import correct_answer, locate_answer
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput
from vabs_fast.scoring.calibration.policy import Features
from vabs_fast.scoring.crop_scorer import CropQuery
from vabs_fast.scoring.views import LocatedImage, build_image_parts
from vabs_fast.search.anytime import CONFIDENT_PROBABILITY, FALLBACK_STEP, Action, Outcome, SearchResult, Step
from vabs_fast.search.crop_node import CropNode, build_trace, expand_node, score_nodes
from vabs_fast.search.proposers.attention import propose_from_attention

_EXCERPT_TOKENS, _TILING_EXCERPT_TOKENS, _FULL_EXCERPT_TOKENS = 400, 700, 3000
_TOKENS_PER_VIEW = 400  # Prefilling this many takes about as long as one view.
_OCR_COST, _GPU_OCR_COST = 1.3, 30  # of a page. OCR runs on the CPU, so beside a GPU it costs more views.
_CROP_LINE_HEIGHT = 19  # in a crop's input pixels
_MIN_CROP_SCALE, _MAX_CROP_SCALE = 0.3, 0.6
_CLEAR_PRESENCE = 0.8


class ReadingPipeline:
    def __init__(
        self, request: RequestContext, images: Sequence[LocatedImage], targets: Sequence[str], is_text: bool
    ) -> None:
        self._is_text = is_text
        self._request, self._images, self._targets = request, images, targets
        self._name = targets[0] if len(targets) == 1 else "answer"
        self._query = " ".join([extract_query(request.question.text), *request.targets])
        self._sections: list[Section] = []  # empty until the text is read
        self._entries: list[Entry] = []
        self._image = next(list_sections(images))  # the one that is cropped and tiled
        self._is_single_view = [self._image] == list(images)
        self._nodes: list[CropNode] = []

    def build_first_step(self) -> Step[Draft]:
        """Of several pages or sections, only the text tells which one to show."""
        if self._is_single_view:
            return self._build_step("overview", 1, self._read_overview)
        return self._build_step("pages", 2, self._read_pages)

    def _build_step(self, name: str, cost: float, run: Callable[[], Outcome[Draft]]) -> Step[Draft]:
        return build_step(self._request, Action("reading", name, cost + DRAFT_COST), run)

    def _read_overview(self) -> Outcome[Draft]:
        outcome = self._draft((self._image.view,))
        if self._is_description(outcome.draft):
            return outcome
        ocr_cost = _OCR_COST if self._request.backend.device.type == "cpu" else _GPU_OCR_COST
        cost = 1 if self._image.view.picture.has_complete_text else 1 + ocr_cost
        text_step = self._build_step("text", cost, lambda: self._read_text([read_section(self._image)]))
        return outcome._replace(next_steps=[text_step, *self._list_native_steps()])

    def _read_pages(self) -> Outcome[Draft]:
        passage = self._name if len(self._targets) == 1 else self._query
        sections = read_best_sections(self._request, self._images, self._query, passage)
        if (
            len(self._targets) == 1
            and self._request.effort != "low"
            and not any(compute_bm25([each.text.text for each in sections], self._query))
        ):
            sections = [read_section(self._find_depicted_target())]
        start_time = time.perf_counter()
        outcome = self._read_text(sections)
        self._request.deadline.timer.record("answer", 2 + DRAFT_COST, time.perf_counter() - start_time)
        if self._is_description(outcome.draft):
            return outcome._replace(next_steps=())
        return outcome._replace(next_steps=[*outcome.next_steps, *self._list_native_steps()])

    def _find_depicted_target(self) -> LocatedImage:
        """Return the section in which the observer rates the target highest, when no text matches."""
        request, best = self._request, (0.0, self._image)
        query = CropQuery(strip_article(self._name), self._query)
        for image in request.deadline.limit(list_sections(self._images), "zoom", 3):
            request.report_progress("Searching")
            score_nodes([node := CropNode(image.view, image.position, "")], request.scorer, query)
            best = max(best, (node.presence_probability, image), key=lambda entry: entry[0])
            if node.presence_probability >= _CLEAR_PRESENCE:
                break
        return best[1]

    def _read_text(self, sections: list[Section]) -> Outcome[Draft]:
        """Answer from the values whose labels match the question, or else from an excerpt."""
        self._sections, self._image = sections, sections[0].image
        self._entries = find_entries([each.text for each in sections], self._query)
        if not self._entries:
            return self._read_excerpt()
        shows_several = len(self._list_shown_images(self._image)) > 1
        prefixes = [f"{each.image.label} " if shows_several else "" for each in sections]
        text = "".join(f"{prefixes[each.page_index]}{each.label}: {each.value}\n" for each in self._entries)
        outcome = self._draft((*self._show_images(self._image), f"{EXCERPT_HEADING}{text}\n"), is_lookup=True)
        return outcome._replace(next_steps=[self._build_step("excerpt", 1, self._read_excerpt)])

    def _read_excerpt(self) -> Outcome[Draft]:
        parts = (*self._show_images(self._image), *self._build_excerpt(_EXCERPT_TOKENS))
        repeats_overview = self._is_single_view and not self._sections[0].text.lines
        outcome = Outcome() if repeats_overview else self._draft(parts)
        return outcome._replace(next_steps=self._list_detail_steps(parts))

    def _list_detail_steps(self, context: Parts) -> list[Step[Draft]]:
        request, steps = self._request, []
        can_zoom = request.config.depth != 0 and measure_downscale(request, self._image.view) > 1
        if can_zoom and (request.profile.heads or self._sections[0].text.lines):
            steps.append(self._build_step("crop", 1, partial(self._read_crop, context)))
        if tiled := build_coarse_tiling(request, self._image):
            excerpt = self._build_excerpt(_TILING_EXCERPT_TOKENS)
            text_cost = sum(estimate_token_count(str(part)) for part in excerpt) / _TOKENS_PER_VIEW
            run = partial(self._draft, (*self._show_images(tiled), *excerpt))
            steps.append(self._build_step("tiling", estimate_cost(request, [tiled]) + text_cost, run))
        return steps

    def _list_native_steps(self) -> list[Step[Draft]]:
        def build_views() -> list[LocatedImage]:
            shown = self._list_shown_images(self._image)
            if len(shown) > 1:
                return build_native_views(self._request, [image.position for image in shown])
            return [image._replace(view=image.view._replace(budget="native"), label="") for image in shown]

        def read_tiling() -> Outcome[Draft]:
            # The views are built again, because reading the text may rotate the image.
            return self._draft(build_image_parts(list(map(reuse_overview, build_views()))))

        if not has_more_detail(self._request, images := build_views()):
            return []
        return [self._build_step(FALLBACK_STEP, estimate_cost(self._request, images), read_tiling)]

    def _read_crop(self, context: Parts) -> Outcome[Draft]:
        """Crop where the attention and the question's words coincide. `context` is already in the cache."""
        request, root, page, scale = self._request, self._root, self._sections[0].text, _MAX_CROP_SCALE
        if page.lines:
            line_height = float(np.median([min(get_size(line.box)) for line in page.lines]))
            side = line_height / _CROP_LINE_HEIGHT * min(request.backend.get_resolution(root.view))
            scale = min(max(side / get_mean_side(root.view.box), _MIN_CROP_SCALE), _MAX_CROP_SCALE)
        relevance = build_relevance_map(self._sections[0], self._query, root.crop_score.attention)
        score = root.crop_score._replace(attention=relevance)
        node, *_ = expand_node(
            root, lambda _, side: propose_from_attention(score, side), scale, request.config
        )
        outcome = self._draft((*context, node.view), node)
        node.presence_probability = outcome.observation.probability
        self._add_node(node)
        return outcome

    def _list_shown_images(self, image: LocatedImage) -> list[LocatedImage]:
        """A question may compare a few images or pages. Of a document with a target, only one is shown."""
        page_limit = 1 if self._targets else MAX_DIRECT_PAGES
        if len(self._images) > (page_limit if are_pages(self._request.media) else MAX_SHOWN_IMAGES):
            return [image]
        return [image if each.position == image.position else each for each in self._images]

    def _show_images(self, image: LocatedImage) -> Parts:
        shown = self._list_shown_images(image)
        return build_image_parts(shown) if len(shown) > 1 else (image.view,)

    @cached_property
    def _root(self) -> CropNode:
        """The image's node, which has the question's attention if the model exposes it."""
        request, (view, _, position, label) = self._request, self._image
        root = CropNode(view, position, label.rstrip(":") or "overview")
        if request.profile.heads:
            score_nodes([root], request.scorer, CropQuery("", self._query))
        self._add_node(root)
        return root

    def _add_node(self, node: CropNode) -> None:
        self._nodes.append(node)
        trace_node = node.to_trace_node(self._name)
        self._request.report_nodes(
            [replace(trace_node, state=self._restore_box(node.view.box))], len(self._nodes)
        )

    def _restore_box(self, box: Box) -> Box:
        return self._sections[0].restore_box(box) if self._sections else box

    def _build_excerpt(self, max_tokens: int) -> Parts:
        query = " ".join([self._query, *self._request.question.options])
        return build_excerpt(self._sections, query, max_tokens, self._root.crop_score.attention)

    def _draft(self, parts: Parts, node: CropNode | None = None, is_lookup: bool = False) -> Outcome[Draft]:
        question, region = self._request.question.text, node.view.box if node else None
        answer = generate_draft(self._request, parts)
        draft = Draft(answer, parts, node=node)
        spans = [
            (span, each)
            for each in self._sections
            if (span := locate_answer(answer, question, each.text, region))
        ]
        if spans:
            span, section = max(spans, key=lambda entry: entry[0].similarity)
            is_cut = region is not None and 0 < compute_overlap(span.box, region) < 1
            corrected = correct_answer(answer, question, span, is_cut, completes_codes=not self._is_text)
            if corrected is not answer or span.similarity == 1 or span.is_superstring:
                box = section.enclose_rows(span.lines)
                draft = draft._replace(answer=corrected, span=span, evidence=(section.image.position, box))
        terms = set(extract_terms(answer.text))
        is_echo = answer.choice is None and bool(terms) and terms <= set(extract_terms(self._query))
        return observe_draft(
            draft, {"echo": is_echo, "lookup": is_lookup, **self._rate_label(draft.answer.text)}
        )

    def _rate_label(self, answer: str) -> Features:
        """Return how well the label of `answer` matches the question, and how much better another does."""
        match = match_answer(answer, self._entries)
        best_match = max((entry.match for entry in self._entries), default=0)
        return {"label_match": match**2, "label_deficit": best_match**2 - match**2}

    def _is_description(self, draft: Draft | None) -> bool:
        """A long answer about the whole picture cannot be rated, so it is generated only once."""
        return bool(draft and draft.answer.truncated and not self._targets)

    def _build_description_parts(self, draft: Draft) -> Parts:
        request, deadline = self._request, self._request.deadline
        images = build_native_views(request, [image.position for image in self._images])
        tiled = build_coarse_tiling(request, self._image) if self._is_single_view else None
        if request.effort == "low":
            return draft.parts
        if request.effort == "medium" and request.policy and self._is_single_view:
            if measure_downscale(request, self._image.view) <= 1:
                return draft.parts
            images = [tiled] if tiled else images
        if not deadline.allows(FALLBACK_STEP, 2 * estimate_cost(request, images)):
            return draft.parts
        if images != [tiled] or not self._is_text:
            return build_image_parts(images)
        self._sections = (
            deadline.run(lambda: [read_section(self._image)], 2 * estimate_cost(request, images)) or []
        )
        return (*build_image_parts(images), *self._build_excerpt(_FULL_EXCERPT_TOKENS))

    def build_output(self, result: SearchResult[Draft]) -> PipelineOutput:
        request, draft = self._request, result.draft
        if self._is_description(draft):
            answer = finalize_draft(request, draft.answer, self._build_description_parts(draft))
            return PipelineOutput(answer, None, self._images)
        answer = finalize_draft(request, draft.answer, draft.parts)
        has_match = any(compute_bm25([section.text.text for section in self._sections], self._query))
        is_missing = bool(self._sections) and not (
            draft.span or has_match or result.belief.confidence >= CONFIDENT_PROBABILITY
        )
        position, box = draft.evidence or (
            self._image.position,
            None if is_missing else self._estimate_box(draft),
        )
        images = [
            image._replace(boxes={self._name: box} if box else {})
            for image in self._images
            if image.position == position
        ]
        nodes = build_trace(self._name, self._nodes, draft.node or self._nodes[0]) if self._nodes else []
        trace = [replace(node, state=self._restore_box(cast(Box, node.state))) for node in nodes]
        return PipelineOutput(
            answer, result.belief.confidence, images, self._targets if is_missing else (), trace
        )

    def _estimate_box(self, draft: Draft) -> Box | None:
        """Return the draft's crop, or else the crop that the question's attention proposes."""
        if draft.node:
            return self._restore_box(draft.node.view.box)
        if not self._targets or self._root.crop_score.attention is None:
            return None
        side = _MAX_CROP_SCALE * get_mean_side(self._image.view.box)
        return self._restore_box(propose_from_attention(self._root.crop_score, side)[0].box)
