"""OCR on drawn text, whose words and boxes are known."""

import subprocess
import sys

import pytest
from PIL import Image, ImageDraw, ImageFont

from vabs_fast.media import read_image
from vabs_fast.media.geometry import compute_iou, rotate_box
from vabs_fast.ocr import locate_span, read_text

ROWS = [("Invoice number", "0009035"), ("Customer name", "Quay Supply"), ("Total amount due", "386.50")]


def draw_rows(size=(640, 400), top=60, font_size=28):
    """Return the image, and the box of each text."""
    image, font, boxes = Image.new("RGB", size, "white"), ImageFont.load_default(font_size), {}
    draw = ImageDraw.Draw(image)
    for index, row in enumerate(ROWS):
        for x, text in zip((40, 14 * font_size), row, strict=True):
            draw.text(position := (x, top + 2 * font_size * index), text, "black", font)
            boxes[text] = draw.textbbox(position, text, font)
    return image, boxes


@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotated_page_is_read_in_order_with_boxes_in_its_own_pixels(quarter_turns):
    image, boxes = draw_rows()
    page = read_text(read_image(image.rotate(90 * quarter_turns, expand=True)))
    assert page.text.splitlines() == [" ".join(row) for row in ROWS]
    assert (page.quarter_turns + quarter_turns) % 4 == 0
    expected = rotate_box(boxes["386.50"], quarter_turns, image.size)
    assert compute_iou(locate_span("386.50", page).box, expected) > 0.4


def test_small_text_in_a_large_scan_is_read():
    image, _ = draw_rows((2600, 2600), font_size=22)
    assert read_text(read_image(image)).text.splitlines() == [" ".join(row) for row in ROWS]


def test_line_in_two_overlapping_sections_is_read_once():
    image, _ = draw_rows((560, 2300), top=1080)
    assert read_text(read_image(image)).text.splitlines() == [" ".join(row) for row in ROWS]


def test_region_limits_the_text():
    image, _ = draw_rows()
    assert read_text(read_image(image), (330, 160, 640, 230)).text == "386.50"


@pytest.mark.parametrize("size", [(1, 1), (2, 1500), (300, 200)])
def test_blank_image_has_no_text(size):
    assert read_text(read_image(Image.new("RGB", size, "white"))).lines == ()


def test_ocr_opens_no_connection_and_prints_nothing():
    program = """
import sys
events = []
sys.addaudithook(lambda name, _: name in ("socket.connect", "socket.getaddrinfo") and events.append(name))
import numpy, vabs_fast.media, vabs_fast.ocr
vabs_fast.ocr.read_text(vabs_fast.media.read_image(numpy.zeros((32, 32, 3), "uint8")))
assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules and not events
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "", "")
