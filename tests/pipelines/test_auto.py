"""The default mode, on a scripted model whose every answer is known."""

import json
import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted import PROFILE, AttentionBackend, ScriptedBackend, build_reasoner, contains_centre
from vabs_fast import Config, InputError, ModelError, request, trace_page
from vabs_fast.backends.base import View
from vabs_fast.media import read_image
from vabs_fast.scoring.calibration.profile import Profile

IMAGE = read_image(np.zeros((2000, 3000, 3), np.uint8))
QUESTION, OPTIONS = "What colour is the van?", ["red", "white"]


def build_square(x, y, side=80):
    return x, y, x + side, y + side


def ask(model, question=QUESTION, image=IMAGE, profile=PROFILE, **arguments):
    return build_reasoner(model, profile).ask(image, question, **{"options": OPTIONS} | arguments)


def join_texts(prompt):
    return " ".join(part for part in prompt.parts if isinstance(part, str))


@given(x=st.integers(0, 2920), y=st.integers(0, 1920))
def test_target_visible_in_the_overview_takes_two_views(x, y):
    model = AttentionBackend({"van": build_square(x, y)})
    result = ask(model)
    assert (result.answer, len(model.seen), result.missing) == ("white", 2, [])
    assert contains_centre(result.boxes["van"], build_square(x, y))
    assert result.confidence > 0.9


@given(x=st.integers(0, 2965), y=st.integers(0, 1965))
def test_target_invisible_in_the_overview_is_found_by_the_grid(x, y):
    result = ask(AttentionBackend({"van": build_square(x, y, 35)}))
    assert result.answer == "white"
    assert contains_centre(result.boxes["van"], build_square(x, y, 35))


@pytest.mark.parametrize("size", [(12000, 1000), (1000, 12000)])
def test_elongated_image_is_split_into_crops_of_bounded_aspect_ratio(size):
    model = AttentionBackend({"van": build_square(size[0] - 300, size[1] - 300, 60)})
    assert ask(model, image=np.zeros((size[1], size[0], 3), np.uint8)).answer == "white"
    assert all(0.4 < (x1 - x0) / (y1 - y0) < 2.5 for x0, y0, x1, y1 in model.seen)


@pytest.mark.parametrize("size", [(1, 1), (2, 3000), (40, 30)])
def test_tiny_image_takes_few_views(size):
    model = AttentionBackend({})
    assert ask(model, image=np.zeros((size[1], size[0], 3), np.uint8)).missing == ["van"]
    assert len(model.seen) < 60


def test_missing_target_has_no_box_and_falls_back_to_direct_inference():
    model = AttentionBackend({})
    result = ask(model)
    assert (result.boxes, result.found_in, result.missing) == ({}, {}, ["van"])
    views = [part for part in model.asked[-1].parts if isinstance(part, View)]
    assert views == [View.of(IMAGE, "native")._replace(reuses_overview=True)]
    assert result.confidence < 0.5
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["missing"] == ["van"]
    assert '"missing": ["van"]' in trace_page(result, IMAGE)


def test_without_a_fit_a_question_about_the_whole_image_equals_direct_inference():
    searched, direct = AttentionBackend({}), AttentionBackend({})
    result = ask(searched, "Describe this image.", options=None)
    ask(direct, "Describe this image.", options=None, mode="direct")
    assert (searched.seen, searched.asked, result.boxes, result.missing) == ([], direct.asked, {}, [])


def test_one_crops_yes_does_not_outweigh_its_parents_no():
    class FalsePositiveBackend(AttentionBackend):
        def score(self, prompts, rule):
            is_close = [max(prompt.parts[0].size) in range(400, 600) for prompt in prompts]
            return super().score(prompts, rule) + 9 * torch.tensor(is_close)

    model = FalsePositiveBackend({})
    assert ask(model, "Is there a van?").missing == ["van"]
    assert any(x1 - x0 in range(400, 600) for x0, _, x1, _ in model.seen)
    assert "found no van" in join_texts(model.asked[-1])
    model = AttentionBackend({"van": build_square(2000, 900, 35)})
    assert list(ask(model, "Is there a van?").boxes) == ["van"]
    assert "found no" not in join_texts(model.asked[-1])


def test_clear_no_stops_the_search_only_at_a_low_downscale_factor():
    small, large = AttentionBackend({}), AttentionBackend({})
    assert ask(small, "Is there a van?", np.zeros((480, 640, 3), np.uint8)).missing == ["van"]
    assert ask(large, "Is there a van?").missing == ["van"]
    assert len(small.seen) <= 2
    assert len(large.seen) > 7


