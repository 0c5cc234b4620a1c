"""Yes/no questions about real photos as they are. COCO's labels say what is in each, and what is not."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.coco import read_boxes
from vabs_fast.evaluate.generators.presence import ask_presence, list_similar_names
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.item import Item


def make_objects(directory: Path, seeds: Seeds) -> Iterator[Item]:
    """`directory` has photos and COCO's instances*.json. Each photo gets an absent and a present object."""
    boxes = read_boxes(directory)
    frequency = Counter(name for labels in boxes.values() for name in labels)
    absent = {
        file: sorted(name for name in frequency if list_similar_names(name).isdisjoint(labels))
        for file, labels in boxes.items()
    }
    if not (
        photos := seeds.select_files([photo for photo in list_photos(directory) if absent.get(photo.name)])
    ):
        raise InputError(f"{directory} has no labelled photo that lacks an object which another one shows")
    for number, item_id, rng in seeds.iter_items():
        photo, is_present = photos[number // 2 % len(photos)], number % 2 == 1
        shown, lacked = boxes[photo.name], absent[photo.name]
        if is_present:
            object_name = rng.choice(sorted(shown))
        else:  # Common things are the ones that a model is most tempted to see.
            (object_name,) = rng.choices(lacked, [frequency[name] for name in lacked])
        question = ask_presence(object_name, is_present, number // 2 % 2 == 1, rng)
        yield Item(item_id, photo, evidence=tuple(shown.get(object_name, ())), **question)
