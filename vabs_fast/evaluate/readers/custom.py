"""A user's own questions, in a CSV, JSONL or Excel file."""

import json
import math
import re
from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import Any

from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.metrics import check_metric, parse_last_number, parse_letters
from vabs_fast.evaluate.question_files import WORKBOOK_SUFFIXES, read_question_records
from vabs_fast.evaluate.readers.adatooler import convert_to_custom, is_rl_record
from vabs_fast.evaluate.readers.evidence import parse_evidence
from vabs_fast.evaluate.readers.labels import (
    check_not_an_index,
    check_targets,
    find_option_index,
    is_blank,
    parse_letter_index,
)
from vabs_fast.evaluate.records import Unreadable, locate_errors, normalize_column_name
from vabs_fast.media import is_video
from vabs_fast.parsing.options import find_lettered_list, normalize_width
from vabs_fast.parsing.question import LETTERS, Question, parse_question
from vabs_fast.utils.filesystem import resolve_unicode_path

_NO_ANSWER = ("NaN", "nan", "#N/A")  # pandas and spreadsheets print a missing value in these ways.
_GRADING = {
    *("answer", "answers", "label", "solution", "target"),
    *("metric", "problem_type", "benefit", "delta_s", "evidence"),
}
_COLUMN_ALIASES = {
    "choices": "options",
    "label": "answer",
    "target": "targets",
    "problem_id": "id",
    "delta_s": "benefit",
}


def read_custom(path: Path, open_metric: str = "exact", is_graded: bool = True) -> Iterator[Item]:
    """If the items are not graded, the columns that only grading reads may hold anything."""
    if path.is_dir():
        path = _find_only_table(path)
    for number, (location, record) in enumerate(read_question_records(path), 1):
        with locate_errors(location):
            if not is_graded and not is_rl_record(record):
                record = {
                    name: cell for name, cell in record.items() if normalize_column_name(name) not in _GRADING
                }
            named = _read_columns(record)
            item = _build_item(named, number, path.parent)
            is_open, names_metric = not item.orders[0], "metric" in named or "problem_type" in named
            if is_open and not names_metric and item.metric != open_metric:
                item = _build_item(named | {"metric": open_metric}, number, path.parent)
            check_targets(item)
        yield item


def _find_only_table(directory: Path) -> Path:
    # Excel keeps a lock file, ~$name.xlsx, beside a workbook that is open.
    files = [file for file in sorted(directory.iterdir()) if not file.name.startswith("~$")]
    tables = [file for file in files if file.suffix.lower() in (".jsonl", ".csv", ".tsv")]
    tables = tables or [file for file in files if file.suffix.lower() in WORKBOOK_SUFFIXES]
    if len(tables) != 1:
        raise InputError(
            f"{directory} holds {len(tables)} CSV, JSONL or .xlsx files: name the one with the questions"
        )
    return tables[0]