def test_object_visible_only_in_a_crop_is_present_if_attention_agrees():
    class CropOnlyBackend(AttentionBackend):
        def score(self, prompts, rule):
            is_close = torch.tensor([max(prompt.parts[0].size) < 600 for prompt in prompts])
            return torch.where(is_close, super().score(prompts, rule), -1)

    assert ask(CropOnlyBackend({"van": build_square(2000, 900)}), "Is there a van?").missing == []
    assert ask(CropOnlyBackend({}), "Is there a van?").missing == ["van"]


@pytest.mark.parametrize("mode", ["auto", "search"])
def test_layout_note_names_only_verified_targets(mode):
    question = "Is the van left or right of the dog?"
    both = AttentionBackend({"van": build_square(2700, 900, 130), "dog": build_square(200, 900, 130)})
    assert ask(both, question, targets=["van", "dog"], mode=mode).missing == []
    assert "The van is on the right side of the dog." in join_texts(both.asked[-1])
    one = AttentionBackend({"van": build_square(2700, 900, 130)})
    result = ask(one, question, targets=["van", "dog"], mode=mode)
    assert (list(result.boxes), result.missing) == (["van"], ["dog"])
    assert "dog" not in join_texts(one.asked[-1]).replace(question, "")


def test_location_question_takes_one_crop_for_each_target():
    objects = {"van": build_square(2700, 900, 130), "dog": build_square(200, 900, 130)}
    ask(model := AttentionBackend(objects), "Is the van left or right of the dog?")
    assert len(model.seen) == 3


@pytest.mark.parametrize(
    ("backend_class", "profile"), [(AttentionBackend, PROFILE), (ScriptedBackend, Profile())]
)
def test_second_target_reuses_the_first_targets_crops(backend_class, profile):
    model = backend_class({"van": build_square(2800, 1800, 40), "dog": build_square(2400, 1750, 40)})
    result = ask(model, "Is the van left or right of the dog?", profile=profile)
    van, dog = ([n.state for n in result.trace if (n.target, n.depth) == (name, 1)] for name in model.things)
    assert sorted(dog) == sorted(van)
    assert all(contains_centre(result.boxes[name], box) for name, box in model.things.items())


@given(x=st.integers(0, 2965), y=st.integers(0, 1965))
def test_second_target_outside_the_shared_crops_is_found(x, y):
    model = AttentionBackend({"van": build_square(1400, 900, 130), "dog": build_square(x, y, 35)})
    assert contains_centre(
        ask(model, "Is the van left or right of the dog?").boxes["dog"], build_square(x, y, 35)
    )


class OrderBiasedBackend(AttentionBackend):
    """It slightly prefers white, and strongly prefers whichever option comes first."""

    def score_choices(self, prompts, words):
        (prompt,) = prompts
        self.asked.append(prompt)
        if list(words) != ["A", "B"]:
            return [[0.7 if word == "white" else 0.3 for word in words]]
        return [[0.9, 0.1] if "A. white" in prompt.parts[-1] else [0.7, 0.3]]


@pytest.mark.parametrize("other", ["red", "dark red"])
def test_the_order_of_the_options_does_not_decide_the_answer(other):
    objects = {"van": build_square(2000, 900)}
    first, last = (
        ask(OrderBiasedBackend(objects), options=order) for order in (["white", other], [other, "white"])
    )
    assert (first.answer, last.answer) == ("white", "white")
    assert first.probabilities == pytest.approx(last.probabilities[::-1])
    assert sum(first.probabilities) == pytest.approx(1)
    assert ask(OrderBiasedBackend(objects), options=[other, "white"], mode="direct").answer == other


def test_option_that_refers_to_others_keeps_its_index():
    model = OrderBiasedBackend({"van": build_square(2000, 900)})
    ask(model, options=["white", "None of the above"])
    assert all("B. None of the above" in join_texts(prompt) for prompt in model.asked)


@pytest.mark.parametrize(
    "written",
    ["[880, 820, 920, 860]", "(880,820),(920,860)", "[0.88, 0.82, 0.92, 0.86]", "[440, 410, 460, 430]"],
)
def test_without_attention_the_generated_box_is_scored_first_in_any_scale(written):
    model = ScriptedBackend({"van": build_square(2640, 1640, 120)}, writes=written)
    result = ask(model, profile=Profile())
    pointed = [node for node in result.trace if node.depth == 1 and node.path[-1].startswith("box")]
    assert any(
        contains_centre(node.state, model.things["van"]) and node.state in model.seen[:3] for node in pointed
    )
    assert result.answer == "white"
    assert max(model.batches) == 4


def test_with_no_calibration_two_scales_that_agree_end_the_search():
    found, absent = ScriptedBackend({"van": build_square(2640, 1640, 120)}), ScriptedBackend({})
    for model in (found, absent):
        ask(model, profile=Profile())
    assert len(found.seen) <= 13 < len(absent.seen)


