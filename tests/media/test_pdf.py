"""A PDF's text layer, form values and resolution, and the lifetime of its open document."""

import gc
import logging
import random
import string

import numpy as np
import psutil
import pypdfium2 as pdfium
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.files import encoded, multi_frame, pdf, written
from tests.support.scenes import photo
from vabs_fast import InputError, TimedOut
from vabs_fast.media import pdf_file, read_image, read_media
from vabs_fast.media.pdf_text import is_garbled
from vabs_fast.utils.cancellation import register_interrupt_check

PROSE = "Please find enclosed the signed agreement for the site at Mill Lane"
LETTER_SIZE = (612, 792)
SCAN = "q 612 0 0 792 0 0 cm BI /W 2 /H 2 /BPC 8 /CS /G /F /AHx ID FFEEEEFF> EI Q"
LOGO = SCAN.replace("612 0 0 792 0 0", "30 0 0 20 500 700")
FORM = "/AcroForm << /Fields [] {} /DR << /Font << /F 3 0 R >> >> >>"


def draw_text(text, x=10, y=30, state=""):
    return f"BT /F 12 Tf {state} {x} {y} Td ({text}) Tj ET "


def read_page(content, **options):
    return read_image(pdf([content], **options))


def get_ink_box(page):
    rows, columns = np.nonzero(page.pixels.numpy().min(2) < 128)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_a_bitmap_has_no_text_layer():
    picture = read_image(photo(8, 8))
    assert (picture.text_lines, picture.has_complete_text) == ((), False)


def test_lines_are_split_at_wide_gaps_only():
    row = "BT /F 12 Tf 10 50 Td [(Blue) -300 (pen) -3000 (1 250,00)] TJ ET "
    page = read_page(row + draw_text("Total due      45.20"), size=(200, 72))
    assert [line.text for line in page.text_lines] == ["Blue pen", "1 250,00", "Total due", "45.20"]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    rotation=st.sampled_from([0, 90, 180, 270]),
    direction=st.sampled_from(["1 0 0 1", "0 1 -1 0", "-1 0 0 -1", "0 -1 1 0", "0.5 0 0 0.5"]),
    margins=st.tuples(*[st.integers(0, 20)] * 2),
)
def test_a_lines_box_encloses_its_rendered_ink(rotation, direction, margins):
    keys = f"/Rotate {rotation} /CropBox [{margins[0]} {margins[1]} 190 195]"
    page = read_page(
        f"{direction} 100 100 cm {draw_text('Paid 47.2', 0, 0)}", size=(200, 200), page_keys=keys
    )
    (line,) = page.text_lines
    assert line.text == "Paid 47.2"
    assert line.box == pytest.approx(get_ink_box(page), abs=4)


def test_text_outside_the_crop_box_is_omitted():
    page = read_page(draw_text("Shown") + draw_text("Cropped", y=60), page_keys="/CropBox [0 0 144 50]")
    assert (page.text.strip(), [line.text for line in page.text_lines]) == ("Shown", ["Shown"])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("Net depre-", "ciation is 5", "Net depreciation"), ("Order INV-", "2024 is 5", "Order INV-2024")],
)
def test_a_word_hyphenated_at_a_line_end_is_one_word(first, second, expected):
    page = read_page(draw_text(first, y=44) + draw_text(second))
    assert page.text == f"{expected} is 5"
    assert [line.text for line in page.text_lines] == [expected, "is 5"]


def scramble(text):
    letters = random.Random(0).sample(string.ascii_lowercase, 26)
    return text.translate(str.maketrans(string.ascii_lowercase, "".join(letters)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(draw_text(PROSE), True, id="text"),
        pytest.param(draw_text(PROSE) + LOGO, True, id="logo"),
        pytest.param(draw_text("Total " + ". " * 40 + "45.20"), True, id="leader"),
        pytest.param("", False, id="blank"),
        pytest.param(SCAN, False, id="scan"),
        pytest.param(SCAN + " " + draw_text(PROSE), False, id="stamped scan"),
        pytest.param(draw_text(PROSE, state="3 Tr"), False, id="invisible"),
        pytest.param(draw_text(scramble(PROSE)), False, id="wrong letters"),
        pytest.param(draw_text("!#$ %&'* +,#- ./$0 1!"), False, id="symbols"),
        pytest.param(draw_text(r"Total\001\003due\004"), False, id="control characters"),
        pytest.param(
            draw_text("Page 1") + "9 99 m 9 109 19 109 19 99 c 15 95 l 12 95 l f " * 99, False, id="outlines"
        ),
    ],
)
def test_only_a_legible_layer_of_all_the_text_is_complete(content, expected):
    assert read_page(content, size=LETTER_SIZE).has_complete_text is expected


