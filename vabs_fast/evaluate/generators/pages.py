"""Dense pages and long screenshots of real documents, each with one fact put in at a known position."""

import hashlib
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.facts import FACT_KINDS, make_fact
from vabs_fast.evaluate.generators.render_html import render_html
from vabs_fast.evaluate.generators.rendering import Insertion, Rendering
from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.evaluate.generators.wording import build_choice_fields, build_open_fields
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.splits import SPLITS
from vabs_fast.media import Box, read_image
from vabs_fast.utils.filesystem import get_cache_directory, translate_write_errors, write_atomically

DENSE_SIZE, DENSE_SCALE = (1700, 2200), 1.25
LONG_WIDTH, LONG_HEIGHTS = 1280, range(4000, 12001, 500)
_CACHE_VERSION = 1  # Raise it when a renderer draws differently.
_TRIES = 200
_LETTERS_PER_PIXEL = 2.5  # A page with less text for each pixel of height is seldom long enough.


@dataclass(frozen=True)
class RenderedPage:
    """A finished render in the cache. Its name is a hash of all that went into it."""

    cache: Path
    name: str
    box: Box  # This is where the first insertion is.

    def __repr__(self) -> str:
        # Results files store a hash of this text, so it must stay the same for them to resume.
        return f"Page(name={self.name!r}, box={self.box!r})"

    def draw(self) -> np.ndarray:
        return np.array(read_image(self.cache / f"{self.name}.png").to_pil())


def make_pages(directory: Path, seeds: Seeds) -> Iterator[Item]:
    """`directory` has HTML and PDF files. Listing the items renders them, since that gives their boxes."""
    files = sorted(p for p in directory.rglob("*") if p.is_file() and not p.name.startswith("."))
    web_pages = seeds.select_files([p for p in files if p.suffix.lower() in (".html", ".htm")])
    pdfs = [p for p in files if p.suffix.lower() == ".pdf"]
    if not (web_pages or pdfs):
        raise InputError(f"{directory} is not a directory with HTML or PDF files in it")
    # A site is picked before its page, so that one large manual does not supply nearly every item.
    sites = defaultdict(list)
    for path in web_pages:
        sites[path.relative_to(directory).parent.parts[:1]].append(path)
    for number, item_id, rng in seeds.iter_items():
        is_long = number % 2 == 1 and bool(web_pages)
        is_pdf = not web_pages or (number % 4 == 0 and bool(pdfs))
        kind = FACT_KINDS[number % len(FACT_KINDS)]
        fact = make_fact(kind, rng)
        distractor = make_fact(rng.choice([other for other in FACT_KINDS if other != kind]), rng)
        insertions = [Insertion(each.sentence, rng.random()) for each in (fact, distractor)]
        for _ in range(_TRIES):
            if is_pdf:
                page = _render_pdf_page(rng.choice(pdfs), seeds.split, insertions, rng)
            else:
                page = _render_web_page(
                    rng.choice(rng.choice(list(sites.values()))), is_long, insertions, rng
                )
            if page:
                break
        else:
            web_page = "long HTML page" if is_long else "HTML page"
            description = "PDF page" if is_pdf else web_page
            raise InputError(f"{directory} has no {description} with enough paragraphs to put a fact in")
        has_options = number % 3 == 2
        yield Item(
            id=item_id,
            image=page,
            question=fact.question,
            category="long" if is_long else "dense",
            targets=(fact.topic,),
            boxes=(page.box,),
            **(
                build_choice_fields(fact.value, fact.wrong_values, rng)
                if has_options
                else build_open_fields(fact.value)
            ),
        )


def _render_pdf_page(
    path: Path, split: str, insertions: list[Insertion], rng: random.Random
) -> RenderedPage | None:
    from vabs_fast.evaluate.generators.render_pdf import count_pages, render_pdf

    # PDFs are few and long, so the splits take alternate pages, not whole files.
    if not (numbers := range(SPLITS.index(split), count_pages(path), len(SPLITS))):
        return None
    return _render_cached(render_pdf, path, rng.choice(numbers), DENSE_SIZE[1], insertions)


def _render_web_page(
    path: Path, is_long: bool, insertions: list[Insertion], rng: random.Random
) -> RenderedPage | None:
    size, scale = ((LONG_WIDTH, rng.choice(LONG_HEIGHTS)), 1.0) if is_long else (DENSE_SIZE, DENSE_SCALE)
    # Counting the text is far cheaper than starting a browser to find that the page is too short.
    words = re.sub(rb"<[^>]*>", b" ", path.read_bytes()).split()
    if sum(map(len, words)) < _LETTERS_PER_PIXEL * size[1] / scale:
        return None
    return _render_cached(render_html, path, size, scale, insertions)


def _render_cached(
    render: Callable[..., Rendering | None], path: Path, *arguments: object
) -> RenderedPage | None:
    """Caches `render` on disk. The None of an unsuitable page is cached too."""
    cache = get_cache_directory("pages")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(ascii((_CACHE_VERSION, arguments)).encode())
    name = digest.hexdigest()[:24]
    record = cache / f"{name}.json"
    if not record.exists():
        rendering = render(path, *arguments)
        with translate_write_errors(cache):
            if rendering:
                write_atomically(
                    cache / f"{name}.png", partial(rendering.image.save, format="PNG", compress_level=1)
                )
            write_atomically(
                record, lambda draft: draft.write_text(json.dumps(rendering and rendering.boxes[0]))
            )
    box = json.loads(record.read_text())
    return RenderedPage(cache, name, tuple(box)) if box else None
