"""A scene whose one small object a real model can recognise."""

from PIL import ImageDraw, ImageFont

from tests.support.scenes import photo

CENTRE = (1330, 150)


def stop_sign_scene():
    """Draws a red stop sign, high on the right of a grey 1500x1000 image."""
    image = photo(1500, 1000).convert("L").convert("RGB")
    draw = ImageDraw.Draw(image)
    x, y = CENTRE
    draw.line((x, y, x, y + 180), "black", 8)
    draw.regular_polygon((x, y, 70), 8, fill="#d01010", outline="white", width=4)
    draw.text(CENTRE, "STOP", "white", ImageFont.load_default(42), anchor="mm", stroke_width=1)
    return image


def holds_the_sign(box):
    x0, y0, x1, y1 = box
    return x0 < CENTRE[0] < x1 and y0 < CENTRE[1] < y1