@pytest.mark.parametrize(
    "text",
    [
        "Zasíláme vám čtvrtletní vyúčtování služeb za březen, splatnost čtrnáct dnů",
        "Szczegółowy wykaz świadczeń z tytułu sprzedaży wraz z terminem płatności",
        "请于十四日内支付以下款项。发票号码 INV-2024",
        "कृपया चौदह दिनों के भीतर भुगतान करें",
        "04/25  1,250.00  (45.20)  $3.10  12%",
    ],
)
def test_other_languages_and_tables_of_numbers_are_not_garbled(text):
    assert not is_garbled(pdfium.PdfDocument(pdf([""]))[0], text)


def build_widget(keys, y=10):
    return f"<< /Subtype /Widget /T (field{y}) /Rect [60 {y} 140 {y + 20}] /DA (/F 12 Tf 0 g) {keys} >>"


@pytest.mark.parametrize("form_keys", ["", "/NeedAppearances true", "/XFA []"])
def test_form_values_without_appearance_streams_are_drawn_and_follow_their_labels(form_keys, caplog):
    widgets = build_widget("/FT /Tx /V (4721)", 40) + build_widget("/FT /Tx /V (Ada)")
    labels = draw_text("Code:", y=45) + draw_text("Name:", y=15)
    with caplog.at_level(logging.WARNING):
        page = read_page(labels, page_keys=f"/Annots [{widgets}]", catalog_keys=FORM.format(form_keys))
    assert page.text == "Code:\n4721\nName:\nAda"
    assert (np.asarray(page.to_pil(page.text_lines[1].box)) < 64).sum() > 1000
    assert not caplog.records


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("/FT /Ch /Ff 131072 /Opt [[(DE) (Germany)] [(FR) (France)]] /V (FR)", "France"),
        ("/FT /Btn /V /Yes /AS /Yes /AP << /N << /Yes 5 0 R >> >>", "[x]"),
        ("/FT /Btn /V /Off /AS /Off /AP << /N << /Yes 5 0 R >> >>", "[ ]"),
        ("/FT /Tx /Ff 8192 /V (password)", ""),
        ("/FT /Tx /F 2 /V (hidden)", ""),
    ],
)
def test_a_form_value_is_what_its_widget_shows(keys, expected):
    page = read_page("", page_keys=f"/Annots [{build_widget(keys)}]", catalog_keys=FORM.format(""))
    assert page.text == expected


@pytest.mark.parametrize("scales", [[4], [0.25], [2, 3]])
def test_a_scan_in_scaled_form_xobjects_has_its_own_resolution(scales, tmp_path):
    document = pdfium.PdfDocument(encoded(photo(400, 200), "PDF", resolution=600))
    for scale in scales:
        source, document = document, pdfium.PdfDocument.new()
        form = source.page_as_xobject(0, document).as_pageobject()
        form.transform(pdfium.PdfMatrix().scale(scale, scale))
        page = document.new_page(*(side * scale for side in source[0].get_size()))
        page.insert_obj(form)
        page.gen_content()
    document.save(tmp_path / "scan.pdf")
    assert read_image(tmp_path / "scan.pdf").size == (400, 200)


@pytest.fixture
def opened_documents(monkeypatch):
    documents, open_document = [], pdfium.PdfDocument
    monkeypatch.setattr(pdfium, "PdfDocument", lambda f: documents.append(open_document(f)) or documents[-1])
    return documents


def test_a_pdf_is_opened_once_holds_no_descriptor_and_is_closed_with_its_pages(opened_documents, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(list(map(written, range(30)))))
    pages = read_media(path)
    assert [(page.text, page.to_pil(size=(4, 2)).size) for page in pages] == [
        (str(n), (4, 2)) for n in range(30)
    ]
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    del pages
    gc.collect()
    assert [document.raw for document in opened_documents] == [None]


def test_open_documents_are_bounded_in_count_and_in_bytes(opened_documents, monkeypatch):
    pages = read_media([pdf([written(number)]) for number in range(10)])
    assert [page.text for page in pages] == list(map(str, range(10)))
    assert sum(document.raw is not None for document in opened_documents) == pdf_file.MAX_OPEN_DOCUMENTS
    opened_documents.clear()
    data = multi_frame([photo(300, 300)] * 12, "PDF")
    monkeypatch.setattr(pdf_file, "MAX_PARSED_BYTES", len(data) // 3)
    assert len({page.to_pil(size=(8, 8)).tobytes() for page in read_media(data)}) == 1
    assert 2 <= len(opened_documents) <= 4


def test_a_pdf_that_changes_while_it_is_open_is_refused(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf([written(1), written(2)]))
    pages = read_media(path)
    path.write_bytes(pdf([written(33)]))
    with pytest.raises(InputError, match="has changed"):
        _ = pages[1].text


def test_a_timeout_stops_reading_at_the_next_page():
    pages, texts = read_media(pdf(list(map(written, range(9))))), []

    def check_timeout():
        if len(texts) == 3:
            raise TimedOut(5)

    with register_interrupt_check(check_timeout), pytest.raises(TimedOut):
        texts.extend(page.text for page in pages)
    assert texts == ["0", "1", "2"]
    assert pages[3].text == "3"
