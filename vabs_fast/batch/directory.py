"""Lists the media files below a directory, and each entry that is skipped with its reason."""

import mimetypes
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from vabs_fast.errors import InputError
from vabs_fast.media import is_video
from vabs_fast.media.files import MediaFile
from vabs_fast.media.formats import HEAD_BYTES
from vabs_fast.media.image import open_image_file

# Python's table lacks these before 3.14, or on systems without a MIME database.
_EXTRA_IMAGE_SUFFIXES = (".avif", ".heic", ".heif", ".webp")


class Listing(NamedTuple):
    files: list[Path]
    skipped: dict[Path, str]  # the reason for each path


def list_media_files(root: Path, excluded_paths: Collection[Path] = ()) -> Listing:
    """Follow links, and list each directory once. `excluded_paths` and hidden metadata are not reported."""
    excluded = {path.resolve() for path in excluded_paths}
    files: list[Path] = []
    skipped: dict[Path, str] = {}
    visited: dict[Path, Path] = {}
    pending = deque([root])
    while pending:
        path = pending.popleft()
        try:
            if not path.is_dir():
                if path.resolve() in excluded:
                    continue
                if path.name.startswith("."):
                    if _has_media_content(path):
                        skipped[path] = "it is hidden"
                elif reason := _find_skip_reason(path):
                    skipped[path] = reason
                else:
                    files.append(path)
            elif path != root and path.name.startswith("."):
                skipped[path] = "it is a hidden directory"
            elif (first_path := visited.setdefault(path.resolve(), path)) != path:
                skipped[path] = f"it is the same directory as {first_path}"
            elif path == root or path.resolve() not in excluded:
                # Links go last, so that a directory that is reachable both ways has its real name.
                for child in sorted(path.iterdir()):
                    (pending.append if child.is_symlink() else pending.appendleft)(child)
        except (OSError, RuntimeError) as error:  # Python 3.12 raises RuntimeError for a link loop.
            skipped[path] = getattr(error, "strerror", None) or str(error)
    return Listing(sorted(files), dict(sorted(skipped.items())))


def _find_skip_reason(path: Path) -> str | None:
    """A file with a media extension is never skipped, so that it gets an error if it is unreadable."""
    if path.exists() and not path.is_file():  # Reading a pipe would block.
        return "it is not a regular file"
    mime_type = mimetypes.guess_type(path.name)[0] or ""
    is_image = mime_type.startswith("image/") or path.suffix.lower() in _EXTRA_IMAGE_SUFFIXES
    if is_image or mime_type == "application/pdf" or is_video(path):
        return None
    path.open("rb").close()  # This raises the cause if the file is unreadable or a broken link.
    return None if _has_media_content(path) else "it is not an image, a PDF or a video"


def _has_media_content(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        head = (file := MediaFile(path)).read(HEAD_BYTES)
        with open_image_file(file) as image:
            return image is not None or head.lstrip().startswith(b"%PDF") or is_video(head)
    except InputError:
        return False
