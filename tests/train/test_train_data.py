import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.scenes import photo
from vabs_fast import Config, InputError
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.local import LocalBackend
from vabs_fast.cli.main import main
from vabs_fast.evaluate.judges import Route
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.readers.custom import read_custom
from vabs_fast.evaluate.runner import evaluate
from vabs_fast.evaluate.worker import Method, Worker
from vabs_fast.media.geometry import build_square_box
from vabs_fast.train.benefit import score_benefit
from vabs_fast.train.conversations import read_conversations
from vabs_fast.train.trajectories import distil
from vabs_fast.train.verify_set import make_verify_set, read_verify_set


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def save(path, width, height, seed=0):
    Image.fromarray(np.asarray(photo(width, height, seed))).save(path)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    # Each pixel gives its own place, so that a test can tell where any piece came from.
    x, y = np.meshgrid(np.linspace(0, 255, 400), np.linspace(0, 255, 300))
    for number in range(3):
        Image.fromarray(np.dstack([x, y, 0 * x + 90 * number]).astype(np.uint8)).save(
            directory / f"{number}.png"
        )
        shutil.copy(directory / f"{number}.png", directory / f"copy of {number}.png")
    return directory


@pytest.fixture(scope="module")
def verify_set(photos, tmp_path_factory):
    make_verify_set(photos, out := tmp_path_factory.mktemp("set"), 243, 81)
    return out


def test_the_set_has_the_papers_mix_and_level_labels(verify_set):
    rows = records(verify_set / "train.jsonl")
    kinds = {"crop": 20, "perception": 12, "move": 28, "jigsaw3": 60, "jigsaw4": 60, "jigsaw5": 60}
    assert Counter(row["kind"] for row in rows) == kinds
    labels = Counter((row["kind"], row["label"]) for row in rows)
    for kind, count in kinds.items():
        assert [labels[kind, x] for x in ("AB" if kind == "perception" else ("Yes", "No"))] == [
            count // 2
        ] * 2


def test_splits_share_no_photo_or_map(verify_set):
    train, held = (
        {row["source"].removeprefix("copy of ") for row in records(verify_set / name)}
        for name in ("train.jsonl", "heldout.jsonl")
    )
    assert train
    assert held
    assert not train & held


@pytest.mark.parametrize("seed", range(3))
def test_shots_of_one_scene_are_on_one_side(tmp_path, seed):
    (directory := tmp_path / "photos").mkdir()
    for scene in range(8):
        for shot, box in enumerate([(0, 0, 280, 210), (20, 10, 300, 220), (30, 25, 290, 220)]):
            image = photo(320, 240, scene).crop(box).point(lambda value, shot=shot: value * (1 - shot / 12))
            image.save(directory / f"{scene}-{shot}.jpg")
    make_verify_set(directory, tmp_path / "set", 6 * 21, 6 * 3, mix={"jigsaw3": 1}, seed=seed)
    train, held_out = (
        {row["source"][0] for row in records(tmp_path / "set" / name)}
        for name in ("train.jsonl", "heldout.jsonl")
    )
    assert (len(train), len(held_out), train & held_out) == (7, 1, set())


def test_a_seed_gives_one_set(photos, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        make_verify_set(photos, tmp_path / name, 12, mix={"move": 1, "jigsaw3": 1}, seed=seed)
    a, b, c = ([p.read_bytes() for p in sorted((tmp_path / name).rglob("*.*"))] for name in "abc")
    assert a == b != c


def test_jigsaw_labels_agree_with_the_pixels(verify_set):
    for example in (e for e in read_verify_set(verify_set / "train.jsonl") if e.kind.startswith("jigsaw")):
        side = int(example.kind[-1])
        pieces = np.array(Image.open(example.image).resize((side, side), Image.Resampling.BOX), int)
        if listed := example.text.partition("restore it? ")[2]:
            pieces = pieces.reshape(-1, 3)[[int(n) - 1 for n in listed.split()]].reshape(pieces.shape)
        is_whole = (np.diff(pieces[..., 0], axis=1) > 8).all() and (np.diff(pieces[..., 1], axis=0) > 8).all()
        assert is_whole == (example.label == "Yes")


def test_move_labels_agree_with_the_judge(verify_set):
    steps = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}

    def walks(rows, cell, trail):
        if rows[cell[0]][cell[1]] == "*":
            yield trail
        for letter, (down, across) in steps.items():
            r, c = cell[0] + down, cell[1] + across
            if 0 <= min(r, c) <= max(r, c) < len(rows) and rows[r][c] != "#" and (r, c) not in trail:
                yield from walks(rows, (r, c), trail | {cell: letter})

    for row in (row for row in records(verify_set / "train.jsonl") if row["kind"] == "move"):
        rows = tuple(row["source"].split("/"))
        (route,) = walks(rows, divmod("".join(rows).index("@"), len(rows)), {})
        assert Route(rows)("".join(route.values())) == 1
        r, c, word = re.search(r"row (\d), column (\d), go (\w)", row["text"]).groups()
        assert (route[int(r) - 1, int(c) - 1] == word.upper()) == (row["label"] == "Yes")


