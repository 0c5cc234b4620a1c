"""Scales samples of any bit depth to 8 bits. A dtype seldom gives the white level, so the values decide."""

import numpy as np

from vabs_fast.errors import InputError

_WHITES = (255, 1023, 4095, 16383, 65535)  # Sensors store 10, 12 or 14 bits in 16.
_OVERSHOOT = 1.5  # Resampled floats pass white a little.
_UNDERSHOOT = 0.25
_DARKEST = 1 / 16  # A picture whose brightest part is under this share of white would look black.
_MOST_STRAY_ROWS = 4


def to_8_bits(array: np.ndarray) -> np.ndarray:
    """Takes an HWC array of any numeric type, and returns it as uint8."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(f"an image array holds numbers, not {array.dtype}")
    values = array.astype(np.float32)
    if not (is_known := np.isfinite(values)).all():
        if not is_known.any():
            raise InputError("every value of the image is NaN or infinite")
        values[~is_known] = 0
    low, high = -_find_peak(-values), _find_peak(values)
    if high <= low:  # The lone pixels are all that there is to see.
        low, high = float(values.min()), float(values.max())
    white = _infer_white_level(array.dtype, low, high)
    if white is None or low < -_UNDERSHOOT * white:
        raise InputError(f"image values run from {low:g} to {high:g}; expected 0 to 1, 255 or 65535")
    return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)


def _find_peak(values: np.ndarray) -> float:
    """Returns the highest value, leaving out a sensor's hot pixels: lone ones, and a few small clusters."""
    if values.shape[1] > 1:
        values = np.minimum(values[:, 1:], values[:, :-1])
    rows = np.sort(values.max(axis=(1, 2)))
    return float(rows[-1 - min(_MOST_STRAY_ROWS, len(rows) // 16)])


def _infer_white_level(dtype: np.dtype, low: float, high: float) -> float | None:
    """Returns the value that stands for white, or None if the values pass every usual range."""
    is_blank = low == high
    if is_blank and dtype.kind == "u" and dtype.itemsize == 2:
        return 65535
    tops: dict[int, float] = {white: white for white in _WHITES}
    if dtype.kind in "bf":
        tops |= {1: _OVERSHOOT, 255: 255 * _OVERSHOOT}
    white = min((white for white, top in tops.items() if high <= top), default=None)
    if white and not is_blank and 0 < high < _DARKEST * white:
        return high
    return white
