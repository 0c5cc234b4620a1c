"""Grades of open answers, against values worked out from each metric's definition."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast import InputError, errors
from vabs_fast.evaluate import equivalence
from vabs_fast.evaluate.metrics import METRICS, grade

CASES = {
    "contains": [
        ("RM 98.35", "98.35", 1),
        ("RM98.35", "98.35", 1),
        ("Total: 98.35.", "98.35", 1),
        ("198.35", "98.35", 0),
        ("98.355", "98.35", 0),
        ("98.35", "35", 0),
        ("It is -3", "3", 0),
        ("code kx 4821", "KX-4821", 1),
        ("On 06/05/2018 at noon", "06/05/2018", 1),
        ("05/06/2018", "06/05/2018", 0),
        ("A catalogue", "cat", 0),
        ("这是红色的", "红色", 1),
        ("anything", "?", 0),
    ],
    "letters": [
        ("C, A", "A,C", 1),
        ("(a) and (c)", "AC", 1),
        ("A. red, C. blue", "A C", 1),
        ("B. A red van", "B", 1),
        ("A", "A, C", 0),
        ("A, B, C", "A, C", 0),
        ("A red van", "A", 0),
        ("", "?", 0),
    ],
    "yes_no": [("Yes, there is.", "yes", 1), ("Not at all", "No", 0), ("I say yes", "Yes", 0)],
    "numerical": [
        ("0.5", r"\frac{1}{2}", 1),
        ("1,000", "1000", 1),
        ("3.0.", "3", 1),
        ("$5", "5", 1),
        ("12 cm", "12", 1),
        ("There are 7 apples.", "7", 1),
        (r"So it is $\boxed{2\sqrt{2}}$", r"\sqrt{8}", 1),
        ("1 + 2x", "2x+1", 1),
        ("2x+1", "1", 0),
        (r"\sqrt{2}", "2", 0),
        ("-3", "3", 0),
        ("3 or 4", "3", 0),
        ("3 or 4", "4", 0),
    ],
    "ocr": [("STOP  here", "STOP here", 1), ("a x c", "a b c d", math.exp(-0.5)), ("", "a", 0)],
    "anls": [("Coca Cola", "coca cola", 1), ("cola", "colas", 0.8), ("abxy", "abcd", 0)],
    "rouge": [
        ("the cat sat", "The cat ran.", (2 / 3 + 1 / 2 + 2 / 3) / 3),
        ("Кот", "кот", 1),
        ("红色", "红车", 1 / 3),
    ],
    "regression": [
        ("10", "10.0", 1),
        ("about 11.2 m", "10", 0.8),
        ("1.1", "1", 0.8),
        ("15", "10", 0),
        ("-10", "10", 0),
        ("1,200 m2", "1200", 1),
        ("0", "0", 1),
        ("1", "0", 0),
        ("1e999", "1", 0),
        ("far", "10", 0),
    ],
}


@pytest.mark.parametrize("metric", CASES)
def test_grades(metric):
    graded = [(answer, expected, grade(metric, answer, expected)) for answer, expected, _ in CASES[metric]]
    assert graded == [(answer, expected, pytest.approx(value)) for answer, expected, value in CASES[metric]]


@given(metric=st.sampled_from(METRICS), answer=st.text(max_size=20), expected=st.text(max_size=20))
def test_any_text_gets_a_grade(metric, answer, expected):
    assert 0 <= grade(metric, answer, expected) <= 1


def test_mathematics_is_never_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for answer in (code, f"${code}$", rf"\boxed{{\text{{{code}}}}}", f"1 + {code}"):
        assert grade("numerical", answer, "7") == 0
    assert not (tmp_path / "ran").exists()


def test_an_endless_sum_is_wrong_and_the_next_is_graded_in_any_thread(monkeypatch):
    with ThreadPoolExecutor(2) as threads:
        with monkeypatch.context() as patch:
            patch.setattr(equivalence, "SECONDS", 0.5)
            assert threads.submit(grade, "numerical", "9^{9^{9^{9}}}", "7").result() == 0
        assert (
            list(threads.map(grade, ["numerical"] * 4, ["2/4", "1/3", "3/6", "5"], ["0.5"] * 4)) == [1, 0] * 2
        )


def test_a_metric_that_is_unknown_or_not_installed_says_so(monkeypatch):
    with pytest.raises(InputError, match="unknown metric 'bleu'"):
        grade("bleu", "a", "a")
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install rouge-score"):
        grade("rouge", "a", "a")


def test_grading_needs_no_torch():
    code = "import sys, vabs_fast.evaluate.metrics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("metric", "answer", "expected", "right"),
    [("regression", "20 m^2", "20", 1), ("rouge", "किताब", "कुतुब", 0), ("letters", "Answer: A, C", "A, C", 1)],
)
def test_units_vowel_signs_and_headings(metric, answer, expected, right):
    assert grade(metric, answer, expected) == right
