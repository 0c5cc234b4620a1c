"""Wraps a user's file or bytes so that it can be read more than once, with one-line errors."""

import hashlib
import io
import os
import re
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO

from blake3 import blake3

from vabs_fast.errors import InputError
from vabs_fast.media.picture import Page, Size

MAX_PIXELS = 400_000_000
MAX_PAGES = 5000

_CHANGED = "it has changed since it was first read; try again"
_TAIL_BYTES = 4096

type FileSource = str | os.PathLike[str] | bytes

# Joining a URL to a directory, or making a Path of it, leaves one slash after the scheme.
_URL = re.compile(r"(^|[\\/])([a-z][a-z0-9+.-]+:[\\/]|www\.)", re.IGNORECASE)


class NamedBytes(bytes):
    """A file's contents on their way to a worker, which keep its name for any error about them."""

    name: str


class MediaFile:
    """One version of a file: a read raises if the file has changed since this object was created.

    A path is opened anew for each read, so that many files take neither memory nor descriptors.
    """

    def __init__(self, source: FileSource, bytes_name: str = "the image's bytes") -> None:
        self._data: bytes | None = None
        if isinstance(source, bytes):
            self.name, self._path, self._data = getattr(source, "name", bytes_name), "", source
            return
        self.name = os.fspath(source)
        if self.name.startswith("data:") and ";base64," in self.name[:100]:
            raise InputError("cannot read a data URL: decode its base64 and give the bytes")
        with translate_read_errors(self.name):
            self._path, status = os.path.abspath(source), os.stat(source)
            self._version = _get_version(status)
            if not stat.S_ISREG(status.st_mode):  # A pipe can be read only once.
                with open(source, "rb") as stream:
                    self._data = stream.read()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Any failure inside becomes an `InputError` that names the file."""
        with translate_read_errors(self.name):
            if self._data is not None:
                yield io.BytesIO(self._data)
                return
            self.check_unchanged()
            try:
                with open(self._path, "rb") as stream:
                    yield stream
            finally:  # A write during the read also explains a decoder's error.
                self.check_unchanged()

    def check_unchanged(self) -> None:
        with translate_read_errors(self.name):
            if self._data is None and _get_version(os.stat(self._path)) != self._version:
                raise self.build_error(_CHANGED)

    @property
    def source(self) -> str | bytes:
        """The absolute path, or the contents if they are in memory."""
        return self._path if self._data is None else self._data

    def read(self, count: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(count)

    def build_error(self, cause: str) -> InputError:
        return InputError(f"cannot read {self.name}: {cause}")

    def page(self, number: int) -> Page:
        if number > MAX_PAGES:
            raise self.build_error(f"it has over {MAX_PAGES} pages; split it")
        return Page(self._digest, os.path.basename(self._path), number)

    @cached_property
    def _digest(self) -> bytes:
        with self.open() as stream:
            return hashlib.file_digest(stream, blake3).digest()  # type: ignore[call-overload]


class OverwriteGuard:
    """For a decoder that keeps `file` open, so that it is unaffected by appending, renaming or deleting."""

    def __init__(self, file: MediaFile) -> None:
        self._file = file
        with translate_read_errors(file.name):
            self._stream = open(file.source, "rb", buffering=0)  # noqa: SIM115
            self.close = weakref.finalize(self, self._stream.close)
            self._status = os.fstat(self._stream.fileno())
            self._tail = self._read_tail()

    def check_not_overwritten(self) -> None:
        status = os.fstat(self._stream.fileno())
        if _get_version(status) == _get_version(self._status):
            return
        if status.st_size <= self._status.st_size or self._read_tail() != self._tail:
            raise self._file.build_error(_CHANGED)

    def can_reopen(self) -> bool:
        """Return whether the path still names this file, and nothing was appended."""
        path = self._file.source
        return os.path.exists(path) and _get_version(os.stat(path)) == _get_version(self._status)

    def _read_tail(self) -> bytes:
        start = self._stream.seek(max(0, self._status.st_size - _TAIL_BYTES))
        return self._stream.read(self._status.st_size - start)


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    """`st_ctime_ns` is excluded, because a new permission, link or extended attribute also changes it."""
    return status.st_size, status.st_mtime_ns, status.st_ino


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"cannot read {name}: there is not enough memory; free some, or shrink it") from None
    except Exception as error:  # Each decoder fails in its own way.
        raise InputError(f"cannot read {name}: {describe_error(error, name)}") from None


def describe_error(error: Exception, name: str) -> str:
    if not (isinstance(error, OSError) and error.strerror):
        return f"the file is cut off or damaged ({' '.join(str(error).split())})"
    if _URL.search(name) and not os.path.exists(name):
        return "addresses are not fetched; download the file and give its path"
    return error.strerror


def check_size(name: str, size: Size, most: int = MAX_PIXELS) -> None:
    width, height = size
    if not 0 < width * height <= most:
        limit = f"from 1 pixel to {most / 10**6:g} megapixels"
        raise InputError(f"cannot read {name}: it is {width}x{height}, and an image may have {limit}")
