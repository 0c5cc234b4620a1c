"""The example of the demo and the live page: a large scene, and a question about one small detail."""

import random

from PIL import Image, ImageDraw, ImageFont

QUESTION = "What number is written on the sailboat?"
WIDTH, HEIGHT = 6000, 4000


def draw_scene(seed: int = 0) -> tuple[Image.Image, str]:
    """Return an image of a lake under mountains, and the number on the sail of its one boat."""
    rng = random.Random(seed)
    image = Image.new("RGB", (WIDTH, HEIGHT), "#a9d8f5")
    draw = ImageDraw.Draw(image)
    for _ in range(9):
        x, y = rng.randrange(WIDTH), rng.randrange(100, 600)
        for lobe in range(4):
            draw.ellipse((x + 110 * lobe, y - 50 * (lobe % 3), x + 110 * lobe + 260, y + 130), "white")
    for x in range(-300, WIDTH + 900, 750):
        grey = rng.randrange(105, 140)
        draw.polygon(
            [(x - 800, 1600), (x, rng.randrange(650, 1050)), (x + 800, 1600)], (grey, grey + 8, grey + 28)
        )
    draw.rectangle((0, 1550, WIDTH, HEIGHT), "#74b356")
    draw.rounded_rectangle((1500, 2350, WIDTH + 900, HEIGHT + 900), 800, "#2f7fc1", "#e3d6a3", 50)
    for _ in range(160):
        x, y = rng.randrange(1950, WIDTH), rng.randrange(2600, HEIGHT)
        draw.arc((x, y, x + 110, y + 30), 20, 160, "#6db0e3", 5)
    positions = [(rng.randrange(WIDTH), rng.randrange(1650, HEIGHT)) for _ in range(420)]
    for x, y in sorted(
        ((x, y) for x, y in positions if y < 2280 or x < 1350), key=lambda position: position[1]
    ):
        if rng.random() < 0.15:
            _draw_house(draw, x, y, rng)
        else:
            _draw_tree(draw, x, y, rng)
    number = str(rng.randrange(100, 1000))
    _draw_boat(draw, rng.randrange(2400, WIDTH - 400), rng.randrange(2900, HEIGHT - 250), number)
    return image, number


def _draw_tree(draw: ImageDraw.ImageDraw, x: int, y: int, rng: random.Random) -> None:
    draw.rectangle((x - 12, y - 70, x + 12, y), "#6b4423")
    draw.ellipse((x - 70, y - 210, x + 70, y - 55), (rng.randrange(25, 60), rng.randrange(95, 135), 45))


def _draw_house(draw: ImageDraw.ImageDraw, x: int, y: int, rng: random.Random) -> None:
    draw.rectangle((x - 90, y - 120, x + 90, y), rng.choice(["#f4e3c1", "#e8b98a", "#d9d9e8"]))
    draw.polygon([(x - 110, y - 120), (x, y - 210), (x + 110, y - 120)], "#a33f2f")
    draw.rectangle((x - 60, y - 75, x - 20, y), "#5a3a22")
    draw.rectangle((x + 15, y - 90, x + 60, y - 45), "#7fb6d9")


def _draw_boat(draw: ImageDraw.ImageDraw, x: int, y: int, number: str) -> None:
    draw.polygon([(x - 130, y), (x + 130, y), (x + 90, y + 50), (x - 95, y + 50)], "#b5281e")
    draw.line((x, y, x, y - 260), "#3b2a1a", 7)
    draw.polygon([(x + 7, y - 250), (x + 7, y - 18), (x + 125, y - 18)], "white")
    draw.polygon([(x - 7, y - 215), (x - 7, y - 18), (x - 110, y - 18)], "white")
    draw.text((x + 52, y - 60), number, "black", ImageFont.load_default(13), anchor="mm")
