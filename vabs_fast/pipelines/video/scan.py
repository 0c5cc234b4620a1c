"""Selects the frames to decode, and those of them to score, without a model."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress, pairwise

import numpy as np

from vabs_fast.media import Video
from vabs_fast.pipelines.video.events import find_event_frames
from vabs_fast.pipelines.video.outliers import rank_outlier_frames
from vabs_fast.pipelines.video.thumbnails import Thumbnails
from vabs_fast.utils.cancellation import ProgressCallback, check_interrupt

type Span = tuple[float, float]
"""A start and an end, in seconds."""

_MAX_STEP_SECONDS = 2.0  # the approximate interval between scored frames while the picture changes
_MIN_STEP_COUNT = 16  # A short clip's step is reduced to give this many.
_MAX_SELECTED_FRAMES = 112  # With zoomed crops and bisection, this is about the cost of `mode="search"`.
_MAX_UNIFORM_FRAMES = 256  # for a constantly changing picture; `mode="search"` scans as many
_SAMPLES_PER_STEP = 4  # wherever the frames between keyframes are decoded
_MAX_DENSE_SECONDS = 300  # A video of up to this length is decoded in full.
_MIN_KEYFRAME_GAP = 0.5  # in steps; closer keyframes of a longer, constantly changing video are thinned
_BATCH_SIZE = 4096  # samples whose thumbnails are in memory before they are thinned
# These two are in steps. Both ensure that no event of `_MAX_BRIEF_EVENT` steps or more is skipped.
_MAX_SAMPLE_GAP = 1.45  # between two samples of a longer video
_MIN_SELECTED_GAP = 0.7  # between two selected frames of a moving picture
_MAX_BRIEF_EVENT = 1.5  # in steps; a shorter event is exempt from both gaps
_MAX_OUTLIER_RATIO = 0.25  # of the selected frames, which bounds the cost of false positives
_MAX_NOVELTY = 0.05  # The distance between frames, as the fraction of changed cells, saturates here.


class VideoScan:
    """The model-free analysis of a video, shared by the searches for all targets.

    Each of `sample_times` has a thumbnail. `selected_times` is the subset that the model scores.
    """

    def __init__(self, video: Video, frame_count: int | None, report_progress: ProgressCallback) -> None:
        self.video, self.thumbnails, self.report_progress = video, Thumbnails(video), report_progress
        self.step = min(_MAX_STEP_SECONDS, video.length / max(frame_count or 0, _MIN_STEP_COUNT))
        self._max_selected, self._max_uniform = (
            frame_count or _MAX_SELECTED_FRAMES,
            frame_count or _MAX_UNIFORM_FRAMES,
        )
        self.sample_times, exempt_times = self._read_samples(self._compute_sample_times())
        self.selected_times = self._select_frames(exempt_times)

    def _compute_sample_times(self) -> list[float]:
        """Sample densely, except between those close keyframes of a long video where that adds nothing.

        It adds nothing if the packets show a static picture, or if the keyframes exhaust the frame limit.
        """
        video, dense_gap = self.video, self.step / _SAMPLES_PER_STEP
        if video.length <= _MAX_DENSE_SECONDS:
            return _subdivide_interval(video.start, video.duration, dense_gap)
        keyframes = sorted({video.start, *video.list_keyframes(), video.duration})
        max_gap = _MAX_SAMPLE_GAP * self.step
        is_saturated = min(np.diff(keyframes)) <= max_gap and self._exhausts_frame_limit(keyframes)
        static_intervals, timestamps = set(video.list_static_intervals()), {video.duration}
        keyframe_gap = _MIN_KEYFRAME_GAP * self.step if is_saturated else dense_gap
        for start, end in pairwise(_thin_timestamps(keyframes, keyframe_gap)):
            is_skipped = end - start <= max_gap and (is_saturated or (start, end) in static_intervals)
            timestamps.update([start] if is_skipped else _subdivide_interval(start, end, dense_gap))
        return sorted(timestamps)

    def _exhausts_frame_limit(self, keyframes: Sequence[float]) -> bool:
        """Return whether `_max_selected` evenly spaced keyframes all have the maximum novelty."""
        timestamps, distinct_times = keyframes[:: max(1, len(keyframes) // self._max_uniform)], list[float]()
        if len(timestamps) < self._max_selected:
            return False
        self.thumbnails.load_thumbnails(
            timestamps, lambda done: self.report_progress("Reading keyframes", done, len(timestamps))
        )
        for timestamp in timestamps:
            check_interrupt()
            if all(self.thumbnails.measure_changed_fractions(timestamp, distinct_times) >= _MAX_NOVELTY):
                distinct_times.append(timestamp)
        return len(distinct_times) >= self._max_selected

    def _read_samples(self, timestamps: list[float]) -> tuple[list[float], set[float]]:
        """Return the timestamps whose thumbnails are retained, and those of events and static frames.

        A long video's samples are thinned, because each is compared with every scored frame.
        """
        max_gap = _MAX_SAMPLE_GAP * self.step if self.video.length > _MAX_DENSE_SECONDS else 0
        retained_times, event_times, fractions = timestamps[:1], set[float](), [1.0]

        def report_count(start: int, count: int) -> None:
            self.report_progress("Reading the video", start + count, len(timestamps))

        for start in range(0, len(timestamps) - 1, _BATCH_SIZE):
            end = start + _BATCH_SIZE + 1  # A batch's last sample is also the next one's first.
            batch = timestamps[start:end]
            self.thumbnails.load_thumbnails(batch, partial(report_count, start))
            changes = np.concatenate([self.thumbnails.find_changed_cells(a, [b]) for a, b in pairwise(batch)])
            event_times |= find_event_frames(
                self.thumbnails, batch, changes, _MAX_BRIEF_EVENT * self.step, fractions[-1]
            )
            fractions += changes.mean((1, 2)).tolist()
            candidates = [retained_times[-1], *timestamps[start + 1 : end + 1]]
            retained_times += _thin_timestamps(candidates, max_gap, event_times)[1:-1]
            self.thumbnails.evict_thumbnails(set(batch[:-1]).difference(retained_times))
        # A static frame may be a pause between two events.
        is_static = (not (before or after) for before, after in pairwise(fractions))
        return [*retained_times, timestamps[-1]], event_times.union(compress(timestamps, is_static))

    def _select_frames(self, exempt_times: Collection[float]) -> list[float]:
        """Select frames by farthest-point sampling on their thumbnails.

        A static interval gets one frame whatever its length, and none if it repeats an earlier picture.
        Ties at `_MAX_NOVELTY` go to uniformly spaced samples, then to the one farthest in time.
        If novelty is still maximal at the limit, the remaining uniformly spaced samples are selected too.
        `exempt_times` may be closer than `_MIN_SELECTED_GAP` to a selected frame. So may outliers,
        which are added last if the limit allows.
        """
        timestamps = np.array(self.sample_times)
        novelty, gap = np.full(len(timestamps), _MAX_NOVELTY), np.full(len(timestamps), np.inf)
        is_exempt = np.array([timestamp in exempt_times for timestamp in self.sample_times])
        is_uniform, limit = self._mark_uniform_samples(), self._max_selected
        remaining, selected_times = np.arange(len(timestamps)), list[float]()
        while len(remaining) and len(selected_times) < limit:
            self.report_progress("Comparing frames", len(selected_times), limit)
            best = remaining[np.lexsort((-gap[remaining], ~is_uniform[remaining], -novelty[remaining]))[0]]
            selected_times.append(timestamp := float(timestamps[best]))
            if len(selected_times) == self._max_selected and novelty[best] == _MAX_NOVELTY:
                limit, novelty = self._max_uniform, novelty * is_uniform
            changed = self.thumbnails.measure_changed_fractions(timestamp, timestamps[remaining].tolist())
            novelty[remaining] = np.minimum(novelty[remaining], changed)
            gap = np.minimum(gap, abs(timestamps - timestamp))
            remaining = np.flatnonzero((novelty > 0) & (is_exempt | (gap > _MIN_SELECTED_GAP * self.step)))
        selected_times.sort()
        spare_count = self._max_selected - len(selected_times)
        if (outlier_count := min(spare_count, int(_MAX_OUTLIER_RATIO * len(selected_times)))) > 0:
            outlier_times = rank_outlier_frames(
                self.thumbnails, timestamps[novelty > 0].tolist(), selected_times
            )
            selected_times += outlier_times[:outlier_count]
        return sorted(selected_times)

    def _mark_uniform_samples(self) -> np.ndarray:
        """Mark uniformly spaced samples if the video has more steps than `_max_selected`.

        Repeatedly halving the widest gap would leave some gaps twice as wide as others.
        """
        is_uniform, step_count = np.zeros(len(self.sample_times), bool), round(self.video.length / self.step)
        if step_count > self._max_selected:
            timestamps = self.video.list_even_times(min(step_count, self._max_uniform))
            is_uniform[np.searchsorted(self.sample_times, timestamps)] = True
        return is_uniform


def _thin_timestamps(
    timestamps: Sequence[float], max_gap: float, required: Collection[float] = ()
) -> list[float]:
    """Drop each timestamp that is not `required`, unless that opens a gap wider than `max_gap`."""
    kept = [timestamps[0]]
    for timestamp, following in pairwise(timestamps[1:]):
        if timestamp in required or following - kept[-1] > max_gap:
            kept.append(timestamp)
    return [*kept, timestamps[-1]]


def _subdivide_interval(start: float, end: float, max_gap: float) -> list[float]:
    """Return the fewest evenly spaced times from `start` to `end` that are at most `max_gap` apart."""
    return np.linspace(start, end, math.ceil((end - start) / max_gap) + 1).tolist()
