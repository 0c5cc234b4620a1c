"""The interface between pipelines and object detectors."""

from typing import NamedTuple, Protocol

import numpy as np

from vabs_fast.media import Box, Picture


class ScoredBoxes(NamedTuple):
    """A detector's raw output for one region, before non-maximum suppression."""

    boxes: np.ndarray  # (count, 4): x0, y0, x1, y1, as fractions of the region's width and height
    logits: np.ndarray  # (count,)
    embeddings: np.ndarray  # (count, size), of each box's appearance; size is 0 if the detector has none


class ObjectDetector(Protocol):
    """Every method is thread-safe."""

    @property
    def fingerprint(self) -> str:
        """A digest of the weights, independent of their source and dtype."""

    def accepts_phrase(self, phrase: str) -> bool:
        """Return whether the text encoder reads all of `phrase`."""

    def detect_objects(self, picture: Picture, region: Box, phrase: str) -> ScoredBoxes: ...

    def clear_cache(self) -> None: ...
