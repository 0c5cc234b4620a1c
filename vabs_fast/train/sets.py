"""A training set on disk: files of JSON lines, beside a directory of the images that they name."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import Record, read_json
from vabs_fast.utils.filesystem import resolve_unicode_path, translate_write_errors

FORMAT_VERSION = 1
_FILES_PER_DIRECTORY = 1000


class SetWriter:
    def __init__(self, directory: Path, *resumes: str) -> None:
        """The directory must be new or empty, unless it holds a file that the work `resumes` from."""
        self.directory, self._file_count = directory, 0
        is_used = directory.exists() and (
            not directory.is_dir() or any(p.name[0] != "." for p in directory.iterdir())
        )
        if is_used and not any((directory / name).is_file() for name in resumes):
            raise InputError(f"{directory} already exists and is not an empty directory: use another --out")

    def write_image(self, image: Image.Image | bytes) -> str:
        """Saves an image and returns its name for a record. A file's bytes are saved as they are."""
        name = f"images/{self._file_count // _FILES_PER_DIRECTORY:03}/{self._file_count:06}"
        name += "" if isinstance(image, bytes) else ".jpg"
        with translate_write_errors(path := self.directory / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(image, bytes):
                path.write_bytes(image)
            else:
                image.save(path, quality=92, subsampling=0)
        self._file_count += 1
        return name

    def write_records(self, name: str, records: Iterable[dict[str, Any]]) -> int:
        """The file appears only once it is whole, so a run that was killed leaves nothing to train on."""
        count, draft = 0, self.directory / get_temporary_name(name)
        with translate_write_errors(self.directory / name):
            self.directory.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8") as file:
                for record in records:
                    print(json.dumps({"format_version": FORMAT_VERSION, **record}), file=file)
                    count += 1
            draft.replace(self.directory / name)
        return count


def get_temporary_name(name: str) -> str:
    return f".{name}.part"


def read_records(path: Path) -> Iterator[Record]:
    for location, record in read_json(path):
        if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{location}: format {version} is from a later release; upgrade vabs_fast")
        yield location, record


def require_image(directory: Path, name: str) -> Path:
    """Returns an image's path. It is checked now, so that no run fails hours later."""
    if not (path := resolve_unicode_path(directory / name.replace("\\", "/"))).is_file():
        raise ValueError(f"there is no image {path}")
    return path
