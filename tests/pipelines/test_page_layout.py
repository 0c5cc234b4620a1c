"""The layout that is measured of a page."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from tests.support.scenes import photo
from vabs_fast.media import read_image
from vabs_fast.pipelines.document.layout import measure_page


@pytest.mark.parametrize("size", [16, 60])
@pytest.mark.parametrize("is_dark", [False, True])
def test_a_pages_text_is_measured_and_its_margins_and_specks_left_out(size, is_dark):
    page = Image.new("RGB", (80 * size, 100 * size), "white")
    draw = ImageDraw.Draw(page)
    for line in range(20):
        draw.text(
            (20 * size, (30 + 2 * line) * size),
            "Widget, large 12 x 3.50 42.00 " * 2,
            "black",
            ImageFont.load_default(size),
        )
    draw.ellipse((size, size, size + 1, size + 1), "black")
    measured = measure_page(read_image(ImageOps.invert(page) if is_dark else page))
    assert 0.6 * size < measured.text_height < 1.4 * size
    assert np.divide(measured.content, size) == pytest.approx([18, 28, 50, 71], abs=4)


def test_a_page_photographed_in_uneven_light_on_a_table_is_measured():
    scene = Image.new("L", (1000, 1300), 60)
    scene.paste(255, (100, 60, 900, 1240))
    for y in range(120, 1150, 40):
        ImageDraw.Draw(scene).text((150, y), "Widget, large 12 x 3.50 " * 3, 0, ImageFont.load_default(20))
    lit = np.asarray(scene.rotate(1, Image.Resampling.BICUBIC)) * np.linspace(0.85, 0.45, 1300)[:, None]
    assert 12 < measure_page(read_image(lit.astype(np.uint8))).text_height < 28


def test_a_photo_or_a_blank_is_no_page():
    assert measure_page(read_image(photo(900, 700))) is None
    assert measure_page(read_image(Image.new("RGB", (900, 700), "white"))) is None
