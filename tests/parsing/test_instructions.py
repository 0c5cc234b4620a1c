"""A prompt that quotes a lettered question is multiple-choice only if it requests no more than a letter."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.disc_clips import DiscBackend, build_footage, build_visit
from tests.support.red_discs import RedAttentionBackend, draw_disc_scene
from tests.support.scripted import build_generation, build_reasoner
from vabs_fast.backends.base import View
from vabs_fast.parsing.question import parse_multiple_choice, parse_question

QUESTIONS = [
    "What colour is the van?\n(A) red\n(B) white",
    "What colour is the van? (A) red (B) white",
    "Question: What colour is the van?\nOptions:\nA. red\nB. white",
    "The van is\nA. red\nB. white",
    "What colour is the van (A) red (B) white",
    "Is the van (A) red or (B) white?",
]
# Each of these is a request both before and after the question.
REQUESTS = [
    "Answer Yes or No.",
    "Reply in JSON.",
    "Explain your reasoning.",
    "Which objects should I look for?",
    "Put the answer in <answer> tags.",
    "Answer with the option's letter inside <answer></answer>.",
    "Give reasons.",
    "Think step by step.",
    "Give your final answer in \\boxed{}.",
    "Answer with the letter, and explain why.",
    "Select the best answer and justify it.",
    "Select all that apply.",
    "Answer with a single word or phrase.",
    "Answer in French.",
    "Please translate this into German.",
    "Do not answer the question yet.",
    "Identify the objects that the question mentions.",
    "Your task is to rate the difficulty from 1 to 5.",
    "Your response must be a number from 0 to 1.",
    "Is this crop enough to answer the question?",
    "请解释你的理由。",
    "Read out the number plate.",
    "Write down the digits.",
    "Note the plate number too.",
    "Also count the wheels.",
    "Use bullet points.",
]
TRAILING_REQUESTS = [
    "Is the top left the most promising region?",
    "Draw a box around the van.",
    "Select the region to zoom into.",
    "Pick one, then count the wheels.",
    "Respond with the text of the option.",
    "How sure are you",
    "Why?",
    "Read the number plate.",
    "I want to know why.",
    "Answer with the letter and a confidence score.",
    "Answer with the letter in square brackets.",
    "Use JSON.",
    "Erkläre deine Antwort.",
    "Objects:",
    'Target: "van"\n\nCan you clearly see the "van" in this image?\n\nAnswer Yes or No.',
]
CHOICE_INSTRUCTIONS = [
    "",
    "Answer with the option's letter from the given choices directly.",
    "Answer with the option letter only.",
    "Answer the question with A, B, C, or D.",
    "Select the best answer to the multiple-choice question based on the video and the subtitles. "
    "Respond with only the letter (A, B, C, or D) of the correct option.",
    "Please select the correct answer from the options above.",
    "Please answer directly with only the letter of the correct option and nothing else.",
    "Look closely before answering.",
    "If unsure, make your best guess.",
    "Only give the best option.",
    "Read the question and the passage carefully.",
    "Answer with the letter. Do not explain your reasoning.",
    "Return only your final answer with no explanation.",
    "Hint: Please answer the question and provide the correct option letter, e.g., A, B, C, D, at the end.",
    "Look at the image carefully, and answer briefly.",
    "请直接回答选项字母。",
]


@pytest.mark.parametrize("request_text", REQUESTS + TRAILING_REQUESTS)
def test_request_after_question_keeps_prompt_open(request_text):
    for prompt in (f"{question}\n{request_text}" for question in QUESTIONS):
        assert parse_question(prompt) == (prompt, (), "")


@pytest.mark.parametrize("request_text", REQUESTS)
@pytest.mark.parametrize("template", ["{request}\n{question}", "{question}. {request}"])
def test_request_before_question_or_on_its_line_keeps_prompt_open(template, request_text):
    for prompt in (template.format(request=request_text, question=question) for question in QUESTIONS):
        assert parse_question(prompt) == (prompt, (), "")


@pytest.mark.parametrize(
    "prompt",
    [
        "Which? (A) red (B) white Answer Yes or No",
        "Which? (A) red (B) white explain your reasoning",
        "Which? (A) red (B) white, and explain why",
        "Which? (A) red (B) white - reply in JSON",
        "Which? (A) red (B) white (explain your choice)",
        "Which? (A) red (B) white; give a box too",
        "Which? (A) red (B) white, and give its position",
        "Which? (A) red (B) white, also count the wheels",
        "Which? (A) red (B) white. Locate the driver.",
        "In JSON, what colour is the van? (A) red (B) white",
        "In one sentence, is the van (A) red or (B) white?",
        "In JSON what colour is the van? (A) red (B) white",
        "Using YAML, what colour is the van? (A) red (B) white",
        "In two sentences: What colour is the van? (A) red (B) white",
        "What colour is the van (in one word)? (A) red (B) white",
        "Which? (A) red (B) white; give coordinates",
        "Which? (A) red (B) white, plus a bounding box",
        "Which? (A) red (B) white Read out the plate",
        "In French, what colour is the van?\nA. red\nB. white",
        "Step by step, what colour is the van (A) red (B) white",
        "What colour is the van, as a JSON object? (A) red (B) white",
        "What colour is the van, and why? (A) red (B) white",
        "Can you explain what colour the van is? (A) red (B) white",
        "Translate into French: What colour is it? (A) red (B) white",
        'Make this harder: "What colour is it? (A) red (B) white"',
        "Is the top left promising? Question: What colour is the van? (A) red (B) white",
    ],
)
def test_request_without_sentence_boundary_keeps_prompt_open(prompt):
    assert parse_question(prompt) == (prompt, (), "")


@pytest.mark.parametrize("instruction", CHOICE_INSTRUCTIONS)
def test_choice_instruction_keeps_options(instruction):
    for question in QUESTIONS[:3]:
        assert parse_question(f"{question}\n{instruction}").options == ("red", "white")
        assert parse_question(f"{instruction}\n{question}").options == ("red", "white")


@pytest.mark.parametrize(
    "prompt",
    [
        "Which?\nA. red\nB. white\nThe best answer is:",
        "Which?\nA. red\nB. white\nAnswer:",
        "Which?\nA. red\nB. white\nHint: the van is on the left.",
        "Which explanation fits?\nA. To list the prices\nB. To explain the result",
        "Which format is this? (A) XML (B) JSON",
        "Is it open? (A) Yes (B) No",
        "In the table, which list is longer? (A) left (B) right",
        "In 2019, why did sales fall? (A) price (B) weather",
        "Which word is in French? (A) chat (B) cat",
        "Which is the question and the explanation? (A) top (B) bottom",
        "What should he do? (A) Wait (B) Turn left and cross the road",
        "Rate of change is highest in which year? (A) 1990 (B) 2000",
        "Tom also has a van. It is old, too. What colour is it? (A) red (B) white",
        "Where is it? (A) Paris (B) St. Louis",
        "What does it ask?\nA. Stop, and list the goods\nB. Go, and describe the goods",
        "Can you see the van? What colour is it? (A) red (B) white",
        "Read the passage. Mix the paint. Tom holds a brush. What colour is it?\nA. red\nB. white",
        'What follows "STOP" on the sign? (A) "HERE" (B) "NOW"',
        'Which is the 5" nail? (A) the 2" one (B) the other',
    ],
)
def test_context_and_option_text_are_not_requests(prompt):
    assert len(parse_question(prompt).options) == 2


@given(
    st.sampled_from(QUESTIONS),
    st.lists(st.sampled_from(CHOICE_INSTRUCTIONS), max_size=2),
    st.sampled_from(REQUESTS),
    st.randoms(),
)
def test_choice_instructions_do_not_hide_request(question, instructions, request_text, rng):
    lines = [question, request_text, *instructions]
    rng.shuffle(lines)
    assert parse_question("\n".join(lines)).options == ()


def test_explicit_options_and_benchmark_parser_override_request():
    prompt = f"{QUESTIONS[0]}\nExplain your reasoning."
    assert parse_multiple_choice(prompt).options == ("red", "white")
    assert parse_question(prompt, ["red", "white"]).options == ("red", "white")


def assert_prompt_reaches_model(model, media, prompt, mode):
    """Return the result, and the parts of the prompt that produced it."""
    prompts = []

    def generate_reply(model_prompt, params):
        prompts.append(model_prompt)
        return build_generation(["disc"] if model_prompt.reply_prefix else ['{"a":', " 1}"], params=params)

    model.generate_reply = generate_reply
    result = build_reasoner(model).ask(media, prompt, mode=mode)
    assert (result.answer, result.question, result.choice) == ('{"a": 1}', prompt, None)
    assert prompts[-1].parts[-1].endswith(prompt)
    return result, prompts[-1].parts


@pytest.mark.parametrize("mode", ["direct", "auto", "search"])
def test_open_prompt_reaches_model_as_written(mode):
    prompt = "What is on the disc?\n(A) a 2\n(B) a 5\nAnswer with the letter, in JSON."
    image = draw_disc_scene((900, 600, 980, 680))
    result, parts = assert_prompt_reaches_model(RedAttentionBackend(), image, prompt, mode)
    assert (parts[-1], list(result.boxes)) == (prompt, [] if mode == "direct" else ["disc"])
    boxes = [part.box for part in parts if isinstance(part, View)]
    assert boxes[0] == (0, 0, *image.size)
    assert mode == "auto" or boxes[1:] == list(result.boxes.values())


def test_count_does_not_replace_reply_to_open_prompt():
    prompt = "How many discs are there? (A) 1 (B) 2\nReply in JSON."
    _, parts = assert_prompt_reaches_model(
        RedAttentionBackend(), draw_disc_scene((900, 600, 950, 650)), prompt, "auto"
    )
    assert parts[-1] == f"A close search counted 1.\n{prompt}"


def test_spans_do_not_replace_reply_to_open_prompt():
    prompt = "When does the red disc appear? (A) 2 s (B) 9 s\nReply in JSON."
    clip = build_footage([build_visit("red", 2, 6)], 10).draw()
    _, parts = assert_prompt_reaches_model(DiscBackend(), clip, prompt, "auto")
    assert parts[-1].startswith("The red disc is on screen from")
