"""Damaged images and documents."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import files
from tests.support.fuzzing import (
    brief,
    damaged,
    fuzz,
    may_refuse,
)
from tests.support.scenes import photo
from vabs_fast.media import read_image, read_media

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", "P"), ("PNG", "I;16"), ("JPEG", "RGB"), ("WEBP", "RGBA"), ("GIF", "P"), ("BMP", "RGB")),
        *(("TIFF", "RGB"), ("TIFF", "F"), ("PPM", "L"), ("ICO", "RGBA"), ("AVIF", "RGB"), ("QOI", "RGB")),
        *(("JPEG2000", "RGB"), ("DDS", "RGB"), ("TGA", "RGB")),
    ],
)
def test_image_bytes(kind, mode):
    @fuzz
    @given(st.data())
    def check(data):
        with may_refuse():
            picture = read_image(data.draw(damaged(file.getvalue())), max_pixels=10**5)
            assert picture.pixels.shape == (*picture.size[::-1], 3)

    (exif := Image.Exif())[0x0112] = 6  # a quarter turn
    photo(16, 16).convert("L" if mode == "I;16" else "RGB").convert(mode).save(
        file := io.BytesIO(), kind, exif=exif
    )
    assert read_image(file.getvalue()).size == (16, 16)
    check()


PAGES = [photo(8, 6, seed) for seed in range(2)]
DOCUMENTS = {
    "text pdf": files.pdf([files.written("One"), files.written("Two")], page_keys="/Rotate 90"),
    "scanned pdf": files.multi_frame(PAGES, "PDF", creationDate=None, modDate=None),
    "tiff": files.multi_frame(PAGES, "TIFF"),
    "fax": files.multi_frame([page.convert("1") for page in PAGES], "TIFF", compression="group4"),
}


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_documents(kind):
    @brief
    @given(damaged(DOCUMENTS[kind]))
    def check(data):
        with may_refuse():
            for page in read_media(data, max_pixels=10**4):
                assert page.pixels.shape == (*page.size[::-1], 3)
                assert isinstance(page.text, str)

    assert len(read_media(DOCUMENTS[kind])) == 2
    check()
