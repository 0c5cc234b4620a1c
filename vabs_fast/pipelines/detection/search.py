"""`find` with the model alone: scans a grid, verifies each candidate in a zoomed crop, and merges parts."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vabs_fast.backends.base import View
from vabs_fast.media import Box
from vabs_fast.media.geometry import (
    build_square_box,
    compute_iou,
    compute_overlap,
    get_centre,
    get_mean_side,
    get_size,
    tile_box,
    translate_box,
)
from vabs_fast.parsing.targets import strip_article
from vabs_fast.pipelines.detection.detector import Detection, Detector
from vabs_fast.pipelines.detection.masking import mask_boxes
from vabs_fast.pipelines.detection.merging import merge_adjacent_boxes
from vabs_fast.pipelines.detection.segmentation import Proposal
from vabs_fast.result import Match
from vabs_fast.scoring.confidence import OBJECT_PRESENCE, PresenceFeatures, estimate_presence
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.utils.cancellation import ProgressCallback

_MIN_CROP_FRACTION, _MAX_CROP_FRACTION = 0.28, 0.45  # a grid crop's side over the picture's mean side
# These three are on the scale of `Detection.evidence`.
_MIN_PROPOSAL_EVIDENCE = 0.25
MIN_MATCH_EVIDENCE = 0.75
_MAX_REFERENCE_EVIDENCE = 1.75
_MIN_EVIDENCE_RATIO = 0.65  # of the best match's evidence, since a false positive scores lower
_MIN_PRIORITY = 0.15  # a proposal's weight times its view's evidence
_ZOOM_SCALE = 2.5  # a zoomed crop's side over its candidate's
MIN_CROP_SIDE = 48  # in pixels; a smaller crop shows only blur
_MAX_VERIFICATIONS = 256  # per picture
_MAX_ZOOMS = 3  # per candidate
_DUPLICATE_OVERLAP = 0.5  # Boxes with this overlap are the same instance.
_VISITED_IOU = 0.25  # A candidate with this IoU with a visited one would get nearly the same crop.
_MIN_WEIGHT_RATIO = 0.4  # of the top proposal's weight, in a zoomed crop
_MAX_SUBDIVISIONS = 3
_PASS_COUNT = 3  # of scanning and verification


class Candidate(NamedTuple):
    box: Box
    priority: float
    zoom_count: int = 0  # the zoomed crops already scored for it


def locate_best_proposal(view: View, target: str, scorer: CropScorer) -> Box | None:
    """Return the top proposal's box in `view`, or None if its evidence is too low for a match."""
    detector = Detector(scorer, strip_article(target))
    (detection,) = detector.detect([view], MIN_MATCH_EVIDENCE, is_zoomed=False)
    return detection.proposals[0].box if detection.proposals else None


