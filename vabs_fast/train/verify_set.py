"""Writes and reads the verification set of the V-ABS paper's Appendix B."""

import hashlib
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vabs_fast.backends.base import Prompt, TokenBudget, View
from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.coco import has_coco, read_boxes
from vabs_fast.evaluate.generators.seeds import list_photos
from vabs_fast.evaluate.records import locate_errors
from vabs_fast.media.drawing import shrink_picture
from vabs_fast.train import samples
from vabs_fast.train.samples import LabelledPrompt, Objects
from vabs_fast.train.scene_groups import group_by_scene
from vabs_fast.train.sets import SetWriter, get_temporary_name, read_records, require_image
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress

# The paper's Table 6: samples of each kind, and how many of them one scene gives here.
MIX = {"crop": 7040, "perception": 4000, "move": 10000, "jigsaw3": 20000, "jigsaw4": 20000, "jigsaw5": 20000}
_SAMPLES_PER_SCENE = {"crop": 4, "perception": 4, "move": 4, "jigsaw3": 6, "jigsaw4": 6, "jigsaw5": 6}
TRAIN, HELD_OUT = "train.jsonl", "heldout.jsonl"
_HELD_OUT_DIVISOR, _MAX_HELD_OUT = 10, 2000
_MAX_VIEW_SIDE = 1280  # A view is saved at this side, which is more than any family's default budget shows.
_MAX_ATTEMPTS, _PROGRESS_INTERVAL = 200, 250


class Example(NamedTuple):
    kind: str
    image: Path
    budget: TokenBudget
    text: str
    reply: str
    label: str
    actions: list[str]

    def prompt(self) -> Prompt:
        return Prompt((View.of(self.image, self.budget), self.text), self.reply)


def make_verify_set(
    directory: Path,
    out: Path,
    count: int = sum(MIX.values()),
    held_out: int | None = None,
    mix: Mapping[str, float] = MIX,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, int]:
    """Returns each file's count of samples. Kinds are rounded to whole scenes, to balance Yes and No."""
    if not mix or not set(mix) <= set(MIX) or not all(0 < share < 1e9 for share in mix.values()):
        raise InputError(f"a mix gives a share above 0 to some of {', '.join(MIX)}")
    writer = SetWriter(out, *map(get_temporary_name, (HELD_OUT, TRAIN)))
    photos = _split_photos(list_photos(directory), seed, progress)
    if not photos[TRAIN]:
        raise InputError(
            f"{directory} needs at least two photos of different scenes, so that one can be held out"
        )
    objects = read_boxes(directory) if "crop" in mix and has_coco(directory) else {}
    held_out = held_out or min(count // _HELD_OUT_DIVISOR, _MAX_HELD_OUT)

    def records(split: str, size: int) -> Iterator[dict[str, Any]]:
        for kind, share in mix.items():
            scenes = max(1, round(size * share / sum(mix.values()) / _SAMPLES_PER_SCENE[kind]))
            for number in range(scenes):
                if number % _PROGRESS_INTERVAL == 0:
                    progress(f"Making {kind} for {split}", number, scenes)
                rng = random.Random(f"{seed}/{split}/{kind}/{number}")
                first = number * len(photos[split]) // scenes
                source, group = _make_scene_samples(kind, split, photos[split], first, objects, rng)
                source = source.relative_to(directory).as_posix() if isinstance(source, Path) else source
                yield from ({"kind": kind, "source": source, **r} for r in _build_records(group, writer))

    return {
        name: writer.write_records(name, records(name, n))
        for name, n in ((HELD_OUT, held_out), (TRAIN, count))
    }


def _split_photos(photos: Sequence[Path], seed: int, progress: ProgressCallback) -> dict[str, list[Path]]:
    """Split by content, so that neither a copy nor another shot of a scene is on both sides."""
    distinct = {}
    for photo in photos:
        with locate_errors(photo), photo.open("rb") as file:
            start = f"{seed}/{photo.stat().st_size}".encode() + file.read(1 << 17)
        distinct[hashlib.sha256(start).digest()] = photo
    shuffled = [distinct[key] for key in sorted(distinct)]
    groups, held_out = group_by_scene(shuffled, progress), list[Path]()
    for group in groups:
        if len(held_out) + len(group) <= len(shuffled) // _HELD_OUT_DIVISOR:
            held_out += group
    held_out = held_out or min(groups, key=len, default=[])
    excluded = set(held_out)
    return {TRAIN: [photo for photo in shuffled if photo not in excluded], HELD_OUT: held_out}


def _make_scene_samples(
    kind: str, split: str, photos: list[Path], first: int, objects: Mapping[str, Objects], rng: random.Random
) -> tuple[Path | str, list[LabelledPrompt]]:
    if kind.startswith("jigsaw"):
        return photos[first], samples.make_jigsaw_samples(photos[first], int(kind[-1]), rng)
    if kind == "crop":
        for attempt in range(_MAX_ATTEMPTS):
            photo = photos[(first + attempt // 10) % len(photos)]
            if group := samples.make_crop_samples(photo, objects.get(photo.name, {}), rng):
                return photo, group
        raise InputError(f"cannot find an object to zoom on in {photos[first]} or the photos after it")
    make: Callable[..., list[LabelledPrompt]] = (
        samples.make_move_samples if kind == "move" else samples.make_perception_samples
    )
    # Small maps come up again and again, so a map's hash decides its split.
    while True:
        lake = samples.generate_lake(rng)
        name = "/".join(lake.rows)
        if (zlib.crc32(name.encode()) % _HELD_OUT_DIVISOR == 0) == (split == HELD_OUT):
            return name, make(lake, rng)


def _build_records(group: Sequence[LabelledPrompt], writer: SetWriter) -> Iterator[dict[str, Any]]:
    saved: dict[View, str] = {}
    for prompt, label, actions in group:
        view, text = prompt.parts
        assert isinstance(view, View)
        if view not in saved:
            saved[view] = writer.write_image(shrink_picture(view.picture, _MAX_VIEW_SIDE, view.box))
        asked = {"image": saved[view], "budget": view.budget, "text": text, "reply": prompt.reply_prefix}
        yield {**asked, "label": label, "actions": actions}


def read_verify_set(path: Path) -> list[Example]:
    examples = []
    for location, record in read_records(path):
        with locate_errors(location):
            texts = [record["kind"], record["text"], record.get("reply", ""), record["label"]]
            actions, budget = list(record.get("actions", ())), record.get("budget")
            if not all(isinstance(text, str) for text in texts + actions):
                raise ValueError("its kind, text, reply, label and actions must be text")
            if budget is not None and not (isinstance(budget, int) and budget > 0):
                raise ValueError("its budget must be a number of tokens")
            kind, text, reply, label = texts
            image = require_image(path.parent, record["image"])
            examples.append(Example(kind, image, budget, text, reply, label, actions))
    if not examples:
        raise InputError(f"{path} has no samples")
    return examples