def test_crop_labels_agree_with_the_boxes(tmp_path):
    names = ["cat", "flag", "star", "mug"]  # with three of the drawn shapes in the photo, none is planted
    notes = {"categories": [{"id": n, "name": name} for n, name in enumerate(names)], "images": []}
    for number in range(2):
        image = Image.new("RGB", (600, 400), (number,) * 3)
        image.paste("white", (30, 330, 70, 370))
        image.save(tmp_path / f"{number}.png")
        notes["images"].append({"id": number, "file_name": f"{number}.png", "width": 600, "height": 400})
    box = {"bbox": [30, 330, 40, 40], "area": 1600}
    notes["annotations"] = [
        {"id": 0, "image_id": i, "category_id": c, **box} for i in (0, 1) for c in range(4)
    ]
    (tmp_path / "instances.json").write_text(json.dumps(notes))
    make_verify_set(tmp_path, tmp_path / "set", 40, mix={"crop": 1})
    examples = read_verify_set(tmp_path / "set/train.jsonl")
    assert len(examples) == 40
    for example in examples:
        white = np.array(Image.open(example.image))[..., 0] > 128
        if corner := re.search(r"in the (\w+)-(\w+) part", example.text):
            white = white[:: 1 if corner[1] == "top" else -1, :: 1 if corner[2] == "left" else -1]
            white = white[: round(0.56 * len(white)), : round(0.56 * white.shape[1])]
        assert (white.sum() > 100) == (example.label == "Yes")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data verify {photos} --out {set}", "not an empty directory"),
        ("data verify {photos} --out {new} --mix dog=1", "some of crop"),
        ("data verify {photos} --out {new} --mix crop", "as crop=2"),
        ("data verify {new} --out {new}", "not a directory with photos"),
        ("data benefit lakes {photos} --out {new}", "are puzzles"),
        ("train verify {photos} --out {new}", "has no train.jsonl"),
        ("train verify {set} --out {photos}", "not an empty directory"),
        ("train sft {set}/train.jsonl --out {new}", "line 1: it has no 'conversations'"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, photos, verify_set, tmp_path, capsys):
    assert main(arguments.format(photos=photos, set=verify_set, new=tmp_path / "new").split()) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="later release"):
        read_verify_set(tmp_path / "train.jsonl")


@pytest.fixture
def questions(tmp_path):
    save(tmp_path / "a.png", 900, 600)
    rows = [f"{id},a.png,What <image> is the sign?,red|blue,blue" for id in ("helps", "hurts", "fails")]
    (tmp_path / "questions.csv").write_text("\n".join(["id,image,question,options,answer", *rows]))
    return partial(read_custom, tmp_path / "questions.csv")


def scripted(outcome):
    def run(items, method, _):
        return [
            build_result_line(item, outcome(item, method)) | {"settings": {"model": "script"}}
            for item in items()
        ]

    return run


def test_benefit_is_the_gain_from_tools(questions, tmp_path):
    def outcome(item, method):
        assert (method.mode, method.config.sampling, len(item.orders)) == ("agent", 1, 8)
        right = {"helps": (2, 8), "hurts": (6, 5), "fails": (0, 0)}[item.id][method.config.max_calls > 0]
        choices = [1] * right + [0] * (8 - right)
        return {"answers": [""] * 8, "choices": choices} if right else {"error": "no"}

    assert score_benefit(questions, Method(), tmp_path / "out", 8, scripted(outcome)) == ([0.75, -0.125], 1)
    for item, old, benefit in zip(
        read_custom(tmp_path / "out/scored.jsonl"), questions(), (0.75, -0.125), strict=False
    ):
        assert (item.benefit, item.compute_fingerprint()) == (benefit, old.compute_fingerprint())


