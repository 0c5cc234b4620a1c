import json
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor

from tests.support.benchmarks import read
from vabs_fast import InputError
from vabs_fast.evaluate.generators.needles import NeedleScene, Placed
from vabs_fast.media.shapes import COLOURS, Shape

GREY = 120


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    Image.new("RGB", (80, 60), (GREY,) * 3).save(directory / "plain.png")
    return directory


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    """Seven photos, each with one white triangle of its own category."""
    directory = tmp_path_factory.mktemp("coco")
    data = {"images": [], "annotations": [], "categories": []}
    for n in range(7):
        Image.new("RGB", (120, 120), "white").save(directory / f"{n}.png")
        data["images"].append({"id": n, "file_name": f"{n}.png", "width": 120, "height": 120})
        data["categories"].append({"id": n, "name": f"thing {n}"})
        outline = {"bbox": [10, 10, 100, 80], "area": 4000, "segmentation": [[10, 10, 110, 10, 10, 90]]}
        data["annotations"].append({"id": n, "image_id": n, "category_id": n, **outline})
    (directory / "instances_val.json").write_text(json.dumps(data))
    return directory


def test_scenes_repeat_by_seed_and_the_splits_share_none(photos):
    def prints(**options):
        return [item.compute_fingerprint() for item in read("needles", photos, **options)]

    assert prints(count=30)[:10] == prints(count=10, split="report")
    assert len({*prints(count=30), *prints(count=30, split="tune"), *prints(count=30, seed=1)}) == 90


@pytest.mark.parametrize("with_coco", [False, True])
def test_every_label_is_true_of_its_scene(photos, coco, with_coco):
    items = read("needles", photos, count=400, objects=coco if with_coco else None)
    for item in items:
        scene, (options,), (index,) = item.image, item.orders, item.expected
        by_name = {placed.sprite.name: placed for placed in scene.objects}
        assert len(by_name) == len(scene.objects) >= 4
        assert len(set(options)) == len(options) > 1
        boxes = [placed.box for placed in scene.objects]
        assert all(
            0 <= x0 < x1 <= scene.size[0] and 0 <= y0 < y1 <= scene.size[1] for x0, y0, x1, y1 in boxes
        )
        assert not any(
            a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for a, b in combinations(boxes, 2)
        )
        target, *other = (by_name[name] for name in item.targets)
        assert item.boxes[0] == target.box
        assert target.sprite.name in item.question
        kind = item.category.partition("/")[2]
        if kind == "object":
            gaps = {
                n: np.maximum(
                    np.subtract(p.box[:2], target.box[2:]), np.subtract(target.box[:2], p.box[2:])
                ).max()
                for n, p in by_name.items()
            }
            truth = min(options, key=gaps.get)
        elif kind == "position":
            truth = (
                "left"
                if target.box[2] < other[0].box[0]
                else "right"
                if other[0].box[2] < target.box[0]
                else None
            )
        else:
            truth = target.label if kind == "text" else target.sprite.colour
        assert options[index] == truth
    assert sum(item.category.startswith("easy") for item in items) == 80
    assert len({item.category for item in items}) == 8
    assert max(Counter(item.expected for item in items if len(item.orders[0]) == 4).values()) < 100
    assert {2048, 7680} < {item.image.size[0] for item in items}


def test_objects_are_drawn_where_their_boxes_say(photos, coco):
    items = [
        i
        for i in read("needles", photos, objects=coco)
        if i.image.size[0] <= 3000 and "text" not in i.category
    ]
    assert any("colour" in item.category for item in items[:8])
    for item in items[:8]:
        pixels = item.image.draw()
        assert pixels.shape[1::-1] == item.image.size
        for sprite, (x0, y0, x1, y1), _ in item.image.objects:
            colour = ImageColor.getrgb(COLOURS[sprite.colour] if "colour" in item.category else "white")
            assert (np.abs(pixels[y0:y1, x0:x1].astype(int) - colour).max(2) < 25).mean() > 0.12
            pixels[y0:y1, x0:x1] = GREY
        assert (pixels == GREY).all()


def test_nothing_is_hidden_that_the_background_already_shows(coco):
    for item in read("needles", coco):
        assert f"thing {item.image.photo[0]}" not in [placed.sprite.name for placed in item.image.objects]


def test_a_create_directory_with_no_photos_is_refused(tmp_path):
    with pytest.raises(InputError, match="photos"):
        read("needles", tmp_path)


def test_a_scene_keeps_the_text_that_results_files_hold_a_hash_of(tmp_path):
    scene = NeedleScene(tmp_path, "a.jpg", (30, 20), (Placed(Shape("mug", "red"), (1, 2, 3, 4)),))
    assert repr(scene) == (
        "Scene(photo='a.jpg', size=(30, 20), "
        "objects=(Placed(sprite=Shape(name='mug', colour='red'), box=(1, 2, 3, 4), label=''),))"
    )
