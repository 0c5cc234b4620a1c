"""The built-in tasks, with a stand-in that sees what a model would be shown and judges it by colour."""

import heapq
import io
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.puzzle_eyes import COLOURS, SEEDS, Eyes, solve
from tests.support.scenes import photo
from vabs_fast import InputError, ModelError
from vabs_fast.cli.null_backend import create_null_reasoner
from vabs_fast.evaluate.generators.jigsaws import Shuffled
from vabs_fast.evaluate.generators.maps import Lake, Maze, generate_lake_rows, generate_maze_rows
from vabs_fast.evaluate.judges import Route
from vabs_fast.puzzles.jigsaw.seams import _detect_frame_edges
from vabs_fast.puzzles.registry import PUZZLES, find_puzzle


def shortest(rows):
    """Dijkstra on the labels; None with no route."""
    marks = {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row) if mark != "#"}
    queue = [(0, next(cell for cell, mark in marks.items() if mark == "@"))]
    while queue:
        steps, (r, c) = heapq.heappop(queue)
        if (mark := marks.pop((r, c), None)) == "*":
            return steps
        for near in ((r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1)) if mark else ():
            heapq.heappush(queue, (steps + 1, near))
    return None


@settings(max_examples=25)
@given(SEEDS, st.integers(3, 8), st.integers(3, 8), st.sampled_from(["auto", "search"]), st.integers(1, 3))
def test_any_lake_gets_a_shortest_route_or_none_whatever_the_thinker_says(seed, height, width, mode, beam):
    rng = random.Random(seed)
    marks = ["@", "*", "_", "_", *rng.choices("_#", (2, 1), k=height * width - 4)]
    rng.shuffle(marks)
    rows = tuple("".join(marks[r * width : (r + 1) * width]) for r in range(height))
    model = Eyes()
    route = solve("lake", Lake(rows, 40).draw(), model, mode=mode, beam_width=beam).solution
    assert Route(rows)(route) == 1
    assert (route and len(route)) == shortest(rows)
    assert len(model.shown) == len(set(marks))
    assert bool(model.asked) == (mode == "search" and route is not None)


def saved_as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image,
        saved_as_jpeg,
        lambda image: image.resize((round(1.37 * image.width),) * 2),
        lambda image: image.resize((2500, 2500), Image.Resampling.NEAREST),
        lambda image: ImageOps.expand(image, (40, 7, 3, 90), image.getpixel((0, 0))),
    ],
    ids=["clean", "jpeg", "resized", "large", "off centre"],
)
@pytest.mark.parametrize(
    ("wall", "inks"), [(20, ("#000", "#fff")), (2, ("#123", "#fed")), (4, ("#eee", "#111"))]
)
def test_mazes_of_blocks_and_of_thin_walls(wall, inks, change):
    rows = generate_maze_rows(9, random.Random(wall))
    image = change(Image.fromarray(Maze(rows, wall, 20, 10, inks).draw()))
    route, stride = solve("maze", image).solution, 1 if wall == 20 else 2
    assert Route(rows, stride)(route) == 1
    assert len(route) * stride == shortest(rows)


@pytest.mark.parametrize("wall", [3, 18])
def test_a_walled_off_goal_has_no_route(wall):
    rows = [list(row) for row in generate_maze_rows(6, random.Random(0))]
    rows[-2][-3] = rows[-3][-2] = "#"
    result = solve("maze", Maze(tuple(map("".join, rows)), wall, 18, 0, ("#000", "#fff")).draw())
    assert (result.solution, result.text, result.to_dict()["solution"]) == (None, "no route", None)


@pytest.mark.parametrize(
    ("wall", "passage", "inks"),
    [
        (2, 250, ("#000", "#fff")),
        (10, 20, ("#000", "#fff")),
        (3, 30, ("#aaa", "#fff")),
        (20, 20, ("#36f", "#ffd")),
    ],
)
def test_fine_thick_and_pale_walls_are_walls(wall, passage, inks):
    rows = generate_maze_rows(6, random.Random(1))
    route = solve("maze", Maze(rows, wall, passage, 10, inks).draw()).solution
    assert route
    assert Route(rows, 1 if wall == passage else 2)(route) == 1


