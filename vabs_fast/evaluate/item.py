"""One question of a benchmark, and the part of it that a search may see."""

import hashlib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from vabs_fast.evaluate.judges import Judge
from vabs_fast.media import Box, is_video
from vabs_fast.media.files import MediaFile, NamedBytes

FINGERPRINT_VERSION = 2  # Version 1 omitted `evidence` and `is_free_text`.
_PHRASE_INSTRUCTION = "Answer with a single word or phrase."
# Many benchmarks' questions already have such an instruction.
_PHRASE_REQUEST = re.compile(
    r"\b(?:answer|reply|respond)\b[^.?\n]{0,40}\b(?:(?:single|one|a|few) words?|phrase)\b", re.IGNORECASE
)


class Drawn(Protocol):
    """An image, or a video's bytes, made on demand. Its `repr` tells it from any other."""

    def draw(self) -> np.ndarray | bytes: ...


type Carried = bytes | np.ndarray | Path | list[bytes]


class WorkerJob(NamedTuple):
    """An item without its labels. It carries its images, so a worker needs shared files only for videos."""

    image: Carried
    question: str
    orders: tuple[tuple[str, ...], ...]
    targets: tuple[str, ...]
    task: str = ""  # a puzzle to solve; with `orders`, the options are routes
    context: str = ""


@dataclass(frozen=True)
class Item:
    id: str
    image: Path | tuple[Path, ...] | bytes | Drawn = field(repr=False)
    question: str
    orders: tuple[tuple[str, ...], ...] = ((),)  # the options, in each order they are asked in
    expected: tuple[int | str, ...] = ()  # for each order, an option's index or an open answer's text
    category: str = ""
    targets: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    judge: Judge | None = None  # of a puzzle without options
    metric: str = "exact"  # of an open answer
    benefit: float | None = None  # the Tool Benefit Score, for training
    alternatives: tuple[str, ...] = ()  # other right answers to an open question
    span: tuple[float, float] | None = None  # the seconds, or the images' indices, that hold the targets
    evidence: tuple[Box, ...] = ()  # places that each show the answer, whereas `boxes` are all needed
    is_free_text: bool = False  # whether the question calls for sentences, as a description does
    task: str = ""  # the name of a puzzle to solve
    # These are the versions of `files` that `pin_files` found.
    pinned_files: tuple[MediaFile, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def from_puzzle(cls, task: str, id: str, image: Path | Drawn, judge: Judge, category: str) -> "Item":
        return cls(id, image, task, category=category, judge=judge, task=task)

    @property
    def files(self) -> tuple[Path, ...]:
        if isinstance(self.image, Path):
            return (self.image,)
        return self.image if isinstance(self.image, tuple) else ()

    def pin_files(self) -> "Item":
        """Return an item whose `check_files_unchanged` raises if a file changes from now on."""
        pinned_files = self.pinned_files or tuple(map(MediaFile, filter(os.path.isfile, self.files)))
        return replace(self, pinned_files=pinned_files)

    def check_files_unchanged(self) -> None:
        for file in self.pinned_files:
            file.check_unchanged()

    def load_media(self) -> Carried:
        if isinstance(self.image, Path):
            return self.image.absolute() if is_video(self.image) else _read(self.image)
        if isinstance(self.image, tuple):
            return list(map(_read, self.image))
        return self.image if isinstance(self.image, bytes) else self.image.draw()

    def build_job(self, with_targets: bool) -> WorkerJob:
        # Unasked, a model answers in a sentence. The first two metrics mark that wrong however right it is,
        # and `contains` would reward it for listing every candidate.
        is_open = self.expected and not self.orders[0] and not self.is_free_text
        needs_phrase = is_open and self.metric in ("exact", "anls", "contains")
        return WorkerJob(
            self.load_media(),
            self.question,
            self.orders,
            self.targets if with_targets else (),
            self.task,
            _PHRASE_INSTRUCTION if needs_phrase and not _PHRASE_REQUEST.search(self.question) else "",
        )

    def compute_fingerprint(self) -> str:
        """Return a digest of the question, its labels and its media, independent of the files' paths."""
        question = (self.question, self.orders, self.category, self.targets, self.is_free_text)
        answer_labels = (self.expected, self.alternatives, self.metric, self.judge)
        return self.hash_with_media((*question, *answer_labels, self.boxes, self.evidence, self.span))

    def hash_with_media(self, values: tuple[object, ...]) -> str:
        digest = hashlib.sha256(ascii(values).encode())
        for path in (file for file in self.files if os.path.isfile(file) and os.access(file, os.R_OK)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        if not self.files:
            digest.update(self.image if isinstance(self.image, bytes) else ascii(self.image).encode())
        return digest.hexdigest()[:16]


def _read(path: Path) -> bytes:
    data = NamedBytes(MediaFile(path).read())
    data.name = str(path)
    return data
