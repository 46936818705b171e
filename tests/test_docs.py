"""The manual's code runs, its links lead somewhere, and its reference leaves out no name."""

import re
import runpy
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import anabranch as ab

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page):
    return [span for block in blocks(page) for span in block.children or ()]


def script(page):
    """The page's Python blocks, each on its own lines, so that a traceback points into the page."""
    source = ""
    for block in blocks(page):
        if block.type == "fence" and block.info == "python":
            source += "\n" * (block.map[0] + 1 - source.count("\n")) + block.content
    return source


def anchors(page):
    tokens = blocks(page)
    titles = (tokens[n + 1].content for n, it in enumerate(tokens) if it.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page([page for page in PAGES if script(page)])
def test_the_code_runs(page, monkeypatch, tmp_path):
    """The blocks assert what their page claims. They run in this process, to share its Ray."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    path = tmp_path / f"{page.stem}_page.py"
    path.write_text(script(page))
    runpy.run_path(str(path), run_name="__main__")


@each_page(PAGES)
def test_relative_links_resolve(page):
    links = filter(None, (span.attrGet("href") or span.attrGet("src") for span in spans(page)))
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []


def test_the_reference_has_every_public_name():
    code = (span.content for span in spans(CHECKOUT / "docs/api.md") if span.type == "code_inline")
    documented = set(re.findall(r"\w+", " ".join(code)))
    classes = ab.Runtime, ab.Branch, ab.HeldBranch, ab.Handle, ab.Outcome
    attributes = {name for cls in classes for name in dir(cls) if not name.startswith("_")}
    assert {*ab.__all__, *attributes} - documented == set()
