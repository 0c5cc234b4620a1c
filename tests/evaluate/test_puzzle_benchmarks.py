import json
import random
from pathlib import Path

import pytest
from PIL import Image

from tests.support.puzzle_eyes import Eyes, solve
from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast import InputError, Reasoner
from vabs_fast.cli.main import main
from vabs_fast.evaluate.generators.maps import Lake, Maze, generate_maze_rows
from vabs_fast.evaluate.judges import Filling, Order, Route
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.evaluate.results import read_results

FULL = "".join(str((3 * r + r // 3 + c) % 9 + 1) for r in range(9) for c in range(9))


@pytest.mark.parametrize(
    ("judge", "solution", "score"),
    [
        (Route(("@_", "#*")), "RD", 1),
        (Route(("@_", "#*")), "ULRRDL", 1),
        (Route(("@_", "#*")), "DR", 0),
        (Route(("@_", "#*")), "R", 0),
        (Route(("@_", "#*")), None, 0),
        (Route(("@#", "#*")), None, 1),
        (Route(("@#_", "_#_", "__*"), 2), "DR", 1),
        (Route(("@#_", "_#_", "__*"), 2), "RD", 0),
        (Order((2, 1, 3, 4)), [1, 2, 3, 4], 0.5),
        (Order((2, 1, 3, 4)), [2, 1], 0),
        (Filling("1" + "0" * 80), FULL, 1),
        (Filling("2" + "0" * 80), FULL, 0),
        (Filling("0" * 81), "".join(str((r + c) % 9 + 1) for r in range(9) for c in range(9)), 0),
    ],
)
def test_scores(judge, solution, score):
    assert judge(solution) == score


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    photo(8, 8).save(path) if text is None else path.write_text(text, "utf-8")


def test_the_published_formats(tmp_path):
    ice, cone = "\N{WHITE LARGE SQUARE}", "\N{CONSTRUCTION SIGN}"
    roads = {"initial_map": [["a", cone, "b"], [ice] * 3], "start_pos": [2, 0], "dest_pos": [0, 0]}
    tir = [
        {"id": 1, "task": "ocr", "answer": "x"},
        {
            "id": 2,
            "task": "maze",
            "prompt": "Which?\nA. RD\nB. DR\nC. No answer",
            "answer": "B",
            "image_1": "m.png",
        },
        {"id": 3, "task": "jigsaw", "answer": "[4, 1, 2, 3]", "image_1": "j.png"},
    ]
    files = {
        "vsp/level2/img/0.png": None,
        "vsp/level2/table/0.txt": "| | Col 1 | Col 2 |\r\n| Row 1 | @ | # |\r\n| Row 2 | _ | * |\r\n",
        "visuothink/level-3/1/map.png": None,
        "visuothink/level-3/1/solution.json": json.dumps(roads),
        "tir/TIR-Bench.json": json.dumps(tir),
        "sudoku-photos/a.jpg": None,
        "sudoku-photos/a.dat": "phone 3\n640x480:24 JPG\n" + "1 0 0 0 0 0 0 0 0 \n" * 9,
    }
    for name, text in files.items():
        write(tmp_path / name, text)
    names = ("vsp", "visuothink", "tir", "sudoku-photos")
    items = [item for name in names for item in open_benchmark(name, str(tmp_path / name))()]
    assert [(item.question, item.category, item.judge) for item in items] == [
        ("lake", "level2", Route(("@#", "_*"))),
        ("roads", "level-3", Route(("*#@", "___"))),
        ("Which?", "maze", None),
        ("jigsaw", "jigsaw", Order((4, 1, 2, 3))),
        ("sudoku", "", Filling("100000000" * 9)),
    ]
    assert (items[2].task, items[2].orders, items[2].expected) == ("maze", (("RD", "DR", "No answer"),), (1,))
    write(tmp_path / "vsp/level2/table/0.txt", "| Row 1 | @ | # |")
    with pytest.raises(InputError, match=r"0\.txt: a map needs"):
        list(open_benchmark("vsp", str(tmp_path / "vsp"))())


@pytest.mark.parametrize("name", ["lakes", "mazes", "sudokus"])
def test_generators_repeat_and_the_splits_differ(name):
    def prints(**arguments):
        return [item.compute_fingerprint() for item in open_benchmark(name, None, count=3, **arguments)()]

    assert prints() == prints()
    assert len({*prints(), *prints(split="tune"), *prints(seed=1)}) == 9


@pytest.fixture
def with_eyes(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    reasoner = Reasoner(Eyes())
    reasoner.backend.clear_cache = lambda: None
    for module in ("reasoner", "evaluate.worker"):
        monkeypatch.setattr(f"vabs_fast.{module}.load", lambda *_, **__: reasoner)


def test_the_command_solves_and_draws(with_eyes, capsys):
    Image.fromarray(Lake(("@__", "##_", "*__"), 64).draw()).save("lake.png")
    assert main(["solve", "lake", "lake.png", "--grid=3x3", "--out=route.png", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["solution"] == "RRDDLL"
    assert Image.open("route.png").getpixel((640, 384)) == (224, 24, 156)
    for bad in ("--grid=three", "--mode=agent", "--out=lake.png"):
        assert main(["solve", "lake", "lake.png", bad]) == 2
        assert capsys.readouterr().err.count("\n") == 1


def test_an_evaluation_marks_solutions_and_counts_failures(with_eyes, tmp_path):
    for mode, scores in [("auto", [1, 1, 1]), ("direct", [0, 0, 0])]:
        assert main(["eval", "lakes", "--count=3", f"--mode={mode}", f"--out={mode}.jsonl"]) == 0
        assert [line["correct"] for line in read_results(tmp_path / f"{mode}.jsonl")] == scores
    assert main(["eval", "sudokus", "--count=1", "--mode=direct", "--out=failed.jsonl"]) == 1
    ((correct, error),) = [(x["correct"], x["error"]) for x in read_results(tmp_path / "failed.jsonl")]
    assert (correct, "not a filled Sudoku" in error) == (0, True)


def test_a_tir_maze_is_graded_by_the_chosen_option(with_eyes, monkeypatch):
    rows = generate_maze_rows(3, random.Random(0))
    Image.fromarray(Maze(rows, 3, 16, 9, ("black", "white")).draw()).save("m.png")
    route = solve("maze", "m.png", mode="heuristic").solution
    detour = route[0] + {"D": "U", "R": "L"}[route[0]] + route
    cases = [(detour, "B"), ("DDDDRRRRU", "C"), (route, "C")]  # The last label is false.
    records = [
        {"id": index, "task": "maze", "prompt": f"Which?\nA. U\nB. {option}\nC. No answer"}
        | {"answer": label, "image_1": "m.png"}
        for index, (option, label) in enumerate(cases)
    ]
    Path("TIR-Bench.json").write_text(json.dumps(records))

    def evaluate_mode(mode):
        assert main(["eval", "tir", ".", f"--mode={mode}", f"--out={mode}.jsonl"]) == 0
        return [(line["answer"], line["correct"]) for line in read_results(Path(f"{mode}.jsonl"))]

    assert evaluate_mode("heuristic") == [(detour, 1), ("No answer", 1), (route, 0)]
    # A reply that is no listed route must not count as the choice of "No answer".
    backend = AttentionBackend({})
    backend.score_choices = lambda prompts, _: [[0.8, 0.1, 0.1]] * len(prompts)
    monkeypatch.setattr("vabs_fast.evaluate.worker.load", lambda *_, **__: build_reasoner(backend))
    assert evaluate_mode("direct") == [("U", 0)] * 3
