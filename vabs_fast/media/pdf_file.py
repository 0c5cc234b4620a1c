"""Keeps recently used PDFs open, so that reading every page parses a file once, in bounded memory."""

import atexit
import io
import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from vabs_fast.media.files import MediaFile
from vabs_fast.utils.cancellation import check_interrupt

MAX_OPEN_DOCUMENTS = 4
MAX_PARSED_BYTES = 32 << 20  # PDFium retains all that it has read, so a document is reopened after this.
_ENCRYPTION_ERRORS = (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY)

# PDFium must never run on two threads at once, even for different documents.
_pdfium_lock = threading.Lock()
# The order is least recently used first. These references also stop the garbage collector from closing
# a document outside the lock.
_open_documents: dict[object, "_OpenDocument"] = {}

# A static XFA form is drawn from its AcroForm fields, so the advice to rebuild PDFium does not apply.
logging.getLogger(pdfium.PdfDocument.__module__).addFilter(lambda record: "XFA support" not in record.msg)


class PdfFile:
    """A PDF that stays open in PDFium between uses, until it is garbage collected or evicted."""

    def __init__(self, file: MediaFile) -> None:
        self.file, self._key = file, object()
        weakref.finalize(self, _close_if_unlocked, self._key)

    def count_pages(self) -> int:
        with self._open() as document:
            return len(document.handle)

    @contextmanager
    def open_page(self, index: int) -> Iterator[Any]:
        """Yield a pypdfium2 page, which is valid only inside the block."""
        with self._open() as document:
            yield document.load_page(index)

    @contextmanager
    def _open(self) -> Iterator["_OpenDocument"]:
        check_interrupt()
        with self.file.open() as stream, _pdfium_lock:
            document = _open_documents.pop(self._key, None)
            if document and document.is_oversized:
                document.handle.close()
                document = None
            if len(_open_documents) >= MAX_OPEN_DOCUMENTS:
                _open_documents.pop(next(iter(_open_documents))).handle.close()
            document = _open_documents[self._key] = document or _OpenDocument(self.file, stream)
            document.reader.stream = stream
            yield document


class _CountingReader(io.RawIOBase):
    """Reads from a replaceable `stream`, so that an open document holds no file descriptor between uses."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.byte_count = stream, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self.byte_count += len(buffer)
        return self.stream.readinto(buffer)


class _OpenDocument:
    def __init__(self, file: MediaFile, stream: Any) -> None:
        self.reader = _CountingReader(stream)
        try:
            self.handle = pdfium.PdfDocument(self.reader)
        except pdfium.PdfiumError as error:
            if error.err_code in _ENCRYPTION_ERRORS:
                raise file.build_error("the PDF needs a password; save a copy without one") from None
            raise file.build_error("the PDF is cut off or damaged, or has no pages") from None
        if self.handle.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
            self.handle.close()
            raise file.build_error("the PDF is a dynamic XFA form; print it to a new PDF from Adobe Reader")
        self.handle.init_forms()  # Otherwise, the values of form fields are not drawn.
        self._page: Any = None
        self._page_index = -1
        self._initial_byte_count = 0

    @property
    def is_oversized(self) -> bool:
        return self.reader.byte_count - self._initial_byte_count > MAX_PARSED_BYTES

    def load_page(self, index: int) -> Any:
        """The last page stays loaded: its images are decoded once, and the next page reuses its fonts."""
        if index != self._page_index:
            previous_page, self._page, self._page_index = self._page, self.handle[index], index
            if previous_page is None:  # Reopening would read these bytes again, so they are not counted.
                self._initial_byte_count = self.reader.byte_count
            else:
                previous_page.close()
        return self._page


def _close_if_unlocked(key: object) -> None:
    """A finalizer can run on the thread that holds the lock. The document is then left to be evicted."""
    if _pdfium_lock.acquire(blocking=False):
        try:
            if document := _open_documents.pop(key, None):
                document.handle.close()
        finally:
            _pdfium_lock.release()


@atexit.register
def _close_all() -> None:
    for key in list(_open_documents):
        _close_if_unlocked(key)