def test_benefit_resumes(questions, checkpoint, tmp_path, monkeypatch):
    method = Method(str(checkpoint("smolvlm")), config=Config(turn_tokens=8, max_calls=1))
    score = partial(score_benefit, questions, method, tmp_path / "out", 2)
    first, _ = score(partial(evaluate, limit=2))
    solved, solve = [], Worker.solve
    monkeypatch.setattr(Worker, "solve", lambda self, job: solved.append(job) or solve(self, job))
    scores, failed = score(evaluate)
    assert (scores[:2], len(scores), failed, len(solved)) == (first, 3, 0, 2)


def test_only_right_and_well_formed_episodes_are_kept(questions, tmp_path):
    crop = write_turn("Closer.", Call("crop_image", {"bbox_2d": [0.1, 0.1, 0.2, 0.3], "target_image": 1}))
    good = [crop, write_turn("Blue.", "B")]
    runs = [good, good, [crop, write_turn("Red.", "A")], [crop, "B"], [crop.replace(": 1}", ": 7}"), good[1]]]
    outcome = {
        "answers": [""] * 5,
        "choices": [1, 1, 0, 1, 1],
        "episodes": [{"turns": turns} for turns in runs],
    }
    run = scripted(lambda item, _: outcome if item.id == "helps" else {"error": "no"})
    assert distil(questions, Method(mode="agent"), tmp_path / "out", 5, run) == (1, 3, 2)
    (kept,) = read_conversations(tmp_path / "out/conversations.jsonl")
    assert kept.texts[1::2] == good
    assert [Image.open(image).size for image in kept.images] == [(900, 600), (270, 240)]


def distilled(questions, out, windows, overview=(0, 1.0), missing=(), max_calls=6, framings=0):
    """The teacher is right on one item. `overview` is its choice and its confidence with no zoom."""

    def outcome(item, method):
        found = {"boxes": windows, "found_in": dict.fromkeys(windows, 0), "missing": list(missing)}
        choice, confidence = overview if method.config.depth == 0 else (int(item.id == "helps"), 1)
        answer = {"answers": ["blue"], "choices": [choice], "confidence": [confidence]}
        return found | answer | {"probabilities": [None]}

    teacher = Method(config=Config(max_calls=max_calls))
    kept, _, _ = distil(questions, teacher, out, 1, scripted(outcome), framings)
    return list(read_conversations(out / "conversations.jsonl")) if kept else []


@pytest.mark.parametrize(
    ("window", "places"),
    [
        ((0, 0, 900, 600), []),
        ((570, 0, 900, 330), ["top right"]),
        ((285, 135, 615, 465), ["centre"]),
        ((700, 450, 850, 600), ["bottom right", "bottom right"]),
        ((300, 520, 380, 600), ["bottom", "bottom left", "centre"]),
    ],
)
def test_a_verified_window_becomes_calls_that_close_in_on_it(window, places, questions, tmp_path):
    image, (x, y) = Image.new("RGB", (900, 600)), np.reshape(window, (2, 2)).mean(0).astype(int)
    image.paste("white", (x - 8, y - 8, x + 8, y + 8))
    image.save(tmp_path / "a.png")
    (kept,) = distilled(questions, tmp_path / "out", {"sign": window})
    assert re.findall("The sign is in the (.*) of image", "\n".join(kept.texts)) == places
    assert kept.texts[-1].endswith("<answer>B</answer>")
    assert (np.array(Image.open(kept.images[-1]))[..., 0] > 128).sum() == 16 * 16


