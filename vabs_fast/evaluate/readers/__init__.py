"""Benchmarks in the forms their users download them. Each reader streams `Item`s."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.counts import make_counts
from vabs_fast.evaluate.generators.events import make_events
from vabs_fast.evaluate.generators.jigsaws import make_jigsaws
from vabs_fast.evaluate.generators.maps import make_lakes, make_mazes
from vabs_fast.evaluate.generators.needles import make_needles
from vabs_fast.evaluate.generators.objects import make_objects
from vabs_fast.evaluate.generators.pages import make_pages
from vabs_fast.evaluate.generators.panoramas import make_panoramas
from vabs_fast.evaluate.generators.presence import make_presence
from vabs_fast.evaluate.generators.scenes import make_scenes
from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.evaluate.generators.sudokus import make_sudokus
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.metrics import check_metric
from vabs_fast.evaluate.readers.custom import read_custom
from vabs_fast.evaluate.readers.hrbench import read_hrbench
from vabs_fast.evaluate.readers.puzzles import read_sudokus, read_tir, read_visuothink, read_vsp
from vabs_fast.evaluate.readers.vstar import read_vstar
from vabs_fast.evaluate.splits import check_split, compute_split

PUZZLE_BENCHMARKS = ("vsp", "visuothink", "tir", "sudoku-photos", "lakes", "mazes", "jigsaws", "sudokus")
GENERATED_QUESTIONS = ("needles", "pages", "panoramas", "presence", "objects", "counts", "scenes", "events")
BENCHMARKS = ("vstar", "hrbench", "custom", *GENERATED_QUESTIONS, *PUZZLE_BENCHMARKS)
_SOURCELESS = {"lakes": make_lakes, "mazes": make_mazes, "sudokus": make_sudokus}
_BENCHMARKS_TAKING = {
    "--split": ("vstar", "hrbench", "custom", "jigsaws", *GENERATED_QUESTIONS, *_SOURCELESS),
    "--objects": ("needles", "panoramas", "presence", "counts"),
    "--metric": ("custom",),
}


def open_benchmark(
    name: str,
    source: str | None,
    *,
    split: str | None = None,
    seed: int = 0,
    count: int = 100,
    objects: Path | None = None,
    metric: str | None = None,
) -> Callable[[], Iterator[Item]]:
    """Returns a function that reads the items from the start, each time it is called."""
    if name not in BENCHMARKS:
        raise InputError(f"unknown benchmark {name!r}: use one of {', '.join(BENCHMARKS)}")
    for option, value in {"--objects": objects, "--split": split, "--metric": metric}.items():
        if value and name not in _BENCHMARKS_TAKING[option]:
            raise InputError(f"{option} does not apply to {name}")
    if metric:
        check_metric(metric)
    if (source is None) != (name in _SOURCELESS):
        raise InputError(f"{name} needs a path" if source is None else f"{name} are generated: give no path")
    seeds = Seeds(split or "report", seed, count)
    if source is None:
        return lambda: _SOURCELESS[name](seeds)
    # The hub holds HR-Bench twice over, and each size is gigabytes.
    path = _locate(source, f"*{split or ''}*.parquet" if name == "hrbench" else None)
    return {
        "vstar": lambda: _filter_split(read_vstar(path, seed), split),
        "hrbench": lambda: read_hrbench(path, split),
        "custom": lambda: _filter_split(read_custom(path, metric or "exact"), split),
        "needles": lambda: make_needles(path, objects, seeds),
        "pages": lambda: make_pages(path, seeds),
        "panoramas": lambda: make_panoramas(path, objects, seeds),
        "presence": lambda: make_presence(path, objects, seeds),
        "objects": lambda: make_objects(path, seeds),
        "counts": lambda: make_counts(path, objects, seeds),
        "scenes": lambda: make_scenes(path, seeds),
        "events": lambda: make_events(path, seeds),
        "vsp": lambda: read_vsp(path),
        "visuothink": lambda: read_visuothink(path),
        "tir": lambda: read_tir(path),
        "sudoku-photos": lambda: read_sudokus(path),
        "jigsaws": lambda: make_jigsaws(path, seeds),
    }[name]


def _filter_split(items: Iterator[Item], split: str | None) -> Iterator[Item]:
    """The image decides, so that no image is both tuned on and reported. With no split, every item stays."""
    if not split:
        return items
    check_split(split)
    return (item for item in items if compute_split(item.files[0]) == split)


def _locate(source: str, pattern: str | None) -> Path:
    """Returns a local path. A hub data set is downloaded first, or only its files that match `pattern`."""
    path = Path(source)
    if path.exists():
        return path
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.exists()
    if not is_hub_name or path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".parquet"):
        raise InputError(f"cannot read {source}: there is no such file or directory")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, repo_type="dataset", allow_patterns=pattern))
    except Exception as error:  # The hub's client raises many kinds of error.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{source} is no file or directory here, and the hub did not give it: {cause}"
        ) from error
