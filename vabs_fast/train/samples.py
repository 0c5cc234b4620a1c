"""Labelled questions for V-ABS's thinker and observer, in the words and views of the tasks themselves."""

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from vabs_fast.backends.base import Prompt, View
from vabs_fast.config import Config
from vabs_fast.evaluate.generators.maps import LAKE_SIDES, Lake, generate_lake_rows
from vabs_fast.evaluate.generators.needles import LARGE, SMALL, position_sprites
from vabs_fast.media import Box, Picture, read_image
from vabs_fast.media.shapes import COLOURS, SHAPES, Shape
from vabs_fast.ops import crop_resize, rearrange
from vabs_fast.parsing.question import LETTERS
from vabs_fast.puzzles.jigsaw.task import WHOLE_QUESTION, build_order_question
from vabs_fast.puzzles.maps.reading import STEPS, WORLDS, Cell, build_cell_prompt
from vabs_fast.puzzles.maps.task import build_move_question
from vabs_fast.search.zoom_task import CropQuestions, ZoomTask

type Objects = Mapping[str, Sequence[Box]]
"""This holds the box of every instance in a photo, by the object's name."""

_SCENE = 2048, 1365
_JIGSAW_SIDE = 600
# These are shares of an object that a crop holds. Between them, neither Yes nor No is plainly right.
_INSIDE, _OUTSIDE = 0.9, 0.05
_LAKE = WORLDS["lake"]

_photo = functools.lru_cache(1)(read_image)  # Callers finish with one photo before the next.


class LabelledPrompt(NamedTuple):
    prompt: Prompt
    label: str
    actions: Sequence[str] = ()  # One sample of each state lists all of the thinker's questions there.


def make_crop_samples(photo: Path, objects: Objects, rng: random.Random) -> list[LabelledPrompt]:
    """Labels a right and a wrong corner, before and after the zoom. It is empty if it finds no such pair."""
    picture = _photo(photo)
    # Few boxed photos have anything as small as a search looks for.
    if not objects or rng.random() < 0.5:
        picture, objects = _paste_object(picture, set(SHAPES) - set(objects), rng)
    if not objects:
        return []
    target = rng.choice(sorted(objects))
    task = ZoomTask(picture, target, 1, Config.preset(rng.choice(("default", "eager"))).zoom)
    state, levels = task.start(), []
    for _ in range(4):
        children = task.act(state).children
        shares = [
            max(_compute_coverage(box, child) for box in objects[target]) for child in children.tolist()
        ]
        right = [n for n, share in enumerate(shares) if share >= _INSIDE]
        wrong = [n for n, share in enumerate(shares) if share <= _OUTSIDE]
        if not right:
            break
        if wrong:
            levels.append((state, children, rng.choice(right), rng.choice(wrong)))
        state = children[rng.choice(right), None]
    if not levels:
        return []
    state, children, yes, no = rng.choice(levels)
    thoughts, sights = _build_prompts(task.think(state)), _build_prompts(task.observe(children))
    return [
        LabelledPrompt(thoughts[yes], "Yes", [str(prompt.parts[1]) for prompt in thoughts]),
        LabelledPrompt(thoughts[no], "No"),
        LabelledPrompt(sights[yes], "Yes"),
        LabelledPrompt(sights[no], "No"),
    ]


def _build_prompts(crops: CropQuestions) -> list[Prompt]:
    return crops.prompts(crops.states.tolist())


def _compute_coverage(box: Box, crop: Sequence[int]) -> float:
    width, height = (max(0, min(box[i + 2], crop[i + 2]) - max(box[i], crop[i])) for i in (0, 1))
    return width * height / max(1, (box[2] - box[0]) * (box[3] - box[1]))


def _crop_randomly(picture: Picture, size: tuple[int, int], rng: random.Random) -> torch.Tensor:
    """Returns a random large part of a photo, resized to this width and height."""
    scale = rng.uniform(0.6, 1) * min(have / want for have, want in zip(picture.size, size, strict=True))
    width, height = (max(1, int(scale * side)) for side in size)
    x, y = rng.randint(0, picture.size[0] - width), rng.randint(0, picture.size[1] - height)
    return crop_resize(picture.pixels, torch.tensor([[x, y, x + width, y + height]]), size[::-1])[0]


def _paste_object(picture: Picture, absent: set[str], rng: random.Random) -> tuple[Picture, Objects]:
    if len(absent) < 4:
        return picture, {}
    scene = Image.fromarray(_crop_randomly(picture, _SCENE, rng).numpy())
    shapes = [Shape(name, rng.choice(sorted(COLOURS))) for name in rng.sample(sorted(absent), 4)]
    scale = rng.choice([SMALL, (SMALL[1], LARGE[0])])
    placed = position_sprites([*shapes], rng.choice(("text", "colour")), _SCENE, scale, rng)
    for each in placed:
        each.paste_on(scene)
    return read_image(scene), {each.sprite.name: [each.box] for each in placed}