def test_a_solid_cell_does_not_hide_thin_walls():
    rows = [list(row) for row in generate_maze_rows(6, random.Random(1))]
    r, c = next(
        (r, c)
        for r in range(1, 13, 2)
        for c in range(1, 13, 2)
        if rows[r][c] + "".join(sorted([*rows[r][c - 1 : c + 2 : 2], rows[r - 1][c], rows[r + 1][c]]))
        == "_###_"
    )
    rows[r][c] = "#"
    rows = tuple(map("".join, rows))
    assert Route(rows, 2)(solve("maze", Maze(rows, 3, 30, 10, ("#000", "#fff")).draw()).solution) == 1
    assert solve("lake", Lake(("@#_", "#__", "__*"), 40).draw(), depth=8).solution is None


def test_the_model_and_not_the_pixels_says_which_cell_is_which(monkeypatch):
    image = Lake(("@__", "##_", "*__"), 40).draw()
    assert solve("lake", image).solution == "RRDDLL"
    for a, b, route in [
        ("a cartoon character", "a gift box", "RRUULL"),
        ("a round blue pond", "a white square of snow", "UU"),
    ]:
        first, second = COLOURS[a], COLOURS[b]
        monkeypatch.setitem(COLOURS, a, second)
        monkeypatch.setitem(COLOURS, b, first)
        assert solve("lake", image).solution == route


def test_the_heuristic_alone_asks_nothing_and_the_model_alone_can_get_lost():
    image, model = Lake(("___#___", "#@____*", "___#___"), 40).draw(), Eyes()
    assert solve("lake", image, model, mode="heuristic").solution == "RRRRR"
    assert (model.asked, model.shown) == (0, set())
    eastward = Eyes(lambda view, text: 9 * ("right" in text))
    assert solve("lake", image, eastward, mode="model", beam_width=1).solution == "RRRRR"
    with pytest.raises(ModelError, match="short of the goal"):
        solve("lake", image, Eyes(lambda view, text: -9 * ("right" in text)), mode="model", beam_width=1)


def test_the_observer_marks_a_step_into_a_pond():
    trace = solve("lake", Lake(("@#*", "___", "___"), 40).draw(), mode="search").trace
    assert [(node.path[0][0], node.observer_evidence > 0) for node in trace[:2]] == [
        ("D", True),
        ("R", False),
    ]


def test_the_route_is_drawn_where_it_runs():
    drawn = (
        solve("lake", Lake(("@__", "##_", "*__"), 64).draw()).draw().resize((3, 3), Image.Resampling.NEAREST)
    )
    on_route = (np.array(drawn) == (224, 24, 156)).all(2)
    assert on_route[:, 1:].tolist() == [[True, True], [False, True], [True, True]]


@given(SEEDS, st.integers(3, 8))
def test_a_generated_lake_has_one_route(seed, side):
    rows = generate_lake_rows(side, random.Random(seed))
    ice = np.array([list(row) for row in rows]) != "#"
    assert (ice[1:] & ice[:-1]).sum() + (ice[:, 1:] & ice[:, :-1]).sum() == ice.sum() - 1  # a tree
    assert shortest(rows)


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    photo(481, 363).save(directory / "plain.png")
    ImageOps.expand(photo(481, 363), 9, "white").save(directory / "framed.png")

    def make(side, seed=0, name="plain.png"):
        shown = tuple(random.Random(seed).sample(range(side**2), side**2))
        return Shuffled(directory, name, side, shown).draw(), [shown.index(n) + 1 for n in range(side**2)]

    return make


@pytest.mark.parametrize("name", ["plain.png", "framed.png"])
@pytest.mark.parametrize("side", [3, 4, 5, 6])
def test_a_jigsaw_is_found_solved_and_drawn(shuffled, side, name):
    image, order = shuffled(side, name=name)
    result = solve("jigsaw", image)
    assert result.solution == order
    original = photo(481, 363) if name == "plain.png" else ImageOps.expand(photo(481, 363), 9, "white")
    assert np.array_equal(result.draw(), np.array(original)[: len(image), : image.shape[1]])


