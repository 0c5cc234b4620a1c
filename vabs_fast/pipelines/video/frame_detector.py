"""Detects a target in frames, and encodes only the regions that changed."""

import functools
import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

from vabs_fast.backends.base import TokenBudget, View
from vabs_fast.media import Box, get_picture
from vabs_fast.media.geometry import build_square_box, get_centre, get_mean_side, get_size
from vabs_fast.pipelines.detection.detector import Detection, Detector
from vabs_fast.pipelines.video.thumbnails import Thumbnails, split_at_widest_gap
from vabs_fast.scoring.confidence import FRAME_PRESENCE, PresenceFeatures, estimate_presence

# These are on the scale of `Detection.evidence`.
_MIN_PROPOSAL_EVIDENCE = 0.25
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.6, 0.9
_STRONG_EVIDENCE = 1.25
_THRESHOLD_PEAK_RATIO = 1 / 3
_ZOOM_SCALE = 2.0  # a zoomed crop's side over that of the object or the changed region
_MIN_CROP_FRACTION = 0.3  # of the frame's mean side, since blur causes false positives
_SUFFICIENT_CROP_SIDE = 256  # pixels that avoid such blur in a large frame
_MAX_ZOOM_SIDE_RATIO = 0.6  # A zoomed crop is scored only if its side is below this fraction of its parent's.


class FrameDetection(NamedTuple):
    """The result for one frame. It references no pixels, so a long video's results take little memory."""

    timestamp: float
    evidence: float
    crop: Box  # the region that was scored
    box: Box  # the target's location, if it is present
    is_zoomed: bool

    @property
    def quality(self) -> tuple[bool, float]:
        """A sort key. A confident zoomed crop ranks highest, since its box is tighter."""
        return self.is_zoomed and self.evidence >= _MAX_THRESHOLD, self.evidence

    @property
    def confidence(self) -> float:
        return estimate_presence(FRAME_PRESENCE, PresenceFeatures(self.evidence))


class FrameDetector:
    """The detector of one target. `detections` has the results of the frames that the model scored."""

    def __init__(self, thumbnails: Thumbnails, detector: Detector, budget: TokenBudget) -> None:
        self._thumbnails, self._detector, self._budget = thumbnails, detector, budget
        self._frame_box = (0, 0, *thumbnails.video.size)
        self.detections: list[FrameDetection] = []
        self._max_evidence = -math.inf
        # Among many frames some are weak false positives, so one frame must have strong evidence.
        self.is_confirmed = False
        self._get_cell_slices = functools.cache(
            thumbnails.get_cell_slices
        )  # Called for each sample and detection.

    def is_present(self, detection: FrameDetection, tolerance: float = 0) -> bool:
        """Return whether `detection` reaches the threshold minus `tolerance`.

        The threshold rises with the maximum evidence: a model that scores the target that high gives lower
        scores to a similar object, or to a scene where the target is merely plausible.
        """
        threshold = min(max(_MIN_THRESHOLD, _THRESHOLD_PEAK_RATIO * self._max_evidence), _MAX_THRESHOLD)
        return detection.evidence >= threshold - tolerance

    def find_reusable(self, timestamp: float) -> FrameDetection | None:
        """Return an earlier detection that is valid for this frame because its pixels are unchanged.

        For a confident detection only its crop must be unchanged. For any other, the whole frame must be.
        """
        ranked = sorted(self.detections, key=lambda each: -each.evidence)
        changes = self._thumbnails.find_changed_cells(timestamp, [each.timestamp for each in ranked])
        for detection, changed in zip(ranked, changes, strict=True):
            required_box = detection.crop if detection.evidence >= _MAX_THRESHOLD else self._frame_box
            if not changed[self._get_cell_slices(required_box)].any():
                return detection
        return None

    def detect_frames(self, timestamps: Sequence[float]) -> list[FrameDetection]:
        """Score the frames in one batch, and then a zoomed crop of each one's top proposal."""
        views_by_frame = [self._build_changed_views(timestamp) for timestamp in timestamps]
        scored = iter(self._detector.detect(list(chain(*views_by_frame)), _MIN_PROPOSAL_EVIDENCE))
        best = [max(islice(scored, len(views)), key=lambda each: each.evidence) for views in views_by_frame]
        # Once the target is confirmed, a frame with strong evidence needs no zoomed crop.
        max_zoom_evidence = _STRONG_EVIDENCE if self.is_confirmed else math.inf
        zoomed_views = {
            index: each.view._replace(box=box)
            for index, each in enumerate(best)
            if each.proposals
            and each.evidence < max_zoom_evidence
            and (box := self._build_zoom_box(each.proposals[0].box, each.view.box))
        }
        if zoomed_views:
            rescored = self._detector.detect([*zoomed_views.values()], _MIN_THRESHOLD)
            for index, zoomed in zip(zoomed_views, rescored, strict=True):
                if best[index].evidence >= _STRONG_EVIDENCE and zoomed.evidence >= _MIN_THRESHOLD:
                    self.is_confirmed = True
                best[index] = zoomed
        detections = list(map(_build_frame_detection, timestamps, best))
        self.detections += detections
        self._max_evidence = max(each.evidence for each in self.detections)
        self.is_confirmed |= self._max_evidence >= _MAX_THRESHOLD
        return detections

    def _build_changed_views(self, timestamp: float) -> list[View]:
        """Return the one or two regions that differ from the most similar frame without the target."""
        picture = get_picture(self._thumbnails.video, timestamp).to(self._detector.backend.device)
        negative_times = [each.timestamp for each in self.detections if not self.is_present(each)]
        changed = min(
            self._thumbnails.find_changed_cells(timestamp, negative_times),
            key=lambda cells: cells.sum(),
            default=None,
        )
        if changed is not None and changed.any():
            for groups in ([changed], split_at_widest_gap(changed)):
                boxes = [
                    self._build_zoom_box(self._thumbnails.get_bounding_box(cells), self._frame_box)
                    for cells in groups
                ]
                if all(boxes):
                    return [View(picture, box, self._budget) for box in boxes if box]
        return [View(picture, self._frame_box, self._budget)]

    def _build_zoom_box(self, box: Box, parent_box: Box) -> Box | None:
        """Return a square around `box`, or None if it is not much smaller than `parent_box`."""
        min_side = min(_MIN_CROP_FRACTION * get_mean_side(self._frame_box), _SUFFICIENT_CROP_SIDE)
        side = max(_ZOOM_SCALE * max(get_size(box)), min_side)
        return (
            build_square_box(get_centre(box), side, self._frame_box)
            if side < _MAX_ZOOM_SIDE_RATIO * get_mean_side(parent_box)
            else None
        )


def _build_frame_detection(timestamp: float, detection: Detection) -> FrameDetection:
    view = detection.view
    box = detection.proposals[0].box if detection.proposals else view.box
    return FrameDetection(timestamp, detection.evidence, view.box, box, view.box != view.picture.box)
