"""Builds the site into build/site, and fails on a broken link or a file from another host.

The pages link to files of the repository, such as examples, which a git host shows and a site
would lack. So the site is built from a copy of docs/ in which each such file has a page.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from website.pages import DOCS, ROOT, navigation, pages, rewrite_links

BUILD = ROOT / "build"
COPY = BUILD / "docs"
SITE = BUILD / "site"
FROM_ANOTHER_HOST = re.compile(r'<(?:script|link|img|iframe)\b[^>]*="((?:https?:)?//[^"]*)')


def page_for(file: Path) -> Path:
    """Returns the path, in the copy, of the page or image that stands for a file."""
    if file.is_relative_to(DOCS):
        return COPY / file.relative_to(DOCS)
    return COPY / "repository" / file.relative_to(ROOT).with_suffix(".md")


def write_page(file: Path) -> None:
    """Writes the page for a file: Markdown with its links adjusted, and anything else as code."""
    page = page_for(file)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.touch()  # Its links may lead back to it.
    text = file.read_text("utf-8")
    if file.suffix == ".md":
        text = rewrite_links(text, partial(link_in_site, file))
    else:
        text = f"# `{file.relative_to(ROOT).as_posix()}`\n\n````{file.suffix[1:]}\n{text}````\n"
    page.write_text(text, "utf-8")


def link_in_site(source: Path, target: str) -> str:
    """Returns the site's form of a link in `source`, and writes the page that it needs."""
    path, mark, anchor = target.partition("#")
    if not path:
        return target
    file = (source.parent / path).resolve()
    if not file.is_file():
        sys.exit(f"{source.relative_to(ROOT)} links to {target}, which is not a file.")
    if not page_for(file).exists():
        write_page(file)
    return Path(os.path.relpath(page_for(file), page_for(source).parent)).as_posix() + mark + anchor


def main() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(DOCS, COPY)
    for page in pages():
        write_page(page)
    settings = Path(__file__).with_name("mkdocs.yml").read_text("utf-8")
    config = BUILD / "mkdocs.yml"
    config.write_text(f"{settings}\nnav: {json.dumps(navigation())}\n", "utf-8")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict", "-f", str(config)]
    if subprocess.run(command).returncode:
        sys.exit(1)
    for page in SITE.rglob("*.html"):
        if found := FROM_ANOTHER_HOST.search(page.read_text("utf-8")):
            sys.exit(f"{page.relative_to(ROOT)} loads {found[1]}. Put that file in docs/ instead.")
    print("To read and search it: python3 -m http.server --bind 127.0.0.1 --directory build/site")


if __name__ == "__main__":
    main()