@pytest.mark.parametrize("mode", ["search", "heuristic"])
def test_a_jigsaw_that_is_not_square_or_has_ruled_lines(mode):
    pieces = np.array(photo(600, 360)).reshape(3, 120, 5, 120, 3).swapaxes(1, 2).reshape(15, 120, 120, 3)
    shown = random.Random(1).sample(range(15), 15)
    ruled = np.pad(pieces[shown], ((0, 0), (2, 2), (2, 2), (0, 0)))
    image = ruled.reshape(3, 5, 124, 124, 3).swapaxes(1, 2).reshape(372, 620, 3)
    assert solve("jigsaw", image, mode=mode).solution == [shown.index(n) + 1 for n in range(15)]


@pytest.mark.parametrize("likes_it", [True, False])
def test_the_observer_judges_the_models_own_proposal(shuffled, likes_it):
    image, order = shuffled(3)
    whole = torch.from_numpy(np.array(photo(481, 363))[:, :480])
    model = Eyes(lambda view, text: 9 * (view.picture.pixels.equal(whole) == likes_it), str(order))
    assert (solve("jigsaw", image, model, mode="model", depth=1).solution == order) == likes_it
    model.reply = "1 1 1 1 1 1 1 1 1"
    assert solve("jigsaw", image, model, mode="model").solution == list(range(1, 10))


def test_a_second_permutation_is_composed_with_the_first(shuffled):
    for node in solve("jigsaw", shuffled(4)[0], mode="search").trace:
        state = list(range(16))
        for action in node.path:
            state = [state[int(piece) - 1] for piece in action.split()]
        assert tuple(state) == node.state


@pytest.mark.parametrize(
    ("task", "reply", "solution"),
    [("lake", "Down, then RR and a left.", "DRRL"), ("jigsaw", "[2, 1, 4, 3] 9", [2, 1, 4, 3])],
)
def test_direct_takes_the_models_word(task, reply, solution):
    assert solve(task, photo(90, 90), Eyes(reply=reply), mode="direct", grid=2).solution == solution


@pytest.mark.parametrize("image", [photo(300, 200), photo(1, 1), photo(900, 3), Image.new("RGB", (99, 99))])
@pytest.mark.parametrize("task", ["lake", "maze", "jigsaw", "sudoku"])
def test_a_picture_of_something_else_is_refused(task, image):
    with pytest.raises(InputError, match="cannot"):
        solve(task, image)


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        ("chess", {}),
        ("lake", {"mode": "fast"}),
        ("lake", {"grid": 0}),
        ("lake", {"config": "mcts"}),
        ("jigsaw", {"grid": (3, 99)}),
        ("sudoku", {"grid": 4}),
    ],
)
def test_bad_arguments_are_named(task, arguments):
    with pytest.raises(InputError, match=arguments.get("config") or next(iter(arguments), task)):
        solve(task, photo(90, 90), **arguments)


def test_each_puzzle_says_whether_its_heuristic_mode_needs_a_model():
    assert [name for name in PUZZLES if create_null_reasoner(name, "heuristic") is None] == ["sudoku"]
    assert not any(create_null_reasoner(name, "auto") for name in PUZZLES)


def test_only_a_sudokus_text_is_laid_out_in_rows():
    assert find_puzzle("sudoku").format_text("123456789" * 9).splitlines() == ["1 2 3 4 5 6 7 8 9"] * 9
    assert find_puzzle("maze").format_text("RRDD" * 9) == "RRDD" * 9


@pytest.mark.parametrize("frame", [0, 10])
def test_a_jigsaws_frame_is_found_through_jpeg(frame):
    ImageOps.expand(photo(300 - 2 * frame, 240 - 2 * frame), frame, "#806040").save(
        file := io.BytesIO(), "JPEG"
    )
    pieces = np.array(Image.open(file)).reshape(3, 80, 3, 100, 3).swapaxes(1, 2).reshape(9, 80, 100, 3)
    found = [np.flatnonzero(side).tolist() for side in _detect_frame_edges(list(pieces), (3, 3))]
    assert found == ([[0, 1, 2], [6, 7, 8], [0, 3, 6], [2, 5, 8]] if frame else [[]] * 4)