def test_model_without_grounding_falls_back_to_the_grid():
    result = ask(
        ScriptedBackend({"van": build_square(2640, 1640, 60)}, writes="I cannot."), profile=Profile()
    )
    assert result.answer == "white"


def test_the_trace_follows_the_papers_weights_and_is_streamed():
    streamed = []
    result = ask(AttentionBackend({"van": build_square(2000, 900, 35)}), on_level=streamed.extend)
    assert sorted(node.state for node in streamed) == sorted(node.state for node in result.trace)
    assert [node for node in result.trace if node.rank == 0][-1].state == result.boxes["van"]
    for node in (node for node in result.trace if node.depth):
        assert node.prior_weight == pytest.approx(1 / (1 + np.exp(2 * (node.entropy - 0.5))), abs=1e-5)
        assert node.score == pytest.approx(
            node.prior_weight * node.prior + node.observer_weight * node.observation
        )


@pytest.mark.parametrize(("limit", "length", "truncated"), [(128, 44, False), (30, 30, True), (3, 3, True)])
def test_open_answer_is_streamed_once_up_to_max_new_tokens(limit, length, truncated):
    streamed = []
    model = AttentionBackend({"van": build_square(2000, 900)}, writes="x" * 40)
    result = ask(model, options=None, config=Config(max_new_tokens=limit), on_text=streamed.append)
    assert (streamed, result.answer_tokens, result.truncated) == ([result.answer], length, truncated)
    assert result.answer == ("4721" + "x" * 40)[:length]


def test_of_several_images_the_box_is_in_the_right_one():
    images = [np.zeros((900, 900, 3), np.uint8), IMAGE]
    result = ask(AttentionBackend({"van": build_square(2000, 900)}), image=images)
    assert (result.answer, result.found_in, result.image_size) == ("white", {"van": 1}, (3000, 2000))


@pytest.mark.parametrize(
    "settings",
    [{"view_tokens": 320}, {"temperature": 0.7}, {"beam_width": 1}, {"mu": 1}, {"depth": 1}],
    ids=str,
)
def test_a_changed_setting_leaves_auto_as_it_is(settings):
    model = AttentionBackend({"van": build_square(2000, 900)})
    assert (ask(model, config=Config(**settings)).mode, len(model.seen)) == ("auto", 2)


@pytest.mark.parametrize("config", ["paper", "eager", Config(delta=1.84)])
def test_beam_setting_selects_search_mode_with_a_warning(config, caplog):
    request._warn_of_mode_change.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert ask(AttentionBackend({}), targets="van", config=config).mode == "search"
    assert "full search" in caplog.text


def test_nan_score_raises_model_error():
    model = AttentionBackend({})
    model.score = lambda prompts, _: torch.full((len(prompts),), torch.nan)
    with pytest.raises(ModelError, match="NaN"):
        ask(model)


def test_borrowed_policy_confirms_the_overview_with_a_crop_at_low_effort():
    model = AttentionBackend({"van": build_square(900, 600, 400)})
    assert ask(model, effort="low").answer == "white"
    assert len(model.seen) == 2


def test_effort_orders_the_work_on_an_absent_target():
    models = {effort: AttentionBackend({}) for effort in ("low", "medium", "high")}
    for effort, model in models.items():
        assert ask(model, effort=effort).stop_reason == "exhausted"
    assert len(models["low"].seen) < len(models["medium"].seen) <= len(models["high"].seen)
    assert ask(AttentionBackend({}), mode="direct").stop_reason is None


@pytest.mark.parametrize(
    "question", [QUESTION, "Is there a van?", "How many vans are there?", "Describe this."]
)
@pytest.mark.parametrize("image", [IMAGE, [IMAGE] * 9], ids=["one", "many"])
def test_spent_budget_still_gives_an_answer_from_overviews(question, image):
    model = AttentionBackend({"van": build_square(2000, 900, 35)}, writes=" and so on")
    result = ask(model, question, image, options=None, latency_budget=0)
    assert (result.answer[:2], result.mode, result.stop_reason) == ("10", "auto", "latency_budget")
    views = {part for prompt in model.asked for part in prompt.parts if isinstance(part, View)}
    assert views == {View.of(IMAGE)}


def test_ample_budget_changes_nothing():
    plain, budgeted = (
        ask(AttentionBackend({"van": build_square(2000, 900, 35)}), latency_budget=seconds)
        for seconds in (None, 1e6)
    )
    assert (plain.trace, plain.confidence, plain.stop_reason) == (
        budgeted.trace,
        budgeted.confidence,
        "confident",
    )


@pytest.mark.parametrize(
    "arguments", [{"effort": "max"}, {"latency_budget": -1}, {"latency_budget": 1, "mode": "direct"}], ids=str
)
def test_invalid_effort_or_budget_is_rejected(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        ask(AttentionBackend({}), **arguments)
