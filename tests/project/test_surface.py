"""Every public name, argument, flag and route stays."""

import inspect
import json
import re

import api_reference
import surface

PROMISED = json.loads(surface.SNAPSHOT.read_text("utf-8"))


def test_nothing_that_was_offered_is_broken():
    assert sorted(surface.breaks(PROMISED, surface.current())) == []


def test_the_snapshot_and_the_reference_are_up_to_date():
    assert surface.current() == PROMISED, "run `make surface`"
    pages = [api_reference.INDEX, *api_reference.FOLDER.iterdir()]
    written = {page: page.read_text("utf-8") for page in pages}
    expected = api_reference.pages()
    stale = [page.name for page in expected | written if written.get(page) != expected.get(page)]
    assert stale == [], "run `make surface`"


def test_the_reference_has_every_word_of_every_docstring():
    def words(text):
        return set(re.findall(r"[^\W_]+", text)) - {"Args"}

    pages = "".join(api_reference.pages().values())
    entries = {}
    for name, entry in re.findall(r"^## `(\w+)`(.*?)(?=^## |\Z)", pages, re.DOTALL | re.MULTILINE):
        entries[name] = entries.get(name, set()) | words(entry)
    for module in surface.MODULES:
        for name, value in surface.exports(module).items():
            members = surface.members(value).values() if isinstance(value, type) else []
            for each in [value, *members]:
                is_documented = inspect.isroutine(each) or isinstance(each, property)
                if is_documented or (each is value and isinstance(value, type)):
                    assert words(each.__doc__ or "") <= entries[name], (name, each)


def test_what_counts_as_a_break():
    def broken_by(function):
        before = {"f": [*surface.promises(lambda a, b=0, *, c=0: None)]}
        return bool([*surface.breaks(before, {"f": [*surface.promises(function)]})])

    assert not broken_by(lambda a=0, b=0, d=0, *, c=0, e=0: None)
    assert broken_by(lambda b, a=0, *, c=0: None)
    assert broken_by(lambda a, b=0: None)
    assert broken_by(lambda a, b, *, c=0: None)
    assert broken_by(lambda a, b=0, *, c=0, d: None)
    assert [*surface.breaks({"GET /": []}, {})] == ["GET / is gone"]
