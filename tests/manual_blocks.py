"""Finds the code blocks of today's manual, and says which test is responsible for each."""

import ast
import re
from functools import cache
from textwrap import dedent

import api_reference
from manual_rig import blocks_of, is_only_parsed
from support import ROOT

from website.pages import DOCS, pages

PAGES = [*sorted(ROOT.glob("*.md")), *pages()]
WRITTEN_PAGES = [page for page in PAGES if page.parent != api_reference.FOLDER]
TUTORIAL = DOCS / "tutorial"
_BLOCKS = [block for page in WRITTEN_PAGES if page.parent != TUTORIAL for block in blocks_of(page)]
_EXAMPLE = re.compile(r"^Example:\n((?:(?:    .*)?(?:\n|\Z))+)", re.MULTILINE)
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def block_with(text):
    """Returns the code of the one block that has this text, and leaves checking it to the caller.

    Give the text as a literal in double quotes, so that `with_a_test_of_their_own` finds the call.
    """
    return _only_block_with(text).code


def _only_block_with(text):
    found = [block for block in _BLOCKS if text in block.code]
    assert len(found) == 1, f"{len(found)} blocks of the manual have {text!r}."
    return found[0]


@cache
def with_a_test_of_their_own():
    """Returns the blocks that any test file asks for, whether or not pytest collects it."""
    sources = [file.read_text("utf-8") for file in (ROOT / "tests").rglob("test_*.py")]
    texts = re.findall(r'block_with\("(.+?)"\)', "".join(sources))
    return [_only_block_with(text) for text in texts]


def standing_alone():
    """Returns the programs that need nothing but an empty folder, and perhaps a fake provider."""
    return [
        block
        for block in _BLOCKS
        if block.language in ("python", "sh")
        and block not in with_a_test_of_their_own()
        and not is_only_parsed(block)
    ]


@cache
def docstring_examples():
    """Returns the code of each example in the API reference, by the name of what it documents."""
    reference = [page for page in PAGES if page not in WRITTEN_PAGES]
    published = {block.code for page in reference for block in blocks_of(page)}
    examples = {}
    for file in sorted((ROOT / "src").rglob("*.py")):
        source = file.read_text("utf-8")
        if "Example:" not in source:
            continue
        module = ast.parse(source)
        for name, node in [(f"{file.parent.name}/{file.name}", module), *_definitions(module)]:
            for code in _EXAMPLE.findall(ast.get_docstring(node) or ""):
                assert name not in examples, f"{name} has two examples."
                examples[name] = dedent(code).strip() + "\n"
    return {name: code for name, code in examples.items() if code in published}


def _definitions(parent, prefix=""):
    for node in parent.body:
        if isinstance(node, _DEFINITIONS):
            yield prefix + node.name, node
            yield from _definitions(node, f"{prefix}{node.name}.")