class PictureSearch:
    """The search of one picture, which is a whole image, a page or a frame."""

    def __init__(
        self, full_view: View, picture_index: int, detector: Detector, report_progress: ProgressCallback
    ) -> None:
        self._full_view, self._picture_index = full_view, picture_index
        self._detector, self._report_progress = detector, report_progress
        self._view_pixels = math.prod(detector.backend.get_resolution(full_view))
        self._batch_size = detector.scorer.get_batch_size(self._view_pixels)
        self._candidates: list[Candidate] = []
        self._visited: list[Box] = []  # candidates whose zoomed crop was scored
        self._verified: dict[Box, float] = {}  # each match's evidence

    def run(self, depth: int | None) -> list[Match]:
        """One instance draws attention from others, so a crop is scanned again with its matches masked."""
        crops = self._build_grid(depth)
        for _ in range(_PASS_COUNT):
            previous = set(self._verified)
            self._scan_crops(crops)
            self._verify_candidates()
            added = self._verified.keys() - previous
            crops = [crop for crop in crops if _overlaps_any(crop, added)]
            crops = [crop for crop in crops if crop != self._full_view.box] or crops
        best_evidence = max(self._verified.values(), default=0)
        threshold = _MIN_EVIDENCE_RATIO * min(_MAX_REFERENCE_EVIDENCE, best_evidence)
        kept = {box: evidence for box, evidence in self._verified.items() if evidence >= threshold}
        return [
            Match(box, estimate_presence(OBJECT_PRESENCE, PresenceFeatures(evidence)), self._picture_index)
            for box, evidence in merge_adjacent_boxes(kept, self._full_view, self._detector).items()
        ]

    def _scan_crops(self, crops: Sequence[Box]) -> None:
        """Score `crops`, and queue their proposals as candidates."""
        unlocalized = []
        for start in range(0, len(crops), self._batch_size):
            self._report_progress("Covering", start, len(crops))
            batch = crops[start : start + self._batch_size]
            for detection in self._detect_in_crops(batch, _MIN_PROPOSAL_EVIDENCE):
                self._add_candidates(detection.proposals, detection)
                if detection.evidence >= MIN_MATCH_EVIDENCE and not detection.proposals:
                    unlocalized.append(detection)
        for detection in reversed(unlocalized):  # The full view is last: its box is the loosest.
            if all(compute_overlap(box, detection.view.box) < 1 for box in self._verified):
                self._localize_by_subdivision(detection)

    def _verify_candidates(self) -> None:
        """Score each candidate's zoomed crop, by descending priority."""
        while (done := len(self._visited)) < _MAX_VERIFICATIONS and (batch := self._pop_batch()):
            self._report_progress("Verifying", done, done + len(batch) + len(self._candidates))
            crops = [self._build_zoom_box(candidate.box) for candidate in batch]
            detections = self._detect_in_crops(crops, MIN_MATCH_EVIDENCE, is_zoomed=True)
            for candidate, detection in zip(batch, detections, strict=True):
                self._update_candidate(candidate, detection)

    def _build_grid(self, depth: int | None) -> list[Box]:
        box = self._full_view.box
        # The lower bound keeps a thin strip from producing hundreds of crops.
        reference_side = max(get_mean_side(box), max(get_size(box)) / 16)
        if depth is None:
            side = max(1.5 * math.sqrt(self._view_pixels), _MIN_CROP_FRACTION * reference_side)
            side = min(side, _MAX_CROP_FRACTION * reference_side)
        else:
            side = max(reference_side * _MAX_CROP_FRACTION**depth, MIN_CROP_SIDE)
        return list(dict.fromkeys([box, *(tile_box(box, side, side) if depth != 0 else ())]))

    def _detect_in_crops(
        self, boxes: Sequence[Box], min_evidence: float, is_zoomed: bool = False
    ) -> list[Detection]:
        """Mask the matches, or any crop that includes one would score high."""
        views = [self._full_view._replace(box=box) for box in boxes]
        masked = [mask_boxes(view, list(self._verified)) for view in views]
        results, detections = self._detector.detect(masked, min_evidence, is_zoomed), []
        for view, detection in zip(views, results, strict=True):
            x, y = view.box[0] - detection.view.box[0], view.box[1] - detection.view.box[1]
            proposals = [each._replace(box=translate_box(each.box, x, y)) for each in detection.proposals]
            detections.append(Detection(view, detection.evidence, proposals))
        return detections

    def _pop_batch(self) -> list[Candidate]:
        self._candidates.sort(key=lambda candidate: candidate.priority)
        batch: list[Candidate] = []
        while self._candidates and len(batch) < self._batch_size:
            candidate = self._candidates.pop()
            is_repeat = not candidate.zoom_count and any(
                compute_iou(candidate.box, box) >= _VISITED_IOU for box in self._visited
            )
            if not (is_repeat or _overlaps_any(candidate.box, self._verified)):
                batch.append(candidate)
                self._visited.append(candidate.box)
        return batch

    def _build_zoom_box(self, box: Box) -> Box:
        return build_square_box(
            get_centre(box), max(_ZOOM_SCALE * max(get_size(box)), MIN_CROP_SIDE), self._full_view.box
        )

    def _update_candidate(self, candidate: Candidate, detection: Detection) -> None:
        """Drop `candidate`, accept it, or queue it for a better crop, given its zoomed crop's `detection`."""
        if detection.evidence < MIN_MATCH_EVIDENCE:
            return
        if not detection.proposals:
            self._add_match(candidate.box, detection.evidence)
            return
        # The evidence applies to the most attended objects, which may be the candidate's neighbours.
        min_weight = _MIN_WEIGHT_RATIO * detection.proposals[0].weight
        proposals = [each for each in detection.proposals if each.weight >= min_weight]
        matching = next((each for each in proposals if _overlaps_any(each.box, [candidate.box])), None)
        self._add_candidates([proposal for proposal in proposals if proposal is not matching], detection)
        if matching is None:
            return
        is_small = max(get_size(matching.box)) < max(detection.view.size) / (2 * _ZOOM_SCALE)
        needs_zoom = is_small or self._is_truncated(matching.box, detection.view)
        if needs_zoom and candidate.zoom_count + 1 < _MAX_ZOOMS:
            self._candidates.append(Candidate(matching.box, math.inf, candidate.zoom_count + 1))
        else:
            self._add_match(matching.box, detection.evidence)

    def _add_candidates(self, proposals: Sequence[Proposal], detection: Detection) -> None:
        for box, weight in (each for each in proposals if each.weight * detection.evidence >= _MIN_PRIORITY):
            # Another view may contain the whole object, and its candidate takes precedence.
            discount = 0.25 if self._is_truncated(box, detection.view) else 1
            self._candidates.append(Candidate(box, discount * weight * detection.evidence))

    def _is_truncated(self, box: Box, view: View) -> bool:
        """Return whether `box` touches an edge of `view` that is not an edge of the picture."""
        edges = zip(box, view.box, self._full_view.box, strict=True)
        return any(abs(edge - limit) <= 0.01 * max(view.size) and limit != end for edge, limit, end in edges)

    def _localize_by_subdivision(self, detection: Detection) -> None:
        """Without proposals, accept the smallest crop that still reaches `MIN_MATCH_EVIDENCE`."""
        for _ in range(_MAX_SUBDIVISIONS):
            width, height = detection.view.size
            quarters = tile_box(detection.view.box, 0.56 * width, 0.56 * height)
            best = max(self._detect_in_crops(quarters, math.inf), key=lambda each: each.evidence)
            if best.evidence < MIN_MATCH_EVIDENCE:
                break
            detection = best
        # A part of the object is enough for high evidence, so the crop may truncate it.
        side = 1.5 * max(detection.view.size)
        expanded = build_square_box(get_centre(detection.view.box), side, self._full_view.box)
        self._add_match(expanded, detection.evidence)

    def _add_match(self, box: Box, evidence: float) -> None:
        if not _overlaps_any(box, self._verified):
            self._verified[box] = evidence


def _overlaps_any(box: Box, others: Iterable[Box]) -> bool:
    return any(compute_overlap(box, other) >= _DUPLICATE_OVERLAP for other in others)
