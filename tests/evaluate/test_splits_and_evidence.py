"""The halves of a file benchmark, evidence boxes, and the metric of a file's open questions."""

import json
from dataclasses import replace

import pytest

from vabs_fast import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.readers import open_benchmark

TOTAL = {"image": "a.png", "question": "Total?", "answer": "9.50"}


@pytest.fixture
def read(tmp_path):
    def read(*records, **options):
        (path := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
        return list(open_benchmark("custom", str(path), **options)())

    return read


def test_the_halves_share_no_image_and_keep_their_ids(read):
    records = [TOTAL | {"image": f"{directory}/{n}.png"} for directory in "ab" for n in range(40)]
    tune, report = (read(*records, split=split) for split in ("tune", "report"))
    assert sorted(tune + report, key=lambda item: int(item.id)) == read(*records)
    assert {item.image.name for item in tune}.isdisjoint(item.image.name for item in report)
    assert 20 <= len(tune) <= 60


def test_an_images_half_is_the_same_in_every_release_and_reader(read, tmp_path):
    for name in "abcdef":
        (tmp_path / f"{name}.png").touch()
        (tmp_path / f"{name}.json").write_text(json.dumps({"question": "Which?", "options": ["x", "y"]}))
    vstar = open_benchmark("vstar", str(tmp_path), split="tune")()
    custom = read(*(TOTAL | {"image": f"{name}.png"} for name in "abcdef"), split="tune")
    assert [item.image.stem for item in vstar] == [item.image.stem for item in custom] == list("c")


def test_options_that_do_not_fit_are_refused(read, tmp_path):
    with pytest.raises(InputError, match="tune and report, not '4k'"):
        read(TOTAL, split="4k")
    with pytest.raises(InputError, match="unknown metric 'bleu'"):
        read(TOTAL, metric="bleu")
    with pytest.raises(InputError, match="--metric does not apply to vstar"):
        open_benchmark("vstar", str(tmp_path), metric="contains")


@pytest.mark.parametrize(
    ("written", "boxes"),
    [
        ([[1, 2, 3, 4], [5, 6, 7.5, 8]], ((1, 2, 3, 4), (5, 6, 7.5, 8))),
        ("[[1, 2, 3, 4]]", ((1, 2, 3, 4),)),
        ([1, 2, 3, 4], ((1, 2, 3, 4),)),
        ("see the last line", ()),
    ],
)
def test_evidence_is_read_and_changes_the_fingerprint(read, written, boxes):
    (item,) = read(TOTAL | {"evidence": written})
    assert item.evidence == boxes
    (unlabelled,) = read(TOTAL)
    assert (item.compute_fingerprint() != unlabelled.compute_fingerprint()) == bool(boxes)


@pytest.mark.parametrize(
    "written", [[[1, 2, 3]], [[5, 2, 3, 4]], [[1, 2, 3, "4"]], "[[1, 2", [[1, 2, 1e99, 4]]]
)
def test_malformed_evidence_is_refused_with_its_line(read, written):
    with pytest.raises(InputError, match="line 2: evidence must be"):
        read(TOTAL, TOTAL | {"evidence": written})


@pytest.mark.parametrize(
    ("crops", "mode", "hit"),
    [
        ({"total": (80, 0, 99, 50)}, "auto", True),
        ({"total": (16, 0, 80, 50)}, "auto", False),
        ({}, "auto", False),
        ({}, "direct", None),
    ],
)
def test_any_one_piece_of_evidence_makes_a_hit(crops, mode, hit):
    item = Item("1", b"", "?", evidence=((10, 10, 20, 20), (90, 10, 94, 20)))
    assert build_result_line(item, {"boxes": crops}, mode)["hit"] is hit
    assert build_result_line(replace(item, evidence=()), {"boxes": crops}, mode)["hit"] is None


def test_the_metric_option_is_for_open_questions_that_name_none(read):
    typed = TOTAL | {"question": "Total? (A) 9.50 (B) 3.00"}
    plain, named, choice = read(TOTAL, TOTAL | {"metric": "exact"}, typed, metric="contains")
    assert (plain.metric, named.metric) == ("contains", "exact")
    assert (choice.orders, choice.expected) == ((("9.50", "3.00"),), (0,))
    assert "single word or phrase" in replace(plain, image=b"").build_job(False).context
