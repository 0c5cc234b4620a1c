"""OCR with RapidOCR's bundled PP-OCR models on OpenVINO.

Lines are detected at a low resolution and recognized at a high one, which halves the time of a page.
"""

import functools
import importlib
import math
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vabs_fast.media import Box, Picture, TextLine
from vabs_fast.media.geometry import get_size
from vabs_fast.ocr.page_text import PageText
from vabs_fast.utils.cancellation import check_interrupt

_DETECTION_PIXELS, _MAX_DETECTION_PIXELS = 720_000, 4_000_000
_DETECTION_STRIDE = 32
_MAX_UPSCALE = 2
# If the median line is lower than the first height, detection is repeated at a scale that gives the second.
_MIN_DETECTION_HEIGHT, _TARGET_DETECTION_HEIGHT = 11, 18
_RECOGNITION_HEIGHT = 48
_MIN_CONFIDENCE = 0.5
_ORIENTATION_SAMPLE_COUNT, _MIN_INVERTED_COUNT = 9, 3
_VERTICAL_ASPECT_RATIO = 1.5  # RapidOCR rotates a crop that is this much taller than wide.
_CONVERTER_MODULE = "openvino.tools.ovc"

_lock = threading.Lock()  # An OpenVINO inference request is not thread-safe.


def recognize_text(picture: Picture, region: Box, corners: np.ndarray) -> PageText:
    """`corners` is the result of `detect_lines`."""
    if not len(corners):
        return PageText()
    widths, heights = measure_sides(corners)
    scale = min(1, _RECOGNITION_HEIGHT / np.quantile(np.minimum(widths, heights), 0.1))
    pixels, transform = _render(picture, region, [max(1, round(scale * side)) for side in get_size(region)])
    with _lock:
        crops = _load_engine().crop_text_regions(pixels, ((corners - region[:2]) / transform).astype("f"))
    is_vertical = heights[heights >= _VERTICAL_ASPECT_RATIO * widths].sum() > widths.sum()
    is_inverted = _is_inverted(crops)
    lines = []
    for crop, points in zip(crops, corners, strict=True):
        check_interrupt()
        with _lock:
            output = _load_engine().recognize_txt([crop[::-1, ::-1] if is_inverted else crop])
        if (text := output.txts[0].strip()) and output.scores[0] >= _MIN_CONFIDENCE:
            lines.append(TextLine(text, _get_bounds(points, region), float(output.scores[0])))
    return PageText.from_lines(lines, int(is_vertical) + 2 * is_inverted)


def detect_lines(picture: Picture, region: Box) -> np.ndarray:
    """Return the (lines, 4, 2) corners of each line, clockwise from the top left."""
    scale = min(_MAX_UPSCALE, math.sqrt(_DETECTION_PIXELS / math.prod(get_size(region))))
    corners = _run_detector(picture, region, scale)
    if not len(corners):
        return corners
    height = float(np.median(np.minimum(*measure_sides(corners))))
    if scale * height >= _MIN_DETECTION_HEIGHT or scale >= 1:
        return corners
    points = corners.reshape(-1, 2)
    content = _get_bounds(np.concatenate([points - 4 * height, points + 4 * height]), region)
    max_scale = min(_MAX_UPSCALE, math.sqrt(_MAX_DETECTION_PIXELS / math.prod(get_size(content))))
    return _run_detector(picture, content, min(max_scale, _TARGET_DETECTION_HEIGHT / height))


def _run_detector(picture: Picture, region: Box, scale: float) -> np.ndarray:
    check_interrupt()
    size = [_DETECTION_STRIDE * math.ceil(scale * side / _DETECTION_STRIDE) for side in get_size(region)]
    pixels, transform = _render(picture, region, size)
    with _lock:
        corners = _load_engine()(pixels, use_det=True, use_cls=False, use_rec=False).boxes
    return np.empty((0, 4, 2)) if corners is None else corners * transform + region[:2]


def _is_inverted(crops: Sequence[np.ndarray]) -> bool:
    """Return whether most of the longest lines are upside down. A few short lines are not enough evidence."""
    samples = sorted(crops, key=lambda crop: crop.shape[0] / crop.shape[1])[:_ORIENTATION_SAMPLE_COUNT]
    # The classifier squeezes a crop to a fixed width, so it gets only the start of a long line.
    with _lock:
        _, output = _load_engine().cls_and_rotate([crop[:, : 4 * len(crop)] for crop in samples])
    inverted_count = sum(label == "180" for label, _ in output.cls_res)
    return inverted_count >= max(_MIN_INVERTED_COUNT, 0.7 * len(samples))


def _render(picture: Picture, region: Box, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return BGR pixels, and the picture's pixels per rendered pixel on each axis."""
    width, height = size
    pixels = np.asarray(picture.to_pil(region, (width, height)))
    return np.ascontiguousarray(pixels[..., ::-1]), np.divide(get_size(region), size)


def measure_sides(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    widths, heights = (np.linalg.norm(corners[:, index] - corners[:, 0], axis=1) for index in (1, 3))
    return widths, heights


def _get_bounds(points: np.ndarray, region: Box) -> Box:
    x0, y0 = np.maximum(np.floor(points.min(0)), region[:2]).astype(int).tolist()
    x1, y1 = np.minimum(np.ceil(points.max(0)), region[2:]).astype(int).tolist()
    return x0, y0, x1, y1


@functools.cache
def _load_engine() -> Any:
    _import_openvino_without_telemetry()
    from rapidocr import EngineType, RapidOCR

    return RapidOCR(
        params={f"{stage}.engine_type": EngineType.OPENVINO for stage in ("Det", "Cls", "Rec")}
        | {
            "Global.log_level": "critical",
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "Det.limit_side_len": _DETECTION_STRIDE,
            # By default every line is padded to at least 320 pixels.
            "Rec.rec_img_shape": [3, _RECOGNITION_HEIGHT, _RECOGNITION_HEIGHT],
            "EngineConfig.openvino.inference_num_threads": torch.get_num_threads(),
        }
    )


def _import_openvino_without_telemetry() -> None:
    """OpenVINO imports its model converter, which sends a usage event. Defer that until a caller uses it."""
    if "openvino" in sys.modules:
        return
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        openvino = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER_MODULE]

    def get_attribute(name: str) -> Any:
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return importlib.import_module(_CONVERTER_MODULE).convert_model

    vars(openvino)["__getattr__"] = get_attribute
