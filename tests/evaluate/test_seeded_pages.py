"""Facts are drawn where their boxes say. The test documents are in red, so that black facts stand out."""

import random
import shutil

import numpy as np
import pytest

from vabs_fast import InputError
from vabs_fast.evaluate.generators import pages, render_html
from vabs_fast.evaluate.generators.facts import FACT_KINDS, make_fact
from vabs_fast.evaluate.metrics import grade
from vabs_fast.evaluate.readers import open_benchmark

LINE = "Words that fill a line of the page from one margin to the other, as body text does in any manual"
needs_browser = pytest.mark.skipif(not render_html.find_browser(), reason="needs Chromium")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_pdf(path, paragraphs=20):
    """Two pages alike, but that the second has a blue square in its top left corner."""
    text = "BT 1 0 0 rg /F 10 Tf 14 TL 72 740 Td " + f"({LINE}) ' (and ends.) ' " * paragraphs + "ET"
    page = "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>/Contents {} 0 R>>"
    streams = (text, f"{text} 0 0 1 rg 0 782 10 10 re f")
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Count 2/Kids[4 0 R 5 0 R]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        page.format(6),
        page.format(7),
        *(f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream" for stream in streams),
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    path.write_text(f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n")


def write_html(path):
    """Its script would blank the page if it ran."""
    head = "<style>p {color: red} span {color: black}</style><body>"
    path.write_text(head + f"<p>{LINE} and ends.</p>" * 400 + "<script>document.body.remove()</script>")


def read(directory, **options):
    return list(open_benchmark("pages", str(directory), **options)())


def check_box_fits_the_fact(item):
    """The only black ink is the fact, which fills its box, and the distractor, which is one other line."""
    ink = item.load_media().max(axis=2) < 128
    ((x0, y0, x1, y1),) = item.boxes
    columns = np.flatnonzero(ink[y0:y1, x0:x1].any(axis=0))
    assert (columns[0], columns[-1]) == pytest.approx((0, x1 - x0), abs=6)
    ink[y0 - 2 : y1 + 2, x0 - 2 : x1 + 2] = False
    assert 8 < np.ptp(np.flatnonzero(ink.any(axis=1))) < 35


@pytest.mark.parametrize("kind", FACT_KINDS)
def test_a_facts_sentence_has_its_value_and_no_wrong_one(kind):
    for seed in range(50):
        fact = make_fact(kind, random.Random(seed))
        grades = [grade("contains", fact.sentence, value) for value in (fact.value, *fact.wrong_values)]
        assert grades == [1, 0, 0, 0]
        assert grade("contains", fact.question, fact.topic)


def test_a_pdfs_fact_is_in_its_box_and_the_splits_take_other_pages(tmp_path):
    write_pdf(tmp_path / "manual.pdf")
    for split, corner in (("tune", (255, 255, 255)), ("report", (0, 0, 255))):
        for item in read(tmp_path, count=3, split=split):
            pixels = item.load_media()
            assert (item.category, pixels.shape[0], tuple(pixels[5, 5])) == ("dense", 2200, corner)
            check_box_fits_the_fact(item)


@needs_browser
def test_a_web_pages_fact_is_in_its_box_and_renders_the_same_again(tmp_path, cache, monkeypatch):
    monkeypatch.setenv(render_html.NO_SANDBOX_VARIABLE, "1")  # CI may run as root.
    write_html(tmp_path / "manual.html")
    dense, long = read(tmp_path, count=2)
    assert (dense.category, dense.load_media().shape) == ("dense", (2200, 1700, 3))
    assert (long.category, long.load_media().shape[1]) == ("long", 1280)
    assert 4000 <= long.load_media().shape[0] <= 12000
    check_box_fits_the_fact(dense)
    check_box_fits_the_fact(long)
    pixels = dense.load_media()
    shutil.rmtree(cache)
    (again,) = read(tmp_path, count=1)
    assert again.compute_fingerprint() == dense.compute_fingerprint()
    assert np.array_equal(again.load_media(), pixels)


def test_root_does_not_disable_the_sandbox(tmp_path, cache, monkeypatch):
    write_html(tmp_path / "manual.html")
    monkeypatch.delenv(render_html.NO_SANDBOX_VARIABLE, raising=False)
    monkeypatch.setattr(render_html, "find_browser", lambda: tmp_path / "chromium")
    monkeypatch.setattr(render_html.os, "geteuid", lambda: 0, raising=False)
    with pytest.raises(InputError, match="sandbox does not start as root"):
        read(tmp_path, count=1)


def test_a_page_is_rendered_once_until_its_file_changes(tmp_path, cache, monkeypatch):
    write_pdf(tmp_path / "manual.pdf")
    first = read(tmp_path, count=1)
    with monkeypatch.context() as patch:
        patch.setattr("vabs_fast.evaluate.generators.render_pdf.render_pdf", None)
        assert read(tmp_path, count=1) == first
    write_pdf(tmp_path / "manual.pdf", paragraphs=21)
    assert read(tmp_path, count=1)[0].compute_fingerprint() != first[0].compute_fingerprint()


def test_a_directory_that_will_not_do_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_TRIES", 3)
    with pytest.raises(InputError, match="not a directory with HTML or PDF"):
        read(tmp_path)
    (pdf := tmp_path / "manual.pdf").write_text("not a PDF")
    with pytest.raises(InputError, match=r"cannot read .*manual\.pdf"):
        read(tmp_path)
    write_pdf(pdf, paragraphs=2)
    with pytest.raises(InputError, match="no PDF page with enough paragraphs"):
        read(tmp_path)
    pdf.unlink()
    write_html(tmp_path / "manual.html")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="needs Chromium"):
        read(tmp_path)
