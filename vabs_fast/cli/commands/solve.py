"""`vabs solve`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast.cli.options import JsonFlag, ModelOptions, SearchOptions, TracePath, parse_grid
from vabs_fast.errors import InputError
from vabs_fast.puzzles.registry import PUZZLES, find_puzzle


def solve(
    *,
    task: Annotated[str, Argument(help=f"One of {', '.join(PUZZLES)}.")],
    image: Annotated[Path, Argument(help="An image of the puzzle.", readable=False)],
    grid: Annotated[str | None, Option(metavar="ROWSxCOLUMNS", help="As in 4x5. Default: detected.")] = None,
    mode: Annotated[
        str, Option(help="auto, search, or for comparison: heuristic, model or direct.")
    ] = "auto",
    model: ModelOptions,
    search: SearchOptions,
    output_path: Annotated[Path | None, Option("--out", help="Save an image of the solution here.")] = None,
    trace_path: TracePath = None,
    as_json: JsonFlag = False,
) -> None:
    """Solve a map, a jigsaw or a Sudoku from its image."""
    from vabs_fast.cli import output_files, terminal
    from vabs_fast.cli.null_backend import create_null_reasoner
    from vabs_fast.media import read_image
    from vabs_fast.request import SOLVING_MODES, check_mode

    # All input is validated before the model loads.
    config, grid_shape = search.config(), parse_grid(grid)
    find_puzzle(task)
    check_mode(mode, SOLVING_MODES)
    if config.strategy != "beam" or config.sure is not None:
        raise InputError("vabs solve runs the plain beam search: mcts and sure apply only to vabs ask")
    if output_path and mode == "direct":
        raise InputError("--out does not go with --mode direct, which detects no grid to draw on")
    output_files.check_output_paths([image], output_path, trace_path)
    picture = read_image(image)

    with terminal.show_progress() as progress:
        reasoner = create_null_reasoner(task, mode) or model.load()
        solution = reasoner.solve(task, picture, grid=grid_shape, mode=mode, config=config, progress=progress)
    print(json.dumps(solution.to_dict()) if as_json else terminal.format_solution(solution))
    if output_path:
        output_files.save_image(solution.draw(), output_path)
    if trace_path:
        output_files.save_trace(solution, picture, [image], trace_path)
