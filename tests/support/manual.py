"""The pages of the manual, and their code blocks."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED_PAGE = ROOT / "tests/released/examples.md"
EXAMPLE_PAGES = [*PAGES, RELEASED_PAGE]


class Block(NamedTuple):
    page: Path
    line: int
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def list_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or ()]


def list_blocks(language, pages=EXAMPLE_PAGES):
    """Return the blocks in `language`, except the released ones that a current page still shows."""
    shown = {block.code for block in list_blocks(language, PAGES)} if RELEASED_PAGE in pages else ()
    return [
        Block(page, token.map[0] + 1, token.content)
        for page in pages
        for token in parse_page(page)
        if (token.type, token.info) == ("fence", language)
        and not (page == RELEASED_PAGE and token.content in shown)
    ]
