"""Labelled queries for `find`: everyday photos, street views, aerial photos and generated scenes."""

import hashlib
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from vabs_fast.evaluate.generators.coco import read_annotations
from vabs_fast.evaluate.generators.counts import make_counts
from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.evaluate.splits import compute_split
from vabs_fast.media import Picture, read_image
from vabs_fast.media.geometry import compute_iou, get_area
from vabs_fast.pipelines.detection.counting import parse_counted_object

MIN_IOU = 0.3
MAX_MAIN_INSTANCES, MAX_LABELLED_INSTANCES = 3, 12  # COCO does not label every member of a larger crowd.
MAIN_SIGN, UNNAMED_SIGN = "speed limit sign", "other sign"
UNRELATED_OBJECTS = ("elephant", "piano", "sailing boat", "umbrella", "fire hydrant", "dog")
FLIGHT_NAME_LENGTH = 7
GENERAL_NAMES = (
    "animal",
    "appliance",
    "food",
    "furniture",
    "vehicle",
)  # COCO's supercategories that are nouns


class Query(NamedTuple):
    photo: Path | Picture
    name: str
    boxes: list  # empty if the object is absent
    is_main: bool = True  # whether the set's main figure includes it


def label_boxes(boxes, expected_boxes):
    """Return whether each box is a true positive. An expected box goes to the first box that matches it."""
    unclaimed, labels = list(expected_boxes), []
    for box in boxes:
        best = max(unclaimed, key=lambda expected: compute_iou(box, expected), default=None)
        labels.append(best is not None and compute_iou(box, best) >= MIN_IOU)
        if labels[-1]:
            unclaimed.remove(best)
    return labels


def list_coco_queries(directory, split):
    """The main query is the largest object's category. The absent one is a category of another photo."""
    photos = defaultdict(lambda: defaultdict(list))
    for annotation in read_annotations(directory):
        if annotation.photo and compute_split(annotation.photo) == split:
            photos[annotation.photo][annotation.name].append(annotation.box)
    names = {name for categories in photos.values() for name in categories}
    for photo, categories in photos.items():
        rare = [name for name, boxes in categories.items() if len(boxes) <= MAX_MAIN_INSTANCES]
        main_name = max(rare, key=lambda name: max(map(get_area, categories[name])), default=None)
        for name, boxes in categories.items():
            if len(boxes) <= MAX_LABELLED_INSTANCES:
                yield Query(photo, name, boxes, name == main_name)
        yield Query(photo, random.Random(photo.name).choice(sorted(names - categories.keys())), [])


def list_general_queries(directory, split):
    """The objects of the COCO queries under general names, which a detector scores lower."""
    general_names = {
        category["name"]: category["supercategory"]
        for path in directory.rglob("instances*.json")
        for category in json.loads(path.read_bytes())["categories"]
    }
    boxes = defaultdict(list)
    for query in list_coco_queries(directory, split):
        if query.boxes and general_names[query.name] in GENERAL_NAMES:
            boxes[query.photo, general_names[query.name]] += query.boxes
    return [Query(*key, each) for key, each in boxes.items()]


def list_scene_queries(photo_directory, split, count):
    """Each scene has 1 to 12 small drawn objects of one kind."""
    return [
        Query(read_image(item.load_media()), parse_counted_object(item.question), list(item.boxes))
        for item in make_counts(photo_directory, None, Seeds(split, 0, count))
    ]


def list_sign_queries(directory, split):
    """Each photo with a speed limit sign is searched for its named signs, and for an unrelated object."""
    for record in read_records(directory):
        photo, signs = directory / record["image"], record["signs"]
        names = {sign["name"] for sign in signs} - {UNNAMED_SIGN}
        if compute_split(photo) == split and MAIN_SIGN in names:
            for name in sorted(names):
                boxes = [sign["box"] for sign in signs if sign["name"] == name]
                yield Query(photo, name, boxes, name == MAIN_SIGN)
            yield Query(photo, random.Random(photo.name).choice(UNRELATED_OBJECTS), [])


def list_drone_queries(directory, split):
    """Each photo is searched for four kinds of vehicle. An absent one resembles those that are present."""
    for record in read_records(directory):
        if compute_split(Path(record["image"][:FLIGHT_NAME_LENGTH])) == split:
            yield from (Query(directory / record["image"], *each) for each in record["objects"].items())


def read_records(directory):
    return map(json.loads, (directory / "boxes.jsonl").read_text().splitlines())


QUERY_READERS = {"coco": list_coco_queries, "signs": list_sign_queries, "drone": list_drone_queries}


def list_queries(data_directory, set_name, split, photo_count=None):
    """Return the queries on the first `photo_count` photos, in an order that only their names decide."""
    queries = list(QUERY_READERS[set_name](data_directory / set_name, split))
    # The digest's first byte decided the split.
    photos = sorted(
        {query.photo for query in queries}, key=lambda photo: hashlib.sha256(photo.name.encode()).digest()[1:]
    )
    return [query for photo in photos[:photo_count] for query in queries if query.photo == photo]
