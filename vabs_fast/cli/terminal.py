"""Shows progress on stderr, and formats results as text."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from vabs_fast.errors import sanitize_text
from vabs_fast.media import Box, Media, Video, describe_position
from vabs_fast.puzzles.registry import find_puzzle
from vabs_fast.result import Match, Result, Solution
from vabs_fast.scoring.calibration.fit import Calibration
from vabs_fast.utils.cancellation import ProgressCallback

_MAX_LINE_LENGTH = 140  # of an agent's turn; --json and --trace have the full text
_CALIBRATION_CHECKS = {
    "heads": "Attention peaked on the target",
    "evidence": "The observer scored a present target above an absent one",
    "focus": "Attention was sharper on a present target than on an absent one",
}


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that updates a bar on a terminal, and otherwise prints one line for each step."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _print_step
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def _print_step(stage: str, done: int, total: int) -> None:
    print(f"{stage} {done + 1}/{total}" if total > 1 else stage, file=sys.stderr)


def format_answer(result: Result) -> str:
    letter = "" if result.choice is None else f"({result.letter}) "
    return letter + sanitize_text(result.answer) + _format_confidence(result.confidence)


def format_result(result: Result, media: Media) -> str:
    lines = []
    for number, turn in enumerate(result.turns, 1):
        action = f"Calls {turn.call}" if turn.call is not None else f"Answers {turn.answer}"
        observation = f"Sees {'; '.join(turn.captions)}" if turn.captions else ""
        outcome = f"Error: {turn.error}" if turn.error else observation
        first, *rest = (_truncate_line(text) for text in (turn.thought, action, outcome) if text)
        lines += [f"  {number:>2}. {first}", *(f"      {line}" for line in rest)]
    for target, box in result.boxes.items():
        confidence = _format_confidence(result.fields[target].confidence) if target in result.fields else ""
        lines.append(f"  {target}: {_format_box(box, result.found_in[target], media)}{confidence}")
    lines += [f"  {target}: not found" for target in result.missing]
    if result.stop_reason == "latency_budget":
        lines.append("  This is the best answer within the latency budget.")
    elif result.truncated:
        lines.append("  The answer was truncated. To allow more tokens, give --set max_new_tokens=N.")
    return "\n".join([format_answer(result), "", *map(sanitize_text, lines), _format_footer(result)])


def format_matches(target: str, matches: Sequence[Match], media: Media) -> str:
    lines = [f"{target}: {len(matches) or 'none'} found"]
    for number, match in enumerate(matches, 1):
        box = _format_box(match.box, match.place, media)
        span = f", on screen from {match.span[0]:.1f} to {match.span[1]:.1f} s" if match.span else ""
        lines.append(f"  {number:>2}. {box}{span}{_format_confidence(match.confidence)}")
    return "\n".join(map(sanitize_text, lines))


def format_solution(solution: Solution) -> str:
    text = find_puzzle(solution.task).format_text(sanitize_text(solution.text))
    return f"{text}\n\n{_format_footer(solution)}"


def format_calibration(calibration: Calibration) -> str:
    """Return one line for each signal, with its score on the held-out scenes."""
    return "\n".join(
        f"{_CALIBRATION_CHECKS[name]} in {score:.0%} of held-out cases: "
        + ("failed, so it is not used." if name in calibration.failed_checks else "passed.")
        for name, score in calibration.checks.items()
    )


def _format_confidence(confidence: float | None) -> str:
    return "" if confidence is None else f"  [{confidence:.0%}]"


def _format_box(box: Box, position: float, media: Media) -> str:
    """`position` is an image's index, or a timestamp in a video."""
    width, height = media.size if isinstance(media, Video) else media[int(position)].size
    text, location = f"{box} of {width}x{height}", describe_position(media, position)
    return f"{text}, in {location}" if location else text


def _truncate_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MAX_LINE_LENGTH else line[: _MAX_LINE_LENGTH - 3] + "..."


def _format_footer(result: Result | Solution) -> str:
    return f"  {result.mode}: {result.stats}\n  {sanitize_text(result.model)}"
