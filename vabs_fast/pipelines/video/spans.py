"""Finds every span in which a target is visible: scores the scan's frames, then bisects each transition."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from vabs_fast.config import Config
from vabs_fast.media import Video, get_picture
from vabs_fast.parsing.targets import strip_article
from vabs_fast.pipelines.detection.detector import Detector
from vabs_fast.pipelines.detection.pipeline import locate_best_candidate, select_detector
from vabs_fast.pipelines.video.frame_detector import FrameDetection, FrameDetector
from vabs_fast.pipelines.video.scan import Span, VideoScan
from vabs_fast.result import Match
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.utils.profiling import Profiler

type DetectionCallback = Callable[[list[FrameDetection]], None]

_FLICKER_TOLERANCE = 0.15  # on the scale of `Detection.evidence`
_BISECTION_PRECISION = 0.51  # in steps; it puts a boundary within a quarter step of the true one


class Occurrence(NamedTuple):
    span: Span
    best_detection: FrameDetection
    first_detection: FrameDetection
    last_detection: FrameDetection


def find_spans(
    video: Video, target: str, scorer: CropScorer, config: Config, profiler: Profiler
) -> list[Match]:
    """Return a match per occurrence, by descending confidence. `box` and `place` are of its best frame."""
    search = SpanSearch(VideoScan(video, config.frames, profiler.report_progress), target, scorer, config)
    search.scan_frames()
    phrase, matches = strip_article(target), []
    for span, detection, *_ in search.find_occurrences():
        box = None
        with profiler.pause():
            detector = select_detector(phrase, scorer, config)
        if detector:  # Its boxes are tighter than those from attention.
            picture = get_picture(video, detection.timestamp)
            box = locate_best_candidate(picture, detection.crop, phrase, detector, profiler.report_progress)
        matches.append(Match(box or detection.box, detection.confidence, detection.timestamp, span))
    return sorted(matches, key=lambda match: -match.confidence)


class SpanSearch:
    """The search for one target. `detections_by_time` has both scored and reused detections."""

    def __init__(self, scan: VideoScan, target: str, scorer: CropScorer, config: Config) -> None:
        crop_detector = Detector(scorer, strip_article(target))
        self.detector = FrameDetector(scan.thumbnails, crop_detector, config.view_tokens)
        self._scan, self._batch_size = scan, scorer.get_batch_size()
        self.detections_by_time: dict[float, FrameDetection] = {}

    def scan_frames(self, on_detections: DetectionCallback | None = None) -> None:
        self._detect_frames("Searching", self._scan.selected_times, on_detections)

    def find_occurrences(self) -> list[Occurrence]:
        """After `scan_frames`, bisect each transition, and return the occurrences in chronological order."""
        if not self.detector.is_confirmed:
            return []
        for done, timestamp in enumerate(self._scan.sample_times):
            if done % 128 == 0:
                self._scan.report_progress("Narrowing", done, len(self._scan.sample_times))
            self._reuse_detection(timestamp)
        # An occurrence would otherwise extend over the unscored frames at either end of the video.
        first, last = min(self.detections_by_time.values()), max(self.detections_by_time.values())
        edges = (first, self._scan.sample_times[0]), (last, self._scan.sample_times[-1])
        self._detect_frames(
            "Narrowing", [edge for nearest, edge in edges if self.detector.is_present(nearest)]
        )
        max_gap = _BISECTION_PRECISION * self._scan.step
        while midpoints := [(a + b) / 2 for a, b in self._find_transitions() if b - a > max_gap]:
            self._detect_frames("Narrowing", midpoints)

        video, detections = self._scan.video, sorted(self.detections_by_time.values())
        # Each detection represents the interval that is nearer to it than to its neighbours.
        boundaries = ((a.timestamp + b.timestamp) / 2 for a, b in pairwise(detections))
        bounds = [video.start, *boundaries, video.duration]
        runs: list[list[int]] = []
        for index in (index for index, each in enumerate(detections) if self.detector.is_present(each)):
            if runs and self._is_flicker(detections[runs[-1][-1] + 1 : index]):
                runs[-1].append(index)
            else:
                runs.append([index])
        return [
            Occurrence(
                span=(round(bounds[run[0]], 3), round(bounds[run[-1] + 1], 3)),
                best_detection=max((detections[index] for index in run), key=lambda each: each.quality),
                first_detection=detections[run[0]],
                last_detection=detections[run[-1]],
            )
            for run in runs
        ]

    def _is_flicker(self, gap: Sequence[FrameDetection]) -> bool:
        """Return whether the detections between two positive ones are only briefly below the threshold."""
        is_brief = not gap or gap[-1].timestamp - gap[0].timestamp < self._scan.step
        return is_brief and all(self.detector.is_present(detection, _FLICKER_TOLERANCE) for detection in gap)

    def _detect_frames(
        self, stage: str, timestamps: Sequence[float], on_detections: DetectionCallback | None = None
    ) -> None:
        for start in range(0, len(timestamps), self._batch_size):
            self._scan.report_progress(stage, start, len(timestamps))
            batch = timestamps[start : start + self._batch_size]
            if unscored := [timestamp for timestamp in batch if not self._reuse_detection(timestamp)]:
                detections = self.detector.detect_frames(unscored)
                self.detections_by_time.update(zip(unscored, detections, strict=True))
                if on_detections:
                    on_detections(detections)

    def _reuse_detection(self, timestamp: float) -> bool:
        """Reuse an earlier detection if possible. Return whether `timestamp` now has one."""
        if timestamp not in self.detections_by_time and (reusable := self.detector.find_reusable(timestamp)):
            self.detections_by_time[timestamp] = reusable._replace(timestamp=timestamp)
        return timestamp in self.detections_by_time

    def _find_transitions(self) -> list[Span]:
        """Return the pairs of adjacent timestamps between which the target appears or disappears."""
        pairs, is_present = pairwise(sorted(self.detections_by_time.values())), self.detector.is_present
        return [(a.timestamp, b.timestamp) for a, b in pairs if is_present(a) != is_present(b)]
