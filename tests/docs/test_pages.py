"""The manual's links, block languages and generated pages."""

import re
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from docs.scripts.generate_reference import build_pages
from docs.scripts.plot_accuracy import parse_table
from tests.support.manual import PAGES, ROOT, list_inline_tokens, parse_page

EXECUTED_LANGUAGES = ("python", "sh", "json", "csv")


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings."""
    tokens = parse_page(page)
    titles = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def list_relative_links(page):
    links = (
        urlsplit(token.attrGet("href") or token.attrGet("src") or "") for token in list_inline_tokens(page)
    )
    return [
        ((page.parent / unquote(link.path)).resolve() if link.path else page, unquote(link.fragment))
        for link in links
        if not link.scheme and (link.path or link.fragment)
    ]


def list_broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in list_relative_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert not list_broken_links(page)


def test_generated_references_are_current():
    for path, text in build_pages().items():
        assert path.read_text("utf-8") == text, "run python -m docs.scripts.generate_reference"


def test_accuracy_table_can_be_plotted():
    *data_sets, mean = parse_table((ROOT / "docs/benchmarks.md").read_text("utf-8"))
    assert mean.name.startswith("Mean")
    assert mean.scores == pytest.approx(np.mean([each.scores for each in data_sets], axis=0), abs=1)


def test_broken_links_are_detected(tmp_path):
    (page := tmp_path / "page.md").write_text("# The `title`\n[a](#the-title) [b](#gone) ![c](gone.png)")
    assert list_broken_links(page) == [("page.md", "gone"), ("gone.png", "")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_executed_or_is_plain_text(page):
    languages = {token.info for token in parse_page(page) if token.type in ("fence", "code_block")}
    assert languages <= {*EXECUTED_LANGUAGES, "text"}
