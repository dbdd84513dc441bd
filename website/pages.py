"""Reads the manual: its pages, their links, and the navigation that its index describes."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
INDEX = DOCS / "index.md"

FENCED_BLOCK = r"^ *```.*\n(?:.*\n)*? *```$"
# Code is matched too, so that what looks like a link inside it is passed over.
_CODE_OR_LINK = re.compile(rf"{FENCED_BLOCK}|`[^`]+`|\]\((?P<target>[^)\s]+)\)", re.MULTILINE)
_HEADING_OR_ROW = re.compile(r"^(##+) (.+)$|^\| \[(.+?)\]\((.+?\.md)\) \|", re.MULTILINE)


def pages() -> list[Path]:
    """Returns every page under docs/."""
    return sorted(DOCS.rglob("*.md"))


def relative_links(text: str) -> list[str]:
    """Returns the target of each link or image in a page that names no host."""
    targets = [found["target"] for found in _CODE_OR_LINK.finditer(text)]
    return [target for target in targets if target and "://" not in target]


def rewrite_links(text: str, rewrite: Callable[[str], str]) -> str:
    """Returns a page with the target of each relative link passed through `rewrite`."""

    def replace(found: re.Match[str]) -> str:
        target = found["target"]
        return f"]({rewrite(target)})" if target and "://" not in target else found[0]

    return _CODE_OR_LINK.sub(replace, text)


def navigation() -> list[dict[str, Any]]:
    """Returns the site's menu, with a group for each heading of the index and a page for each row.

    The index is the only list of pages, so the menu cannot come to differ from it.
    """
    menu: list[dict[str, Any]] = [{"Home": INDEX.name}]
    open_groups = [menu]
    for hashes, heading, title, page in _HEADING_OR_ROW.findall(INDEX.read_text("utf-8")):
        if heading:
            del open_groups[len(hashes) - 1 :]
            group: list[dict[str, Any]] = []
            open_groups[-1].append({heading: group})
            open_groups.append(group)
        else:
            open_groups[-1].append({title: page})
    return [entry for entry in menu if any(entry.values())]  # A heading may have only prose.
