"""The labels of panoramas, presence, objects and scenes are true of the images that they draw."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from vabs_fast import InputError
from vabs_fast.evaluate.marking import grade_order
from vabs_fast.evaluate.readers import open_benchmark

GROUND = (40, 90, 160)
SUBJECTS = ("bus", "couch", "cat", "car", "oven")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each is named for the one large object that it is labelled with. A small dog is in all of them."""
    directory = tmp_path_factory.mktemp("photos")
    names = (*SUBJECTS, "dog")
    data = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in names]}
    for number in range(40):
        subject = SUBJECTS[number % len(SUBJECTS)]
        Image.new("RGB", (80, 60), GROUND).save(directory / (file := f"{subject}-{number}.png"))
        data["images"].append({"id": number, "file_name": file, "width": 80, "height": 60})
        for name, box in ((subject, [5, 5, 60, 50]), ("dog", [70, 5, 5, 5])):
            data["annotations"].append({"id": number, "image_id": number, "category_id": name, "bbox": box})
    (directory / "instances_val.json").write_text(json.dumps(data))
    return directory


def read(name, directory, **options):
    return list(open_benchmark(name, str(directory), **options)())


def right_answer(item):
    (expected,) = item.expected
    return item.orders[0][expected] if isinstance(expected, int) else expected


@pytest.mark.parametrize("name", ["panoramas", "presence", "scenes"])
def test_items_repeat_by_seed_and_the_splits_share_no_photo(photos, name):
    def sources(split):
        images = [
            item.image
            for item in read(name, photos, count=40, split=split)
            if hasattr(item.image, "directory")
        ]
        return {photo for image in images for photo in getattr(image, "photos", None) or [image.photo]}

    assert (
        read(name, photos, count=8)[:4] == read(name, photos, count=4) != read(name, photos, count=4, seed=1)
    )
    assert sources("tune").isdisjoint(sources("report"))


def test_objects_are_asked_about_as_their_photos_are_labelled(photos):
    items = read("objects", photos, count=60)
    assert Counter(map(right_answer, items)) == {"Yes": 30, "No": 30}
    for item in items:
        (thing,), subject = item.targets, item.image.name.split("-")[0]
        assert thing in item.question
        assert (thing in (subject, "dog")) == (right_answer(item) == "Yes") == bool(item.evidence)
        assert {thing, subject} != {"bus", "car"}, "One may fairly be taken for the other."
    assert {item.image for item in items}.isdisjoint(i.image for i in read("objects", photos, split="tune"))


def test_too_few_photos_serve_both_splits(tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "only.png")
    for split in ("tune", "report"):
        assert read("presence", tmp_path, count=1, split=split)[0].image.photo == "only.png"


def test_a_panorama_is_long_and_its_answer_is_its_objects(photos):
    items = read("panoramas", photos, count=120)
    assert {item.category for item in items} == {"wide/read", "wide/name", "tall/read", "tall/name"}
    for item in items:
        (width, height), target = item.image.size, item.image.target
        assert 5 <= (width / height if "wide" in item.category else height / width) <= 12
        asked, answer = target.sprite.name, target.label
        if "name" in item.category:
            asked, answer = answer, asked
        assert asked in item.question
        assert right_answer(item) == answer
        assert len(set(item.orders[0])) in (0, 4)


@pytest.mark.parametrize("number", [0, 1])
def test_a_panorama_is_photos_but_for_the_object_and_its_label(photos, number):
    item = read("panoramas", photos, count=2)[number]
    rows, columns = np.nonzero((item.load_media() != GROUND).any(axis=2))
    ((x0, y0, x1, y1),) = item.boxes
    side = x1 - x0
    assert x0 <= columns.min() < columns.max() <= x1
    assert y0 <= rows.min() < y1 < rows.max() < y1 + side / 2


def test_presence_is_balanced_and_says_yes_only_of_what_is_placed(photos):
    items = read("presence", photos, count=200)
    for item in items:
        placed = {each.sprite.name: each.box for each in item.image.objects}
        (thing,) = item.targets
        assert thing in item.question
        truth = ("present", "Yes", (placed[thing],)) if thing in placed else ("absent", "No", ())
        assert (item.category, right_answer(item), item.boxes) == truth
    forms = Counter((item.category, bool(item.orders[0])) for item in items)
    assert list(forms.values()) == [50] * 4
    assert (grade_order(items[0], 0, "No, there is not.", None), grade_order(items[0], 0, "Yes", None)) == (
        1,
        0,
    )


def test_a_whole_scenes_answer_follows_from_its_labels(photos):
    for item in read("scenes", photos, count=60):
        subject, right = getattr(item.image, "photo", "").partition("-")[0], right_answer(item)
        if item.category == "subject":
            assert right == subject
            assert "dog" not in item.orders[0]
        elif item.category == "describe":
            assert grade_order(item, 0, f"A {subject} by a wall.", None) == 1
            assert grade_order(item, 0, "A dog by a wall.", None) == 0
        elif item.category == "place":
            assert subject in {"indoors": ("couch", "oven"), "outdoors": ("bus", "car")}[right]


def test_a_whole_scene_is_drawn_as_its_answer_says(photos):
    items = read("scenes", photos, count=10)
    assert items[1].build_job(False).context == ""  # A description is not asked for in a single word.
    corners = {}
    for item in (item for item in items if item.category in ("colour", "medium")):
        pixels = item.load_media()
        assert max(pixels.shape) >= 2048
        corners[right_answer(item)] = tuple(pixels[0, 0])
    assert len(set(corners.pop("black and white"))) == 1
    assert corners == {"colour": GROUND, "a photo": GROUND, "a page of text": (255, 255, 255)}


def test_scenes_need_labels(tmp_path):
    with pytest.raises(InputError, match="holds no COCO"):
        read("scenes", tmp_path)
