"""Groups the photos that may show one scene, so that a split keeps them on one side."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from vabs_fast.media import read_image
from vabs_fast.media.drawing import shrink_picture
from vabs_fast.utils.cancellation import ProgressCallback

# Both are chosen cosine similarities. The lower one applies only to each photo's nearest neighbour, since
# in a large set it would chain unrelated photos into one group.
_MIN_NEAREST_SIMILARITY, _MIN_SIMILARITY = 0.8, 0.93
_LAYOUT_WEIGHT = 0.25  # The rest is the colour histogram's, which a camera movement changes less.
_THUMBNAIL_SIDE, _LAYOUT_SIDE, _LEVEL_COUNT = 64, 4, 8
_BLOCK_ROWS = 256


def group_by_scene(photos: Sequence[Path], progress: ProgressCallback) -> list[list[Path]]:
    """Return the groups in the order of their first photos."""
    rows = []
    for index, photo in enumerate(photos):
        if index % _BLOCK_ROWS == 0:
            progress("Comparing photos", index, len(photos))
        rows.append(_compute_descriptor(shrink_picture(read_image(photo), _THUMBNAIL_SIDE)))
    descriptors, scenes = np.array(rows, np.float32), DisjointSet(range(len(photos)))
    for start in range(0, len(photos), _BLOCK_ROWS):
        for index, similarities in enumerate(descriptors[start : start + _BLOCK_ROWS] @ descriptors.T, start):
            similarities[index] = 0
            threshold = np.clip(similarities.max(), _MIN_NEAREST_SIMILARITY, _MIN_SIMILARITY)
            for other in np.flatnonzero(similarities >= threshold).tolist():
                scenes.merge(index, other)
    groups = defaultdict(list)
    for index, photo in enumerate(photos):
        groups[scenes[index]].append(photo)
    return list(groups.values())


def _compute_descriptor(image: Image.Image) -> np.ndarray:
    """Return a unit vector of the coarse layout and the colour histogram, independent of the exposure."""
    layout = np.asarray(image.resize((_LAYOUT_SIDE,) * 2, Image.Resampling.BILINEAR), float).ravel()
    layout -= layout.mean()
    layout /= max(float(np.linalg.norm(layout)), 1)
    pixels = np.asarray(image, float).reshape(-1, 3)
    levels = (pixels / max(pixels.mean(), 1) * 0.43).clip(0, 1)  # The mean becomes a middle grey.
    histogram = np.histogramdd(levels, _LEVEL_COUNT, [(0, 1)] * 3)[0].ravel() / len(pixels)
    return np.concatenate([layout * _LAYOUT_WEIGHT**0.5, (histogram * (1 - _LAYOUT_WEIGHT)) ** 0.5])
