"""Box geometry."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.media.geometry import build_square_box, find_peak, tile_box

SIDES = st.integers(1, 400)


@given(width=SIDES, height=SIDES, side=st.floats(10, 500))
def test_tiles_cover_the_box_and_stay_inside_it(width, height, side):
    covered = np.zeros((height, width), bool)
    for x0, y0, x1, y1 in tile_box((7, 9, 7 + width, 9 + height), side, side):
        assert 7 <= x0 < x1 <= 7 + width
        assert 9 <= y0 < y1 <= 9 + height
        assert max(x1 - x0, y1 - y0) <= 1.15 * side + 1
        covered[y0 - 9 : y1 - 9, x0 - 7 : x1 - 7] = True
    assert covered.all()


@given(width=SIDES, height=SIDES, x=st.floats(0, 1), y=st.floats(0, 1), side=st.floats(2, 500))
def test_square_box_contains_its_centre_and_stays_inside_the_bounds(width, height, x, y, side):
    x0, y0, x1, y1 = build_square_box((x * width, y * height), side, (0, 0, width, height))
    assert 0 <= x0 <= x * width <= x1 <= width
    assert 0 <= y0 <= y * height <= y1 <= height


def test_peak_is_the_local_centroid():
    attention = np.zeros((4, 8))
    attention[1, 2], attention[1, 3], attention[3, 7] = 3, 1, 2
    assert find_peak(attention, (100, 0, 900, 400)) == pytest.approx((375, 150))
