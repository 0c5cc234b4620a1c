"""The time to read a PDF's text, against pypdfium2 reading it from one open document."""

import time

import pypdfium2 as pdfium
import pytest

from tests.support.files import pdf
from vabs_fast.media import read_media
from vabs_fast.media.files import MAX_PAGES

LINE_COUNT, ROUND_COUNT = 40, 3


def build_page(number):
    lines = (
        f"(Clause {number}.{n}: the tenant keeps the premises in good repair.) '" for n in range(LINE_COUNT)
    )
    return f"BT /F 11 Tf 16 TL 72 740 Td {' '.join(lines)} ET"


def read_with_pypdfium2(path):
    with pdfium.PdfDocument(path) as document:
        texts = []
        for page in document:
            texts.append(page.get_textpage().get_text_bounded().replace("\r\n", "\n"))
            page.close()
        return texts


def read_with_vabs(path):
    return [page.text for page in read_media(path)]


@pytest.mark.parametrize("page_count", [50, 500, 2000, MAX_PAGES])
def test_text_is_read_in_under_twice_pypdfium2s_time(tmp_path, page_count):
    (path := tmp_path / "lease.pdf").write_bytes(pdf(list(map(build_page, range(page_count))), (612, 792)))
    assert read_with_vabs(path) == read_with_pypdfium2(path)
    seconds = {read_with_pypdfium2: [], read_with_vabs: []}
    for _ in range(ROUND_COUNT):
        for read, samples in seconds.items():
            start = time.process_time()
            read(path)
            samples.append(time.process_time() - start)
    baseline, actual = map(min, seconds.values())
    print(f"\n{page_count} pages: {actual:.2f} s of CPU time, and pypdfium2 {baseline:.2f} s")
    assert actual < 2 * baseline
