"""The actor of `find`: runs the object detector on a picture and on tiles of it, as SAHI does."""

from typing import NamedTuple

import numpy as np
import torch

from vabs_fast.detectors.base import ObjectDetector, ScoredBoxes
from vabs_fast.media import Box, Picture
from vabs_fast.media.geometry import get_area, get_intersection_area, get_mean_side, get_size, tile_box
from vabs_fast.scoring.calibration.policy import Features
from vabs_fast.utils.cancellation import ProgressCallback

_MAX_CANDIDATES = 256  # per picture
_TILE_SIDE_RATIO = 0.48  # of the previous level's side
_DEFAULT_MIN_TILE_SIDES = (128, 384)  # in pixels, by level; a smaller tile seldom shows a new object
_MIN_TILE_SIDE = 96  # in pixels, if the caller gives `depth`
_MAX_ASPECT_RATIO = 16  # This keeps a thin strip from producing hundreds of tiles.
_BOXES_PER_REGION = 64
_EDGE_MARGIN = 0.015  # of a tile's side; a box this near to its edge may be truncated
_DUPLICATE_IOU = 0.3
_DISTANCE_SCALE = 5  # This gives the feature about the range of the others, which share one L2 penalty.


class Candidate(NamedTuple):
    box: Box
    features: Features  # the inputs of `MatchModel`


def list_regions(box: Box, depth: int | None) -> list[Box]:
    """Return `box`, and then the overlapping tiles of each of up to `depth` levels."""
    regions, side = [box], max(get_mean_side(box), max(get_size(box)) / _MAX_ASPECT_RATIO)
    for min_side in _DEFAULT_MIN_TILE_SIDES if depth is None else [_MIN_TILE_SIDE] * depth:
        if (side := side * _TILE_SIDE_RATIO) >= min_side:
            regions += tile_box(box, side, side)
    return regions


def propose_candidates(
    picture: Picture,
    regions: list[Box],
    phrase: str,
    detector: ObjectDetector,
    report_progress: ProgressCallback,
) -> list[Candidate]:
    """Return the distinct boxes of all `regions`, by descending logit. The first contains the others."""
    from torchvision.ops import nms  # torchvision takes seconds to import

    outputs = []
    for done, region in enumerate(regions):
        report_progress("Detecting", done, len(regions))
        outputs.append(_select_boxes(detector.detect_objects(picture, region, phrase), region, regions[0]))
    boxes, logits, embeddings = map(np.concatenate, zip(*outputs, strict=True))
    embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    kept = nms(torch.tensor(boxes).float(), torch.tensor(logits).float(), _DUPLICATE_IOU).tolist()

    candidates: list[Candidate] = []
    for index in kept[:_MAX_CANDIDATES]:
        box = tuple(boxes[index].tolist())
        overlaps = [(get_intersection_area(box, other), get_area(other)) for other, _ in candidates]
        features = {
            "bias": 1,
            "logit": float(logits[index]),
            "relative_logit": float(logits[index] - logits[kept[0]]),
            # Further instances resemble the best one, even if their logits are much lower.
            "embedding_distance": _DISTANCE_SCALE
            * float(np.square(embeddings[index] - embeddings[kept[0]]).sum()),
            "is_from_tile": float(index >= len(outputs[0].logits)),
            # A box in a better one is often a part, and a box around a better one is often a group.
            "contained_fraction": max((shared for shared, _ in overlaps), default=0) / get_area(box),
            "containing_fraction": max((shared / area for shared, area in overlaps), default=0),
        }
        candidates.append(Candidate(box, features))
    return candidates


def _select_boxes(output: ScoredBoxes, region: Box, bounds: Box) -> ScoredBoxes:
    """Return the best boxes, in the picture's pixels. A larger region has those that `region` truncates."""
    fractions = output.boxes.clip(0, 1)
    is_truncated = (abs(fractions - [0, 0, 1, 1]) < _EDGE_MARGIN) & np.not_equal(region, bounds)
    boxes = (fractions * np.tile(get_size(region), 2)).round().astype(int) + np.tile(region[:2], 2)
    indices = np.flatnonzero(~is_truncated.any(1) & (boxes[:, 2:] > boxes[:, :2]).all(1))
    indices = indices[np.argsort(-output.logits[indices], kind="stable")[:_BOXES_PER_REGION]]
    return ScoredBoxes(boxes[indices], output.logits[indices], output.embeddings[indices])
