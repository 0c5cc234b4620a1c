import random

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.puzzle_eyes import SEEDS, solve
from tests.support.sudoku_reader import GIVENS, Reader
from vabs_fast import InputError, ModelError
from vabs_fast.evaluate.generators.sudokus import Sheet, generate_givens
from vabs_fast.evaluate.judges import Filling
from vabs_fast.puzzles.sudoku.rules import find_solutions


def plain_solutions(board):
    """By backtracking over cells."""

    def free(cell):
        r, c = divmod(cell, 9)
        box = [board[(r // 3 * 3 + i) * 9 + c // 3 * 3 + j] for i in range(3) for j in range(3)]
        return set(range(1, 10)) - {*board[9 * r : 9 * r + 9], *board[c::9], *box}

    if 0 not in board:
        yield board
        return
    cell = min((cell for cell in range(81) if not board[cell]), key=lambda cell: len(free(cell)))
    for digit in free(cell):
        yield from plain_solutions([*board[:cell], digit, *board[cell + 1 :]])


@settings(max_examples=15)
@given(SEEDS, st.integers(0, 6))
def test_the_rules_agree_with_plain_backtracking(seed, dropped):
    rng = random.Random(seed)
    board = list(map(int, generate_givens(36, rng)))
    assert len(list(plain_solutions(board))) == 1
    for cell in rng.sample([cell for cell in range(81) if board[cell]], dropped):
        board[cell] = 0
    assert sorted(find_solutions(board, 10**4)) == sorted(plain_solutions(board))


def photographed(pixels):
    """Askew on a grey table, half in shadow."""
    side = len(pixels)
    corners = np.float32([(0, 0), (side, 0), (side, side), (0, side)])
    warp = cv2.getPerspectiveTransform(corners, np.float32([(260, 90), (880, 150), (930, 800), (170, 740)]))
    image = cv2.warpPerspective(pixels, warp, (1200, 900), borderValue=(150, 140, 130))
    return (cv2.GaussianBlur(image, (0, 0), 0.7) * np.linspace(0.45, 1, 1200)[:, None]).astype(np.uint8)


@pytest.mark.parametrize(
    "image",
    [
        Sheet(GIVENS).draw(),
        Sheet(GIVENS, 40, 0, inks=("#16181d", "#9aa3b5", "#f0f0f0")).draw(),
        photographed(Sheet(GIVENS).draw()),
        *(np.rot90(Sheet(GIVENS).draw(), quarters) for quarters in (1, 2, 3)),
    ],
    ids=["rendered", "dark", "photo", "left", "upside down", "right"],
)
def test_a_board_is_found_read_and_solved(image):
    assert Filling(GIVENS)(solve("sudoku", image, Reader()).solution) == 1


def test_the_model_cannot_talk_the_search_out_of_the_rules():
    model = Reader()
    result = solve("sudoku", Sheet(GIVENS).draw(), model, mode="search")
    assert Filling(GIVENS)(result.solution) == 1
    assert model.asked == 2 * len(result.trace) > 0


def test_the_model_alone_gets_an_error_and_not_a_wrong_grid():
    with pytest.raises(ModelError, match="did not fill"):
        solve("sudoku", Sheet(GIVENS).draw(), Reader(), mode="model", beam_width=1)


def test_a_contradiction_sends_cells_back_to_be_read_again():
    careful, hasty = Reader(), Reader({8: 3})
    results = [solve("sudoku", Sheet(GIVENS).draw(), model).solution for model in (careful, hasty)]
    assert results[0] == results[1]
    assert careful.alone <= 1 < GIVENS.count("8") <= hasty.alone


def test_a_digit_that_stays_doubtful_is_an_error():
    model = Reader()
    choose = model.score_choices
    model.score_choices = lambda *asked: [
        [0.1 + 0.1 * (p > 0.5) for p in row] if row[7] > 0.5 else row for row in choose(*asked)
    ]
    with pytest.raises(InputError, match="cannot read the digit"):
        solve("sudoku", Sheet(GIVENS).draw(), model)


def changed(cell, digit):
    return GIVENS[:cell] + str(digit) + GIVENS[cell + 1 :]


def test_a_board_with_no_solution_or_several_is_an_error():
    blank = GIVENS.index("0")
    wrong = [changed(blank, digit) for digit in range(1, 10)]
    unsolvable = [givens for givens in wrong if not find_solutions(list(map(int, givens)))]
    assert len(unsolvable) == 8
    for givens in unsolvable[::3]:
        with pytest.raises(InputError, match="no solution.*" + givens.replace("0", r"\.")):
            solve("sudoku", Sheet(givens).draw(), Reader())
    with pytest.raises(InputError, match="more than one solution"):
        solve("sudoku", Sheet(GIVENS[:-18] + "0" * 18).draw(), Reader())
    with pytest.raises(InputError, match="found 0 digits"):
        solve("sudoku", Sheet("0" * 81).draw(), Reader())


def test_a_backend_that_cannot_go_on_from_a_reply_is_shown_one_digit_at_a_time():
    model = Reader({8: 3})
    model.supports_reply_prefix = False
    assert Filling(GIVENS)(solve("sudoku", Sheet(GIVENS).draw(), model).solution) == 1
    assert model.alone >= 9


def test_only_the_new_digits_are_drawn_in_colour():
    drawn = np.array(solve("sudoku", Sheet(GIVENS).draw(), Reader()).draw(), int)
    blue = Image.fromarray((drawn[..., 2] - drawn[..., 0]).astype(np.uint8)).resize(
        (9, 9), Image.Resampling.BOX
    )
    assert (np.array(blue).ravel() > 0).tolist() == [digit == "0" for digit in GIVENS]
