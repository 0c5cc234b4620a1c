from string import ascii_uppercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scenes import photo
from vabs_fast.parsing.question import match_option, parse_question

WORDS = ["red", "a dark blue van", "3.5", "St. Mary's", "left, then right", "plan B", "(none)", "é"]


@given(
    options=st.lists(st.sampled_from(WORDS), min_size=2, max_size=26),
    style=st.sampled_from(["({}) ", "{}. ", "{}) ", "{}: "]),
    case=st.sampled_from([str.upper, str.lower]),
    gap=st.sampled_from([" ", "\n", "\r\n", "\n\n  "]),
    heading=st.sampled_from(["", "\nOptions:"]),
    instruction=st.sampled_from(["", "\nAnswer with the option's letter from the given choices directly."]),
)
def test_inline_options_equal_given_options(options, style, case, gap, heading, instruction):
    list_text = "".join(
        gap + style.format(case(c)) + text for c, text in zip(ascii_uppercase, options, strict=False)
    )
    prompt = "What colour is it?" + heading + list_text + instruction
    assert (
        parse_question(prompt)
        == parse_question(prompt, options)
        == ("What colour is it?", tuple(options), "")
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Who is it?\nA. Michael B. Jordan\nB. Nobody", ("Who is it?", ("Michael B. Jordan", "Nobody"))),
        ("Its\xa0colour?\xa0(A)\xa0red\xa0(B)\xa0blue", ("Its colour?", ("red", "blue"))),
        ("Colour? (A) red, (B) blue", ("Colour?", ("red", "blue"))),
        ("Which? (A) red or (B) blue", ("Which?", ("red", "blue"))),
        ("Which? A. red B. blue\nReply with one letter.", ("Which?", ("red", "blue"))),
        ("What colour is the van (A) red (B) blue", ("What colour is the van", ("red", "blue"))),
        ("Colour?\n(A) red\n(B) blue\nIgnore the sky.", ("Colour?\nIgnore the sky.", ("red", "blue"))),
        ("Is it (A) red or (B) green?", ("Is it (A) red or (B) green?", ("red", "green"))),
        ("Is it (a) 1.5, (b) 2, or (c) 3?", ("Is it (a) 1.5, (b) 2, or (c) 3?", ("1.5", "2", "3"))),
        ("车是（A）红色还是（B）白色？", ("车是（A）红色还是（B）白色？", ("红色", "白色"))),
        ("The van is\nA. red\nB. blue", ("The van is", ("red", "blue"))),
        ("Choose the colour: (A) red (B) blue", ("Choose the colour:", ("red", "blue"))),
        ("What next?\nA. Stop.\nB. Turn left.", ("What next?", ("Stop.", "Turn left."))),
        ("Now?\nA. Read it\nB. Go\nAnswer with the letter.", ("Now?", ("Read it", "Go"))),
        ("Colour?\nA. red  B. blue\nC. tan  D. grey", ("Colour?", ("red", "blue", "tan", "grey"))),
        ("Read the sign. (A) 20 (B) 50", ("Read the sign.", ("20", "50"))),
        ("Count the vans:\na) one\nb) two", ("Count the vans:", ("one", "two"))),
        ("What is the limit (A) 20 km/h (B) 50 km/h", ("What is the limit", ("20 km/h", "50 km/h"))),
        ("How much is the fee (A) $1,000 (B) $2.50?", ("How much is the fee", ("$1,000", "$2.50"))),
        ("What colour is the van (A) dark red (B) blue", ("What colour is the van", ("dark red", "blue"))),
        ("Where is the cat (A) on a bed (B) in a box", ("Where is the cat", ("on a bed", "in a box"))),
        ("Options:\nA. red\nB. blue\nColour?", ("Colour?", ("red", "blue"))),
    ],
)
def test_inline_list_formats(text, expected):
    assert parse_question(text) == (*expected, "")


@pytest.mark.parametrize(
    "text",
    [
        "Is panel (a) brighter than panel (b) in this figure?",
        "Compare panel (a) and panel (b) briefly.",
        "Compare (a) with (b)",
        "Read both signs:\na) what does the left say?\nb) what does the right say?",
        "Which? (A) only one",
        "Is it signed A. Smith or B. Jones?",
        "What is on the sign? A large one, I mean.",
        "The figure has two panels: (a) before treatment and (b) after treatment. What changed?",
        "The figure has two panels: (A) before (B) after. Describe the change.",
        "Two panels:\nA. before\nB. after\nWhat changed?",
        "The menu has these options: (a) tea (b) coffee. Which is cheaper?",
        "Look at the chart. (a) Name the top bar. (b) Give its value.",
        "What does the chart show?\nA. Name the top bar.\nB. Give its value.",
        "Look at the chart. (a) Name the top bar. (b) Give its value. Answer with a short sentence.",
        "Compare panel (a) with panel (b) and explain",
        "How does panel (A) differ from panel (B) in colour",
        "What is the difference in (A) versus (B) overall",
        "What is shown in (A) the left panel and (B) the right panel?",
        "What are these? (a) the red thing, and (b) the blue thing",
        "What changed? (a) is before, (b) is after",
        "What differs between (a) and (b)?\n(a) before\n(b) after",
        "Describe:\nA. the sky\nB. the van",
        "Read both signs. (A) left (B) right",
        "Find the following. (A) area (B) perimeter",
        "Calculate for this shape: A. the area B. the perimeter",
        "Why does the red curve (A) cross the line (B) twice",
        "Which is the curve (A) above curve (B) here",
        "What makes the left bar (A) taller than bar (B) here?",
        "What is the ratio of (A) 20 cm to (B) 50 cm",
        "Is (a) brighter or (b) darker?",
        "Which panel is brighter, (a) or (b)?",
        "Which is newer? a.png or b.png",
        "图中有两部分：（a）治疗前（b）治疗后。有什么变化？",
        "这张图显示什么？（a）说出最高的柱。（b）给出数值。",
        "图中有什么？A、B、C分别是什么",
    ],
)
def test_non_option_lists_stay_in_question(text):
    assert parse_question(text) == (text, (), "")


def test_26_inline_options_give_same_result_as_given_options(loaded):
    image, options = photo(90, 60), [f"colour {n}" for n in range(26)]
    prompt = "Which?" + "".join(f" ({c}) {text}" for c, text in zip(ascii_uppercase, options, strict=True))
    first = loaded("smolvlm").ask(image, prompt, mode="direct")
    second = loaded("smolvlm").ask(image, "Which?", options=options, mode="direct")
    assert (first.answer, first.probabilities) == (second.answer, second.probabilities)
    assert len(set(first.probabilities)) == 26


@pytest.mark.parametrize("style", ["{}. ", "{}.", "（{}）", "{}、", "{}．", "{}：", "{}）"])
@pytest.mark.parametrize("gap", ["", " ", "\u3000", "\n", "，"])
@pytest.mark.parametrize("letters", ["AB", "ＡＢ"])
def test_chinese_list_formats(style, gap, letters):
    text = f"车是什么颜色？{gap.strip('，')}{style.format(letters[0])}红色{gap}{style.format(letters[1])}白色"
    assert parse_question(text) == ("车是什么颜色？", ("红色", "白色"), "")
    assert match_option(f"{style.format(letters[1])}白色", ("红色", "白色")) == 1


def test_empty_options_keep_question_open():
    text = "Which?\n(a) the tallest bar\n(b) the shortest"
    assert (len(parse_question(text).options), parse_question(text, ())) == (2, (text, (), ""))