def _read_columns(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the cells that are not blank. A column with an alias appears under both of its names."""
    cells = {normalize_column_name(name): value for name, value in record.items()}
    given = {name: value for name, value in cells.items() if not is_blank(value)}
    if "target" in given and not cells.keys() & {"answer", "answers", "label", "solution"}:
        raise ValueError(
            "the column 'target' could hold the right answer, which the model must not see, or the object "
            "to zoom on: rename it to answer or to targets"
        )
    return {_COLUMN_ALIASES.get(name, name): value for name, value in given.items()} | given


def _build_item(record: dict[str, Any], number: int, directory: Path) -> Item:
    is_published = is_rl_record(record)
    record = convert_to_custom(record) if is_published else record
    metric = normalize_column_name(_parse_text(record.get("metric", "exact")))
    check_metric(metric)
    text, listed = (
        _parse_text(record["question"]),
        _parse_list(record.get("options")) or _read_option_columns(record),
    )
    # Under any other metric, a typed (a) and (b) are the question's parts.
    may_be_typed = not listed and metric in ("exact", "letters")
    answers = _read_answers(record)
    question = (
        _parse_inline_question(text, answers)
        if may_be_typed
        else parse_question(text, _strip_letters(listed))
    )
    answers = _remove_pandas_artefacts(answers, question.options, metric)
    expected: tuple[int | str, ...] = tuple(answers[:1])
    if question.options and answers:
        letters = parse_letters(", ".join(answers)) if metric == "letters" else set()
        if not letters <= set(LETTERS[: len(question.options)]):
            letters = set()
        if metric == "letters" and (len(letters) > 1 or not is_published):
            question, expected = _convert_to_open_question(question), (", ".join(sorted(letters)),)
        elif len(answers) > 1:
            raise ValueError("it has several right options: give it the metric letters")
        elif letters:
            expected = (LETTERS.index(letters.pop()),)
        else:
            # Data sets give an option's position as a JSON number, or in a column called label.
            if "label" in record or isinstance(record.get("answer"), int | float):
                check_not_an_index(answers[0], question.options)
            expected = (find_option_index(answers[0], question.options, listed),)
    if expected and not _is_gradable(metric, expected[0]):
        raise ValueError(f"the {metric} metric cannot grade against the answer {answers[0]!r}")
    return Item(
        id=_parse_text(record.get("id", number)),
        image=_read_paths(record, directory),
        question=question.text,
        orders=(question.options,),
        expected=expected,
        category=_parse_text(record.get("category", "")),
        targets=tuple(_parse_list(record.get("targets"))),
        metric="exact" if question.options else metric,
        benefit=_parse_benefit(record["benefit"]) if "benefit" in record else None,
        alternatives=() if metric == "letters" else tuple(answers[1:]),
        evidence=parse_evidence(record.get("evidence")),
    )


def _parse_inline_question(text: str, answers: list[str]) -> Question:
    """A list that might be a task's parts is its options after all, if the answer is one of its letters."""
    typed = find_lettered_list(text) if answers else None
    is_lettered = typed and parse_letter_index(answers[0], len(typed.entries)) is not None
    # A question mark in the last entry means that the question itself follows the list.
    if typed and is_lettered and "?" not in normalize_width(typed.entries[-1]):
        return Question(typed.question, typed.entries)
    return parse_question(text)


def _read_paths(record: dict[str, Any], directory: Path) -> Path | tuple[Path, ...]:
    """Reads the media paths from one column, or from the columns image 1, image 2 and so on."""
    numbered = {int(m[1]): v for name, v in record.items() if (m := re.fullmatch(r"image_?(\d+)", name))}
    cells = [record[name] for name in ("image", "images", "video") if name in record]
    cells += [numbered[number] for number in sorted(numbered)]
    if not cells:
        cells = [record["path" if "path" in record else "image"]]
    # Path's own expanduser raises for a name such as ~scan.png.
    names = [expanduser(name.replace("\\", "/")) for cell in cells for name in _parse_list(cell)]
    paths = [resolve_unicode_path(directory / name) for name in names]
    if len(paths) > 1 and any(map(is_video, paths)):
        raise ValueError("a question takes one video, or images, but not both or several videos")
    return tuple(paths) if len(paths) > 1 else paths[0]


def _read_answers(record: dict[str, Any]) -> list[str]:
    """A cell under `answer` is one answer, even if it looks like a list: [0, 1] and |x| are mathematics."""
    if "answer" in record and not isinstance(record["answer"], list):
        return [_parse_text(record["answer"])]
    return _parse_list(record.get("answer", record.get("answers")))


def _remove_pandas_artefacts(answers: list[str], options: tuple[str, ...], metric: str) -> list[str]:
    """Undoes what pandas does to a column with gaps: it writes a gap as NaN, and 2 as 2.0."""
    cleaned = []
    for answer in answers:
        if answer in options:
            cleaned.append(answer)
        elif (whole := re.fullmatch(r"(-?\d+)\.0", answer)) and metric == "exact":
            cleaned += [whole[1]] if options else [answer, whole[1]]
        elif answer not in _NO_ANSWER:
            cleaned.append(answer)
    return list(dict.fromkeys(cleaned))


def _is_gradable(metric: str, expected: int | str) -> bool:
    if isinstance(expected, int):
        return True
    if metric == "regression":
        return parse_last_number(expected) is not None
    return metric != "letters" or bool(parse_letters(expected))


def _convert_to_open_question(question: Question) -> Question:
    """Rewrites the question as an open one. The brackets keep its options from parsing as a single choice."""
    choices = "".join(f"\n[{letter}] {text}" for letter, text in zip(LETTERS, question.options, strict=False))
    return Question(f"{question.text}{choices}\nAnswer with the letter of every right option.")


def _strip_letters(options: list[str]) -> list[str]:
    """Strips the options' letters, if every one of them has its own, as in "A. red" and "B. blue"."""
    found = [
        re.match(rf"(?:\({letter}\)|{letter}[.):\u3001])\s*(?=\S)", normalize_width(option))
        for letter, option in zip(LETTERS, options, strict=False)
    ]
    texts = [option[mark.end() :] for option, mark in zip(options, found, strict=False) if mark]
    return texts if len(texts) == len(options) else options


def _parse_benefit(value: Any) -> float:
    text = _parse_text(value)
    try:
        benefit = float(text)
    except ValueError:
        benefit = math.nan
    if not math.isfinite(benefit):
        raise ValueError(f"the benefit must be a number such as 0.25, not {value!r:.40}")
    return benefit


def _parse_text(value: Any) -> str:
    if isinstance(value, Unreadable):
        raise ValueError(value.cause)
    if isinstance(value, dict | list) or value is None:
        raise ValueError(f"expected text, found {value!r:.40}")
    text = value if isinstance(value, str) else json.dumps(value)
    return text.replace("\xa0", " ").strip()  # Pasted text often has no-break spaces.


def _parse_list(value: Any) -> list[str]:
    """Reads a cell as a list: a JSON list, or entries separated by | or by line breaks."""
    if value is None:
        return []
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError(f"{value:.40} is not a JSON list; write it as red | blue") from None
    if isinstance(value, str):
        value = value.split("|") if "|" in value else value.splitlines()
    entries = value if isinstance(value, list) else [value]
    return [_parse_text(entry) for entry in entries]


def _read_option_columns(record: dict[str, Any]) -> list[str]:
    """Reads the options from columns with names such as A and B, option 1 and option 2, or option A."""
    found = {}
    for name, value in record.items():
        if match := re.fullmatch(r"(?:(?:option|choice)_?)?([a-z])|(?:option|choice)_?(\d+)", name):
            found[LETTERS.index(match[1].upper()) if match[1] else int(match[2]) - 1] = _parse_text(value)
    if not {0, 1} & set(found):  # A lone column such as x or y is not an option.
        return []
    if sorted(found) != list(range(len(found))):
        raise ValueError("its option columns have a gap, which would shift their letters")
    return [found[index] for index in range(len(found))]
