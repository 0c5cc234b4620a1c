"""Strategies that spoil good input. A parser must give a usable value or an InputError, and nothing else."""

import csv
import io
import json
import math
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st

from vabs_fast import InputError

fuzz = settings(max_examples=int(os.environ.get("VABS_EXAMPLES", 100)))
brief = settings(max_examples=fuzz.max_examples // 8)  # for inputs that are slower to try

PIECES = [
    *("(A) ", "(B) ", "A. ", "B. ", "a) ", "b)", "A: ", "B: ", "Options:", "Answer with", " or ", "red", "?"),
    *"\n\r\t\0 ,;|\"'[]{}\\/.~@*#_-=x019\xa0\xb2\xdf\u0663\u2028\ufeff\ud800",
    *("<image>", "<answer>", "</answer>", "1e999", "NaN", "null", "true", "~nobody/", "~no one/", "9" * 5000),
]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)
NUMBERS = st.integers(-2, 5) | st.sampled_from([0.5, 2**63, 10**400, 1e308, math.inf, math.nan])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=5,
)


@st.composite
def spoilt(draw, value):
    """With one part, at any depth, replaced, dropped or added to."""
    if isinstance(value, dict | list) and value and draw(st.integers(0, 7)):
        value, key = (
            value.copy(),
            draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value))))),
        )
        if draw(st.integers(0, 7)):
            value[key] = draw(spoilt(value[key]))
        else:
            del value[key]
        return value
    if isinstance(value, str) and draw(st.booleans()):
        at = draw(st.integers(0, len(value)))
        return value[:at] + draw(TEXT) + value[at:]
    return draw(VALUES)


@st.composite
def damaged(draw, data):
    """With a few runs of bytes overwritten, put in or cut out."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=4) | st.sampled_from([b"\0" * 4, b"\xff" * 4]) | TEXT.map(encoded))
        data[at : at + draw(st.sampled_from([len(new), 0, 1, len(data)]))] = new
    return bytes(data)


def encoded(text):
    return text.encode(errors="surrogatepass")


def written(name, value):
    if name.endswith(".jsonl") and isinstance(value, list):
        return encoded("".join(json.dumps(line) + "\n" for line in value))
    if name.endswith((".csv", ".tsv")) and isinstance(value, list):
        rows = (row if isinstance(row, list) else [row] for row in value)
        csv.writer(text := io.StringIO(), delimiter="," if name.endswith(".csv") else "\t").writerows(rows)
        return encoded(text.getvalue())
    return encoded(value if isinstance(value, str) else json.dumps(value))


def versions(name, value):
    changed = spoilt(value).map(lambda each: written(name, each))
    return st.one_of(changed, changed, damaged(written(name, value)))


@contextmanager
def may_refuse():
    try:
        yield
    except InputError as error:
        if not str(error).strip():
            pytest.fail("the error names no cause")


@contextmanager
def create_directory_with(files):
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(content)
        yield directory
