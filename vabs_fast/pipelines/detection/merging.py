"""Merges the parts of one object. Crops split a large object, and each part may be verified separately."""

from collections.abc import Mapping
from functools import cache
from itertools import combinations

from vabs_fast.backends.base import View
from vabs_fast.media import Box
from vabs_fast.media.geometry import compute_overlap, expand_box, get_intersection_area, get_union_box
from vabs_fast.pipelines.detection.detector import Detector

_ADJACENCY_MARGIN = 0.2  # Boxes are adjacent if they intersect when expanded by this fraction of their size.
_CONTEXT_MARGIN = 0.1  # The crop of a pair of boxes is expanded by this fraction.
_MIN_PART_OVERLAP = 0.5
_MAX_QUERIES = 64


def merge_adjacent_boxes(
    evidence_by_box: Mapping[Box, float], full_view: View, detector: Detector
) -> dict[Box, float]:
    """Merge two adjacent boxes if the model counts one instance in their union."""
    matches, distinct_pairs = dict(evidence_by_box), set[tuple[Box, Box]]()

    @cache  # Every box is in many pairs, and the pairs are scanned again after each query.
    def add_margin(box: Box) -> Box:
        return expand_box(box, _ADJACENCY_MARGIN, full_view.box)

    def are_adjacent(a: Box, b: Box) -> bool:
        return get_intersection_area(add_margin(a), add_margin(b)) > 0

    for _ in range(_MAX_QUERIES):
        pair = next(
            (pair for pair in combinations(matches, 2) if pair not in distinct_pairs and are_adjacent(*pair)),
            None,
        )
        if pair is None:
            break
        union = get_union_box(*pair)
        if detector.has_single_instance(
            full_view._replace(box=expand_box(union, _CONTEXT_MARGIN, full_view.box))
        ):
            parts = [box for box in matches if compute_overlap(box, union) >= _MIN_PART_OVERLAP]
            matches[union] = max([matches.pop(box) for box in parts])
        else:
            distinct_pairs.add(pair)
    return matches
