"""Yes/no questions about small objects in large scenes, half of which are not there."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vabs_fast.evaluate.generators.needles import (
    EASY_EVERY,
    LARGE,
    SIZES,
    SMALL,
    NeedleScene,
    pick_sprites,
    position_sprites,
    read_objects,
)
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.generators.wording import add_article, build_choice_fields, build_open_fields
from vabs_fast.evaluate.item import Item

_WORDINGS = (
    "Is there {with_article}?",
    "Is there {with_article} in this image?",
    "Can you see {with_article} anywhere?",
    "Does the picture contain {with_article}?",
    "Is {with_article} visible in the photo?",
    "Do you see any {object_name} here?",
)
# One of a group may fairly be taken for another, or often comes with it, so "No" would be a doubtful label.
_CONFUSABLE = (
    {"car", "truck", "bus", "train"},
    {"bicycle", "motorcycle", "person"},
    {"person", "t-shirt", "tie"},
    {"mug", "cup", "bowl", "vase"},
    {"vase", "potted plant"},
    {"chair", "couch", "bench", "bed"},
    {"tv", "laptop", "microwave", "oven"},
    {"backpack", "handbag", "suitcase"},
    {"sink", "toilet"},
)


def make_presence(directory: Path, objects: Path | None, seeds: Seeds) -> Iterator[Item]:
    """`directory` and `objects` are as for needles."""
    photos = seeds.select_files(list_photos(directory))
    cut_outs, present = read_objects(directory, objects)
    for number, item_id, rng in seeds.iter_items():
        is_present, has_options = number % 2 == 1, number // 2 % 2 == 1
        photo, size = rng.choice(photos), rng.choice(SIZES)
        shown = present.get(photo.name, set())
        sprites = pick_sprites(cut_outs, shown, rng)
        scale = LARGE if number % EASY_EVERY == EASY_EVERY - 1 else SMALL
        placed = position_sprites(sprites, "presence", size, scale, rng)
        # The spare sprite is drawn like the others, so a name alone does not give the answer away.
        object_name = placed[0].sprite.name if is_present else sprites[-1].name
        if not is_present:
            placed = [each for each in placed if each.sprite.name not in list_similar_names(object_name)]
        yield Item(
            id=item_id,
            image=NeedleScene(directory, photo.relative_to(directory).as_posix(), size, tuple(placed)),
            boxes=(placed[0].box,) if is_present else (),
            **ask_presence(object_name, is_present, has_options, rng),
        )


def list_similar_names(object_name: str) -> set[str]:
    """Return the object's own name, and those of the objects that may be taken for it."""
    return {object_name}.union(*(group for group in _CONFUSABLE if object_name in group))


def ask_presence(object_name: str, is_present: bool, has_options: bool, rng: random.Random) -> dict[str, Any]:
    """Returns the fields of an `Item` that asks whether the object is there."""
    right, wrong = ("Yes", "No") if is_present else ("No", "Yes")
    return {
        "question": rng.choice(_WORDINGS).format(
            object_name=object_name, with_article=add_article(object_name)
        ),
        "category": "present" if is_present else "absent",
        "targets": (object_name,),
        **(build_choice_fields(right, [wrong], rng) if has_options else build_open_fields(right, "yes_no")),
    }
