"""VSP's lakes, VisuoThink's road maps, TIR-Bench's mazes and jigsaws, and photographed Sudokus."""

import re
from collections.abc import Iterator
from pathlib import Path

from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.judges import Filling, Order, Route
from vabs_fast.evaluate.readers.labels import find_option_index
from vabs_fast.evaluate.readers.notes import read_notes
from vabs_fast.evaluate.records import locate_errors, read_json
from vabs_fast.media import find_images
from vabs_fast.parsing.question import LETTERS, validate_text

_OBSTACLE = "\N{CONSTRUCTION SIGN}"
_ROUTE_OPTION = re.compile(r"\(?\b([A-F])[.):] ?([UDLR]+\b|(?i:no answer))")


def read_vsp(directory: Path) -> Iterator[Item]:
    """Reads each `levelN/img/I.png`, whose cells are listed in `levelN/table/I.txt`."""
    for image in find_images(directory):
        if image.parent.name == "img":
            with locate_errors(table := image.parent.parent / "table" / f"{image.stem}.txt"):
                judge = Route(tuple(_read_lake_rows(table.read_text("utf-8-sig"))))
            level = image.absolute().parent.parent.name
            yield Item.from_puzzle("lake", image.relative_to(directory).as_posix(), image, judge, level)


def _read_lake_rows(table: str) -> Iterator[str]:
    """Reads only the lines like `| Row 1 | @ | _ |`, since a title or a rule may hold the same marks."""
    for line in table.splitlines():
        if label := re.match(r"\W*row\s*\d+", line, re.IGNORECASE):
            row = re.sub(r"[\s|,;\"]", "", line[label.end() :])
            if not set(row) <= set("_#@*"):
                raise ValueError(f"a cell is _, #, @ or *, but a row has {row!r:.40}")
            yield row


def read_visuothink(directory: Path) -> Iterator[Item]:
    """Reads each `level-N/ID/map.png`, with `solution.json` beside it."""
    for image in sorted(directory.rglob("map.png")):
        location, record = read_notes(image.with_name("solution.json"))
        with locate_errors(location):
            rows = [["#" if cell == _OBSTACLE else "_" for cell in row] for row in record["initial_map"]]
            for mark, name in (("@", "start_pos"), ("*", "dest_pos")):
                x, y = record[name]
                if y not in range(len(rows)) or x not in range(len(rows[int(y)])):
                    raise ValueError(f"{name} must be the numbers [x, y] of a cell, not {record[name]!r:.40}")
                rows[int(y)][int(x)] = mark
            judge = Route(tuple(map("".join, rows)))
        level = image.absolute().parent.parent.name
        yield Item.from_puzzle("roads", image.relative_to(directory).as_posix(), image, judge, level)


def read_tir(path: Path) -> Iterator[Item]:
    """Reads the mazes and jigsaws in `TIR-Bench.json`. Its other tasks are left out."""
    listing = path / "TIR-Bench.json" if path.is_dir() else path
    for location, record in read_json(listing):
        with locate_errors(location):
            if (task := record["task"].lower()) not in ("jigsaw", "maze"):
                continue
            item_id, image = str(record["id"]), listing.parent / record["image_1"]
            if task == "jigsaw":
                judge = Order(tuple(map(int, re.findall("[0-9]+", str(record["answer"])))))
                if not judge.pieces or sorted(judge.pieces) != list(range(1, len(judge.pieces) + 1)):
                    raise ValueError("its answer is not an order of the pieces")
                item = Item.from_puzzle(task, item_id, image, judge, task)
            else:  # The benchmark grades a maze by the chosen option.
                question, options = _parse_maze_prompt(validate_text("its prompt", record["prompt"]))
                expected = find_option_index(record["answer"], options)
                item = Item(item_id, image, question, (options,), (expected,), category=task, task=task)
        yield item


def _parse_maze_prompt(prompt: str) -> tuple[str, tuple[str, ...]]:
    """Return the text without the options, and the options."""
    prompt = " ".join(prompt.split())
    listed = _ROUTE_OPTION.findall(prompt)
    # An option that could not be read would shift the letters after it.
    if not listed or not LETTERS.startswith("".join(letter for letter, _ in listed)):
        raise ValueError("its prompt must list options from A on, each a route in UDLR or No answer")
    return " ".join(_ROUTE_OPTION.sub("", prompt).split()), tuple(route for _, route in listed)


def read_sudokus(directory: Path) -> Iterator[Item]:
    """Reads each photo that has a `.dat` file beside it, whose last nine lines are its givens."""
    for image in find_images(directory):
        if (notes := image.with_suffix(".dat")).exists():
            with locate_errors(notes):
                givens = "".join(notes.read_text("utf-8-sig").split()[-81:])
                if not re.fullmatch("[0-9]{81}", givens):
                    raise ValueError("it does not end with 81 digits")
            yield Item.from_puzzle(
                "sudoku", image.relative_to(directory).as_posix(), image, Filling(givens), ""
            )
