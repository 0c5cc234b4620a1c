"""The prompt templates of the thinker, the observer and multiple-choice answers."""

from collections.abc import Sequence

from vabs_fast.backends.base import Prompt, ScoringRule, View
from vabs_fast.config import Config
from vabs_fast.parsing.question import LETTERS, Question


def format_region_question(subject: str, region: str) -> str:
    return f"Is {subject} in the {region} part of this image? Answer Yes or No."


def format_presence_question(subject: str) -> str:
    return f"Is {subject} in this image? Answer Yes or No."


def build_choice_prompt(parts: Sequence[str | View], question: Question, preface: str = "") -> Prompt:
    choices = "".join(
        f"{letter}. {option}\n" for letter, option in zip(LETTERS, question.options, strict=False)
    )
    return Prompt(
        (*parts, f"{preface}Question: {question.text}\nChoices:\n{choices}Answer with the letter."), "Answer:"
    )


def prepend_note(question: Question, note: str) -> Question:
    """Insert `note`, a fact that a search established, before the caller's context."""
    return question._replace(context="\n".join(filter(None, (note, question.context))))


def get_scoring_rule(config: Config) -> ScoringRule:
    return ScoringRule(config.evidence, config.positive_words, config.negative_words)
