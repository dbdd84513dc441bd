"""The manual holds together on a git host. `make docs` checks the same links in the site."""

import re
from functools import cache

import pytest
from support import ROOT

from website.pages import DOCS, FENCED_BLOCK, INDEX, navigation, pages, relative_links

PAGES = [*sorted(ROOT.glob("*.md")), *pages()]


@cache
def anchors(page):
    """As GitHub makes them: punctuation is dropped, and a repeated heading gets a number."""
    prose = re.sub(FENCED_BLOCK, "", page.read_text("utf-8"), flags=re.MULTILINE)
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose, re.MULTILINE):
        words = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-")
        anchor, repeats = words, 0
        while anchor in found:
            repeats += 1
            anchor = f"{words}-{repeats}"
        found.add(anchor)
    return found


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    file = (page.parent / path).resolve() if path else page
    return file.is_file() and (not anchor or anchor in anchors(file))


def pages_in(menu):
    for entry in menu:
        [target] = entry.values()
        yield from [DOCS / target] if isinstance(target, str) else pages_in(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    links = relative_links(page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_what_counts_as_a_broken_link():
    text = "[a](#tutorial) [b](#nowhere) `[c](code)` [`d`](gone.md) [e](https://example.com)"
    broken = [link for link in relative_links(text) if not leads_somewhere(INDEX, link)]
    assert broken == ["#nowhere", "gone.md"]


def test_every_page_is_in_the_index_and_the_menu_once():
    listed = list(pages_in(navigation()))
    rows = [
        f"| [TITLE]({page.relative_to(DOCS).as_posix()}) | WHAT IT COVERS |"
        for page in pages()
        if page not in listed
    ]
    assert not rows, "\n".join(["Add to a table in docs/index.md, which gives the menu:", *rows])
    assert sorted(listed) == pages()


def test_every_page_that_the_source_mentions_exists():
    files = [*(ROOT / "src").rglob("*.py"), *(ROOT / "examples").rglob("*.py")]
    paths = {
        path for file in files for path in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))
    }
    assert paths
    assert [path for path in paths if not (ROOT / path).is_file()] == []
