"""Draws a road map in VisuoThink's style. Its sprites were not used to choose any prompt."""

import numpy as np
from PIL import Image, ImageDraw


def road_map(rows, pitch=96):
    """In `rows`, @ is the house, * is the office, # is a barrier and _ is a free cell."""
    tiles = {mark: np.asarray(_tile(mark).resize((pitch, pitch))) for mark in "_#@*"}
    return np.vstack([np.hstack([tiles[mark] for mark in row]) for row in rows])


def _tile(mark):
    tile = Image.new("RGB", (200, 200), "white")
    pen = ImageDraw.Draw(tile)
    pen.rectangle((0, 0, 199, 199), outline="#999999", width=4)
    if mark == "@":
        pen.rectangle((45, 95, 155, 175), "#f3d9a4", "#6b4a2b", 3)
        pen.rectangle((130, 35, 148, 80), "#7a4a3a")
        pen.polygon([(25, 98), (100, 25), (175, 98)], "#c0392b")
        pen.rectangle((62, 120, 92, 175), "#6b4a2b")
        pen.rectangle((110, 115, 142, 145), "#8fd0f0", "#6b4a2b", 3)
    elif mark == "*":
        pen.rectangle((50, 18, 150, 182), "#9aa5b1", "#4a5560", 3)
        for y in range(28, 150, 24):
            for x in range(60, 140, 22):
                pen.rectangle((x, y, x + 14, y + 15), "#2f80d0")
        pen.rectangle((88, 154, 112, 182), "#333c45")
    elif mark == "#":
        for x in (42, 146):
            pen.rectangle((x, 50, x + 12, 175), "#777777")
            pen.circle((x + 6, 42), 12, "#e03020")
        pen.rectangle((22, 65, 178, 125), "#ffc800", "black", 3)
        for x in range(22, 150, 52):
            pen.polygon([(x, 125), (x + 26, 65), (x + 52, 65), (x + 26, 125)], "black")
    return tile
