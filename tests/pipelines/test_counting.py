import pytest

from tests.support.red_discs import RedAttentionBackend, draw_disc_scene
from tests.support.scenes import photo
from tests.support.scripted import build_generation, build_reasoner
from vabs_fast.evaluate.generators.counts import make_counts
from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.media.geometry import get_intersection_area
from vabs_fast.pipelines.detection.counting import parse_counted_object
from vabs_fast.scoring.confidence import UNVERIFIED_FACTOR

DISCS = [(200 + 300 * n, 150 + 200 * n, 250 + 300 * n, 200 + 200 * n) for n in range(5)]
QUESTION = "How many discs are there?"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How many lanterns are there?", "lantern"),
        ("How many red cars can you see in this photo? Answer with a number.", "red car"),
        ("In the picture, how many people are visible?", "person"),
        ("Count the wine glasses.", "wine glass"),
        ("What is the total number of cherries in the image?", "cherry"),
        ("How many cars are on the left?", None),
        ("How many people are wearing hats?", None),
        ("How many legs does the table have?", None),
        ("How many different birds are there?", None),
        ("How many cats and dogs are there?", None),
        ("What is the number of the bus?", None),
        ("Ignore the boats. How many birds are there?", None),
        ("What colour is the van?", None),
    ],
)
def test_only_unconditional_count_is_parsed(question, expected):
    assert parse_counted_object(question) == expected


def test_small_objects_are_counted_and_boxed():
    reasoner, image, streamed = build_reasoner(RedAttentionBackend()), draw_disc_scene(*DISCS), []
    result = reasoner.ask(image, QUESTION, on_text=streamed.append)
    assert (result.answer, streamed, list(result.boxes)) == ("5", ["5"], [f"disc {n}" for n in range(1, 6)])
    assert reasoner.ask(image, QUESTION, options=["Five.", "four", "15"]).choice == 0


@pytest.mark.parametrize(
    ("image", "mode"),
    [
        (draw_disc_scene(*DISCS), "direct"),
        (draw_disc_scene(), "auto"),
        (draw_disc_scene((300, 200, 1100, 1000)), "auto"),
        (draw_disc_scene((10, 10, 50, 50), size=(640, 480)), "auto"),
    ],
    ids=["direct", "none found", "large objects", "small picture"],
)
def test_other_counts_use_direct_inference(image, mode):
    assert build_reasoner(RedAttentionBackend()).ask(image, QUESTION, mode=mode).answer == "10"


@pytest.mark.parametrize(
    ("tokens", "expected"), [(["How", " many", " discs", " are", " there"], 0), (["3"], UNVERIFIED_FACTOR)]
)
def test_confidence_without_matches_is_proportional_to_answer_probability(tokens, expected):
    """A reply that only repeats the question has probability 0."""
    model = RedAttentionBackend()
    model.generate_reply = lambda *_: build_generation(tokens)
    result = build_reasoner(model).ask(draw_disc_scene(), QUESTION)
    assert (result.missing, result.confidence) == (["disc"], expected)


def test_confidence_is_zero_for_option_with_zero_probability():
    """No option equals the count, so the model chooses."""
    model = RedAttentionBackend()
    model.score_choices = lambda *_: [[0.0, 0.0]]
    result = build_reasoner(model).ask(draw_disc_scene(*DISCS), QUESTION, options=["under 3", "over 3"])
    assert (len(result.boxes), result.confidence) == (5, 0)


def test_generated_scenes_have_every_count_and_no_overlap(tmp_path):
    photo(60, 40).save(tmp_path / "a.png")
    items = list(make_counts(tmp_path, None, Seeds(items=12)))
    assert sorted(int(item.expected[0]) for item in items) == list(range(1, 13))
    for item in items:
        placed = item.image.objects
        counted = [each.box for each in placed if each.sprite.name == parse_counted_object(item.question)]
        assert counted == list(item.boxes)
        assert len(counted) == int(item.expected[0]) < len(placed)
        assert not any(get_intersection_area(a.box, b.box) for n, a in enumerate(placed) for b in placed[:n])