def generate_lake(rng: random.Random) -> Lake:
    return Lake(generate_lake_rows(rng.choice(LAKE_SIDES), rng), rng.randrange(40, 97))


def make_perception_samples(lake: Lake, rng: random.Random) -> list[LabelledPrompt]:
    """Labels a cell of each kind. The labels are letters, since that is how a map is read."""
    image, samples = Image.fromarray(lake.draw()), []
    for marks, options in (("@*", _LAKE[:4]), ("#_", _LAKE[2:4])):
        for mark, letter in zip(marks, LETTERS, strict=False):
            row, column = rng.choice(_list_cells(lake, mark))
            x, y = column * lake.pitch, row * lake.pitch
            tile = image.crop((x, y, x + lake.pitch, y + lake.pitch))
            samples.append(LabelledPrompt(build_cell_prompt(tile, options), letter))
    return samples


def make_move_samples(lake: Lake, rng: random.Random) -> list[LabelledPrompt]:
    """Labels a right and a wrong move from two cells of the route. All stay on the map, as in a search."""
    view, route, samples = View.of(lake.draw()), dict(_find_route(lake)), []
    for cell in rng.sample(sorted(route), 2):
        moves = [letter for letter, _ in _list_neighbours(lake, cell)]
        wrong = rng.choice([letter for letter in moves if letter != route[cell]])
        asked = {letter: build_move_question(_LAKE, cell, letter) for letter in moves}
        samples += [
            LabelledPrompt(Prompt((view, asked[route[cell]])), "Yes", list(asked.values())),
            LabelledPrompt(Prompt((view, asked[wrong])), "No"),
        ]
    return samples


def _list_cells(lake: Lake, mark: str) -> list[Cell]:
    return [(r, c) for r, row in enumerate(lake.rows) for c, here in enumerate(row) if here == mark]


def _list_neighbours(lake: Lake, cell: Cell) -> Iterator[tuple[str, Cell]]:
    for letter, (down, across) in STEPS.items():
        if 0 <= min(near := (cell[0] + down, cell[1] + across)) <= max(near) < len(lake.rows):
            yield letter, near


def _find_route(lake: Lake) -> Iterator[tuple[Cell, str]]:
    """Yields each cell on the shortest route, with the move that leaves it."""
    (here,), queue = _list_cells(lake, "@"), _list_cells(lake, "*")
    distance = {queue[0]: 0}
    for cell in queue:
        for _, near in _list_neighbours(lake, cell):
            if near not in distance and lake.rows[near[0]][near[1]] != "#":
                distance[near] = distance[cell] + 1
                queue.append(near)
    while steps := distance[here]:
        letter, onward = next(
            way for way in _list_neighbours(lake, here) if distance.get(way[1]) == steps - 1
        )
        yield here, letter
        here = onward


def make_jigsaw_samples(photo: Path, side: int, rng: random.Random) -> list[LabelledPrompt]:
    """For a shuffled photo and a whole one, labels a right order, a wrong one, and whether it is whole."""
    picture, shape, count = _photo(photo), (side, side), side**2
    width, height = (max(8, round(_JIGSAW_SIDE * n / max(picture.size) / side)) * side for n in picture.size)
    same = list(range(count))

    def scrambled(order: list[int]) -> list[int]:
        """A search meets both wild orders and ones that are nearly right."""
        while (new := _apply_permutation(order, rng.choice((2, 4, count, count)), rng)) == order:
            pass
        return new

    shown = scrambled(same)
    images = rearrange(_crop_randomly(picture, (width, height), rng), torch.tensor([shown, same]), shape)
    right = np.argsort(shown).tolist()
    shuffled = right, same if rng.random() < 1 / 3 else scrambled(right), "No"
    samples = []
    for image, (yes, no, is_whole) in zip(images, (shuffled, (same, scrambled(same), "Yes")), strict=True):
        view, asked = View.of(image), [build_order_question(shape, order) for order in (yes, no)]
        samples += [
            LabelledPrompt(Prompt((view, asked[0])), "Yes", asked),
            LabelledPrompt(Prompt((view, asked[1])), "No"),
            LabelledPrompt(Prompt((view, WHOLE_QUESTION)), is_whole),
        ]
    return samples


def _apply_permutation(order: list[int], count: int, rng: random.Random) -> list[int]:
    places, new = rng.sample(range(len(order)), count), order.copy()
    for to, source in zip(sorted(places), places, strict=True):
        new[to] = order[source]
    return new
