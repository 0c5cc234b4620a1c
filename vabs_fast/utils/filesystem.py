"""The cache and data directories, path lookup, atomic writes, and write errors."""

import os
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from vabs_fast.errors import InputError, VabsError


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vabs_fast", name)


def get_data_directory(name: str) -> Path:
    """Return the directory for files that the package cannot regenerate if they are deleted."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share", "vabs_fast", name)


def resolve_unicode_path(path: Path) -> Path:
    """Return the existing path that differs from `path` only in Unicode normalization, or else `path`.

    macOS often stores a name in NFD and keyboards produce NFC, which Linux and Windows treat as distinct.
    """
    if str(path).isascii() or os.path.exists(path):
        return path
    resolved = Path()
    for part in path.parts:
        names = (part, *(unicodedata.normalize(form, part) for form in ("NFC", "NFD")))
        if (match := next(filter(os.path.exists, (resolved / name for name in names)), None)) is None:
            return path
        resolved = match
    return resolved


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Call `write` on a temporary path and rename it, so that `path` is never partial, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid4().hex}.part")
    try:
        write(temporary_path)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def evict_oldest_files(directory: Path, max_bytes: int) -> None:
    """Delete the least recently modified files until the rest fit in `max_bytes`."""
    files = []
    for path in directory.glob("*"):
        with suppress(FileNotFoundError):  # Another process may be evicting too.
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(files, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert a failed write into an `InputError` that names `path`."""
    try:
        yield
    except VabsError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def check_writable(path: Path) -> None:
    """Detect a read-only file or a full disk before a long job, without modifying `path`."""
    with translate_write_errors(path):
        if path.exists():
            if not path.is_file():
                raise InputError(f"cannot write {path}: it is not a regular file")
            path.open("ab").close()
            if not os.access(path.parent, os.W_OK):
                return
        with tempfile.TemporaryFile(dir=path.parent, buffering=0) as probe:
            probe.write(bytes(4096))