@pytest.mark.parametrize("spot", [(450, 300), (640, 210), (880, 590)])
def test_each_framing_aims_at_where_the_target_lies_in_it(spot, questions, tmp_path):
    image, (x, y) = Image.new("RGB", (900, 600)), spot
    image.paste("white", (x - 8, y - 8, x + 8, y + 8))
    image.save(tmp_path / "a.png")
    window = build_square_box(spot, 300, (0, 0, 900, 600))
    whole, *framings = distilled(questions, tmp_path / "out", {"sign": window}, framings=24)
    assert len(framings) == 24
    assert "<answer>" in whole.texts[-1]
    aims = set()
    for each in framings:
        (pixels,) = (np.array(Image.open(path))[..., 0] > 128 for path in each.images)
        _, turn = each.texts
        x0, y0, x1, y1 = json.loads(re.search(r"\[.*\]", turn)[0])
        rows, columns = np.nonzero(pixels)
        # The tool pads a crop by a tenth of each side.
        assert x0 - 0.1 <= columns.mean() / pixels.shape[1] <= x1 + 0.1
        assert y0 - 0.1 <= rows.mean() / pixels.shape[0] <= y1 + 0.1
        aims.add((x0, y0))
    assert len(aims) > 2 or window[2:] == (900, 600)


SIGN, VAN = {"sign": (700, 450, 850, 600)}, {"van": (0, 0, 150, 150)}


@pytest.mark.parametrize(
    ("windows", "given", "calls"),
    [
        (SIGN, {"overview": (1, 0.95)}, [0]),
        (SIGN, {"overview": (1, 0.6)}, [2]),
        ({}, {"missing": ["sign"]}, []),
        ({}, {"missing": ["sign"], "overview": (1, 0.95)}, [0]),
        ({}, {}, [0]),
        (SIGN | VAN, {}, [4]),
        (SIGN | VAN, {"max_calls": 2}, [2]),
        (SIGN | VAN, {"max_calls": 1}, []),
    ],
)
def test_an_episode_has_no_call_only_where_the_overview_was_enough(
    windows, given, calls, questions, tmp_path
):
    kept = distilled(questions, tmp_path / "out", windows, **given)
    assert [len(each.images) - 1 for each in kept] == calls


def test_an_episode_with_no_call_has_no_framings(questions, tmp_path):
    assert len(distilled(questions, tmp_path / "out", SIGN, overview=(1, 0.95), framings=3)) == 1


@pytest.mark.parametrize(("evidence", "kept"), [((770, 520, 780, 530), 1), ((10, 10, 20, 20), 0)])
def test_a_lucky_answer_from_the_wrong_place_is_dropped(evidence, kept, questions, tmp_path):
    def labelled():
        return (replace(item, evidence=(evidence,)) for item in questions())

    assert len(distilled(labelled, tmp_path / "out", SIGN)) == kept


def test_distilling_from_a_model_resumes(questions, checkpoint, tmp_path, monkeypatch):
    """The tiny model is made to choose rightly, so that its overview is asked about too."""
    monkeypatch.setattr(LocalBackend, "score_choices", lambda _, prompts, __: [[0.01, 0.99]] * len(prompts))
    monkeypatch.setattr(LocalBackend, "score", lambda _, prompts, __: torch.ones(len(prompts)))
    teacher = Method(str(checkpoint("smolvlm")), mode="search", config=Config(depth=1))
    assert distil(questions, teacher, tmp_path / "out", 1, partial(evaluate, limit=1)) == (1, 1, 0)
    assert distil(questions, teacher, tmp_path / "out", 1, evaluate) == (3, 3, 0)
    assert [line["settings"]["depth"] for line in records(tmp_path / "out/overview.jsonl")] == [0] * 3
    assert [len(x["images"]) for x in records(tmp_path / "out/conversations.jsonl")] == [1] * 3


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([("human", "<image>?"), ("gpt", "x"), ("human", "<image>"), ("gpt", "y")], "1 images, and 2 places"),
        ([("human", "<image>?")], "end with the model"),
        ([("human", "<image>?"), ("robot", "x")], "one of the roles"),
    ],
)
def test_a_bad_conversation_is_named(turns, cause, tmp_path):
    save(tmp_path / "a.png", 8, 8)
    record = {"conversations": [{"from": role, "value": text} for role, text in turns], "images": ["a.png"]}
    (tmp_path / "sft.json").write_text(json.dumps([record], indent=1))
    with pytest.raises(InputError, match=f"entry 1: .*{cause}"):
        list(read_conversations(tmp_path / "sft.json"))
