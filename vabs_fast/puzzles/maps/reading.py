"""What each cell of a map shows. The model is asked once for each kind of cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vabs_fast.backends.base import Prompt, View
from vabs_fast.errors import InputError
from vabs_fast.parsing.question import LETTERS, Question
from vabs_fast.puzzles.maps.grid import MAX_CELLS, Grid, find_grid
from vabs_fast.puzzles.puzzle import PuzzleInput, validate_grid
from vabs_fast.scoring.prompts import build_choice_prompt

type Cell = tuple[int, int]
STEPS = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}


class World(NamedTuple):
    """The words by which the model is asked about each kind of cell on one type of map."""

    start: str
    goal: str
    blocked: str
    floor: str
    is_maze: bool = False  # A maze may have any colours, and thin walls between its cells.


WORLDS = {
    "lake": World("a cartoon character", "a gift box", "a round blue pond", "a white square of snow"),
    "roads": World("a house", "an office building", "a striped barrier", "a blank square"),
    "maze": World("a red ball", "a green ball", "a black square", "a plain white square", is_maze=True),
}


class Map(NamedTuple):
    grid: Grid
    start: Cell
    goal: Cell
    # The log-odds that a step is safe, as (rows, columns, steps). A step off the edge has -inf.
    openness: np.ndarray


def read_map(world: World, given: PuzzleInput) -> Map:
    grid, kinds = find_grid(given.whole.picture, validate_grid(given.grid, 1, MAX_CELLS))
    firsts, kind_of, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    cells = [(int(first) // grid.shape[1], int(first) % grid.shape[1]) for first in firsts]
    if len(lone := np.flatnonzero(counts == 1)) < 2:
        raise InputError(f"cannot find {world.start} and {world.goal} on this map: check its grid")
    tiles = [_crop_tile(grid, cell, 0.7 if world.is_maze else 1) for cell in cells]
    start, goal = lone[[0, -1]]  # With no model, the start is the one that comes first in reading order.
    if given.guide != "heuristic":
        options = (world.start, world.goal, world.blocked, world.floor)
        probabilities = _classify([tiles[kind] for kind in lone], options, given)
        start, goal = lone[probabilities[:, :2].argmax(0)]
        is_below_chance = probabilities[:, :2].max(0).min() < 1 / len(options)
        if start == goal or is_below_chance:
            raise InputError(f"the model cannot find both {world.start} and {world.goal} on this map")
    others = [kind for kind in range(len(cells)) if kind not in (start, goal)]
    if world.is_maze:
        grid = grid._replace(pixels=_binarize_maze(grid, cells[start]))
        tiles = [_crop_tile(grid, cell, 0.3) for cell in cells]
    safety = np.zeros(len(cells))
    safety[others] = _score_floor([tiles[kind] for kind in others], world, given)
    safety[[start, goal]] = np.abs(safety).max() + 1

    around = np.pad(safety[kind_of].reshape(grid.shape), 1, constant_values=-np.inf)
    openness = np.stack([np.roll(around, (-r, -c), (0, 1))[1:-1, 1:-1] for r, c in STEPS.values()], 2)
    if world.is_maze:
        _add_thin_walls(openness, grid, world, given)
        if (np.isinf(openness) | (openness > 0)).all():
            raise InputError("cannot see any wall in this maze")
    return Map(grid, cells[start], cells[goal], openness)


def _binarize_maze(grid: Grid, ball: Cell) -> Tensor:
    """Redraws a maze of any colours in black on white. The floor's colour is the one just around a ball."""
    for share in (0.6, 0.75, 0.9, 1):
        tile = np.array(_crop_tile(grid, ball, share), np.float32)
        around = tile[np.abs(tile - tile[len(tile) // 2, tile.shape[1] // 2]).max(2) > 60]
        if len(around) > 0.25 * tile.size / 3:
            break
    floor = torch.tensor(np.median(around, 0) if len(around) else [255.0] * 3)
    distance = (grid.pixels - floor[:, None, None]).abs().amax(0)
    # The balls are too small to set the scale, and a fine line that resizing has faded must still be black.
    wall = max(48, float(np.percentile(distance, 99.5)))
    return (255 * (1.5 - 3 * distance / wall).clamp(0, 1)).expand(3, -1, -1)


def _add_thin_walls(openness: np.ndarray, grid: Grid, world: World, given: PuzzleInput) -> None:
    """Closes the steps that cross a thin wall, in place.

    The model would overlook a fine line, so each border is shown as a tile of its darkest line's colour.
    """
    light = grid.pixels[0].numpy()
    # Transposing turns the steps left and right into steps up and down, so one loop serves both.
    vertical = light, grid.down, grid.across, openness[..., :2]
    horizontal = light.T, grid.across, grid.down, openness[..., 2:].swapaxes(0, 1)
    for image, down, across, steps in (vertical, horizontal):
        shades = np.empty((down.cells - 1, across.cells), np.uint8)
        for row, column in np.ndindex(shades.shape):
            top, bottom = down.build_border_axis().get_pixel_range(row, 0.4, image.shape[0])
            left, right = across.get_pixel_range(column, 0.6, image.shape[1])
            shades[row, column] = image[top:bottom, left:right].max(1).min() // 128 * 255
        back, onward = steps[1:, :, 0], steps[:-1, :, 1]
        doors = (back > 0) & (onward > 0)
        if (shades[doors] == 0).any():
            dark, pale = _score_floor([Image.new("RGB", (1, 1), c) for c in ("black", "white")], world, given)
            back[doors] = onward[doors] = np.where(shades[doors], pale, dark)


def _crop_tile(grid: Grid, cell: Sequence[int], share: float) -> Image.Image:
    x0, y0, x1, y1 = grid.box(cell[0], cell[1], share)
    return Image.fromarray(grid.pixels[:, y0:y1, x0:x1].permute(1, 2, 0).byte().numpy())


def build_cell_prompt(tile: Image.Image, options: Sequence[str]) -> Prompt:
    """The tile gets a blue border, since a model cannot say what an image of one plain colour shows."""
    view = View.of(ImageOps.expand(tile.resize((128, 128)), 64, "#3a78d8"), 64)
    return build_choice_prompt([view], Question("What is in the middle of this image?", tuple(options)))


def _classify(tiles: Sequence[Image.Image], options: Sequence[str], given: PuzzleInput) -> np.ndarray:
    prompts = [build_cell_prompt(tile, options) for tile in tiles]
    return np.array(given.backend.score_choices(prompts, LETTERS[: len(options)]))


def _score_floor(tiles: Sequence[Image.Image], world: World, given: PuzzleInput) -> np.ndarray:
    """Returns each tile's log-odds of being floor. With no model, the lightest tiles are the floor."""
    if given.guide == "heuristic" or not tiles:
        lightness = np.array([np.array(tile).mean() for tile in tiles])
        return np.where(lightness >= lightness.max(initial=0) - 8, 1.0, -1.0)
    return np.diff(np.log(_classify(tiles, (world.blocked, world.floor), given).clip(1e-9)))[:, 0]
