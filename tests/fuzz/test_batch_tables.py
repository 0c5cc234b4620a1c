"""Spoilt tables for `vabs batch`. Whatever is read must be written back in each format."""

import io
import math
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import (
    TEXT,
    brief,
    create_directory_with,
    encoded,
    may_refuse,
    versions,
    written,
)
from vabs_fast import InputError
from vabs_fast.batch.rows import read_table_rows
from vabs_fast.batch.tables import write_table

ROW = {"image": "a.png", "question": "Which?", "options": "red | white", "targets": "van", "Order no": 7}
TABLE = [list(ROW), list(ROW.values())]


def carry_through(name, data, out):
    with create_directory_with({name: data}) as directory:
        rows = read_table_rows(Path(directory, name))
        header = list(dict.fromkeys(column for row in rows for column in row.cells))
        write_table(Path(directory, out), header, [list(map(row.cells.get, header)) for row in rows])
        assert all(row.item.question and row.item.files for row in rows)
        return len(rows)


OUTS = st.sampled_from(["out.csv", "out.xlsx", "out.jsonl"])


@pytest.mark.parametrize(("name", "content"), [("q.csv", TABLE), ("q.jsonl", [ROW])], ids=["csv", "jsonl"])
def test_text_tables(name, content):
    @brief
    @given(versions(name, content), OUTS)
    def check(data, out):
        with may_refuse():
            carry_through(name, data, out)

    assert carry_through(name, written(name, content), "out.csv") == 1
    check()


def workbook_parts():
    workbook = openpyxl.Workbook()
    for row in (*TABLE, [None, "Why?"]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.active["E2"].number_format = "0.0%"
    workbook.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist() if "docProps" not in name}


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(zipfile.ZipInfo(name), encoded(text))
    return file.getvalue()


def test_workbooks():
    parts = workbook_parts()
    changes = st.sampled_from(["", "-1", "99", "1e999", "e", "d", "b", "s", "A1", "C9", "hidden"]) | TEXT

    @st.composite
    def with_a_changed_value(draw):
        """Damaged bytes seldom get past the archive's checksums, so this changes the XML inside it."""
        name = draw(st.sampled_from(["xl/worksheets/sheet1.xml", "xl/styles.xml", "xl/workbook.xml"]))
        spans = [match.span() for match in re.finditer(r'(?<==")[^"]*|(?<=>)[^<]+', parts[name])]
        start, end = draw(st.sampled_from(spans))
        return zipped(parts | {name: parts[name][:start] + draw(changes) + parts[name][end:]})

    @brief
    @given(with_a_changed_value(), OUTS)
    def check(data, out):
        with may_refuse():
            carry_through("q.xlsx", data, out)

    assert carry_through("q.xlsx", zipped(parts), "out.csv") == 2
    check()


def read_with(cell):
    """The rows of the workbook, with this XML as the options of its first question."""
    parts, name = workbook_parts(), "xl/worksheets/sheet1.xml"
    parts[name], changes = re.subn(r'<c r="C2".*?</c>', cell, parts[name])
    assert changes == 1
    with create_directory_with({"q.xlsx": zipped(parts)}) as directory:
        return read_table_rows(Path(directory, "q.xlsx"))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ('<c r="C2" t="inlineStr"><is><t>red_x000D_\nwhite</t></is></c>', ("red", "white")),
        ('<c r="C2" t="str"><f>G2</f><v>red | white</v></c>', ("red", "white")),
        ('<c r="C2" t="str"><f>G2</f><v></v></c>', ()),
        ('<c r="XFD1048576" s="1"/>', ()),
    ],
    ids=["pasted lines", "formula", "empty result", "far format"],
)
def test_cells_as_excel_stores_them(cell, options):
    assert [row.item.orders for row in read_with(cell)] == [(options,), ((),)]


def test_a_formula_that_was_never_calculated_is_not_a_blank():
    with pytest.raises(InputError, match="C2 has no result"):
        read_with('<c r="C2"><f>G2</f><v/></c>')


def test_a_workbook_keeps_numbers_that_excel_cannot_hold(tmp_path):
    numbers = [10**15 - 1, 1234567890123456789, 10**400, math.inf]
    write_table(tmp_path / "out.xlsx", "abcd", [numbers])
    _, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert row == (numbers[0], *map(str, numbers[1:]))


def test_a_name_may_start_with_a_tilde(tmp_path):
    (table := tmp_path / "q.csv").write_text("image,question\n~scan 1.png,Why?")
    assert read_table_rows(table)[0].item.image == tmp_path / "~scan 1.png"
