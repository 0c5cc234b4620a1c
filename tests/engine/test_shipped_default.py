"""What `vabs_fast.load()` gives a user with a CPU: SmolVLM2-500M, its shipped profile, and the puzzles."""

import random

import pytest
from matplotlib import cbook
from PIL import Image

import vabs_fast
from tests.support.road_map import road_map
from tests.support.stop_sign import holds_the_sign, stop_sign_scene
from tests.support.sudoku_reader import GIVENS
from vabs_fast.evaluate.generators.jigsaws import Shuffled
from vabs_fast.evaluate.generators.maps import Lake, Maze, generate_maze_rows
from vabs_fast.evaluate.generators.sudokus import Sheet
from vabs_fast.evaluate.judges import Filling, Route
from vabs_fast.puzzles.jigsaw.task import WHOLE_QUESTION
from vabs_fast.scoring.calibration.profile import get_profile_path, load_profile

# Under pytest-xdist, one worker runs them all, so that the model is loaded once.
pytestmark = pytest.mark.xdist_group("default model")


@pytest.fixture(scope="module")
def reasoner():
    return vabs_fast.load(device="cpu")


def test_the_default_mode_finds_a_small_sign_with_the_shipped_profile(reasoner):
    assert not get_profile_path(reasoner.backend).exists()
    shipped = load_profile(reasoner.backend)
    assert shipped.heads
    assert reasoner.prepare() == shipped
    result = reasoner.ask(stop_sign_scene(), "What is the color of the stop sign?", options=["blue", "red"])
    assert (result.mode, result.answer) == ("auto", "red")
    x0, y0, x1, y1 = box = result.boxes["stop sign"]
    assert holds_the_sign(box)
    assert (x1 - x0) * (y1 - y0) < 1500 * 1000 / 2


@pytest.mark.parametrize(
    ("task", "draw"), [("lake", lambda rows: Lake(rows, 64).draw()), ("roads", road_map)]
)
def test_model_classifies_map_cells(reasoner, task, draw):
    """The goal comes first in reading order, and mistaking the obstacles for floor gives another route."""
    assert reasoner.solve(task, draw(("*___", "###_", "@___"))).solution == "RRRUULLL"


def test_model_classifies_maze_markers_and_thin_walls(reasoner):
    rows = generate_maze_rows(5, random.Random(0))[
        ::-1
    ]  # Upside down, the goal comes first in reading order.
    route = reasoner.solve("maze", Maze(rows, 3, 30, 10, ("#123", "#fed")).draw()).solution
    assert Route(rows, 2)(route) == 1


def test_the_model_reads_a_sudokus_digits(reasoner):
    assert Filling(GIVENS)(reasoner.solve("sudoku", Sheet(GIVENS).draw()).solution) == 1


def test_jigsaw_observer_ranks_a_photo_above_its_shuffled_pieces(reasoner, tmp_path):
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photo.save(tmp_path / "photo.png")
    shuffled = Shuffled(tmp_path, "photo.png", 3, (4, 8, 0, 6, 2, 7, 1, 5, 3)).draw()
    (whole,), (broken,) = (reasoner.score(image, WHOLE_QUESTION) for image in (photo, shuffled))
    assert whole > broken + 1
