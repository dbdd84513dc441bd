"""Turns a tool's definition, or a query, into the words by which the two are matched."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import regex

# These scripts put no space between words, or in Korean none before a word's particles.
_UNSPACED = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"&&[\p{L}\p{M}]]"
)
_RUN = regex.compile(rf"(?V1)(?P<unspaced>{_UNSPACED}+)|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+")
# This is where a word starts inside "getUser" or "HTTPServer", but not inside "URLs".
_INNER_START = regex.compile(r"(?<=[\p{Ll}\p{N}])(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})")
# `normalize` takes quadratic time over a run of combining marks, and no word has this many.
_PILE_OF_MARKS = regex.compile(r"\p{M}{32,}")
# Writers often leave out Greek accents, Arabic and Hebrew vowel signs, and the dots of Cyrillic yo.
# SQLite removes only the accents of Latin letters.
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Greek}\p{Arabic}\p{Hebrew}\u0415\u0435])\p{Mn}+")

# Questions are full of these and definitions are not, so BM25 would take them for rare words.
_STOP_WORDS_AS_TEXT = """
    a about am an and any are as at be been but by can could d do does for from had has have he her
    him his how i if in into is it its ll m me my of on or our please re s she should so some t than
    that the their them then there these they this those to us ve was we were what when where which
    who will with would you your
"""
_STOP_WORDS = frozenset(_STOP_WORDS_AS_TEXT.split())


class ToolText(NamedTuple):
    """The texts of one tool, each as its words with spaces between them."""

    name: str
    description: str
    parameter_names: str
    parameter_descriptions: str
    choices: str


def words_in(text: str) -> list[str]:
    """Return the words of a text in small letters, without the commonest English ones.

    An identifier such as "getUser" gives its parts and itself. Text in a script without spaces
    gives each character and each pair of neighbours. A word has only letters, marks and digits.
    """
    words: list[str] = []
    for run in _RUN.finditer(_normalised(text)):
        letters = run[0]
        if run["unspaced"]:
            words += letters
            words += (letters[start : start + 2] for start in range(len(letters) - 1))
        elif letters.islower():
            words.append(letters)
        else:
            parts = _INNER_START.split(letters)
            words += parts
            if len(parts) > 1:
                words.append(letters)
    return [word for word in map(str.casefold, words) if word not in _STOP_WORDS]


def _normalised(text: str) -> str:
    """Return the text with one spelling for each letter, and without its optional marks."""
    decomposed = unicodedata.normalize("NFKD", _PILE_OF_MARKS.sub("", text))
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", decomposed))


def text_of(name: str, description: str, schema: object) -> ToolText:
    """Return what a tool can be found by. `schema` is any decoded JSON, since it may be invalid."""
    names: list[str] = []
    descriptions: list[str] = []
    choices: list[str] = []
    for node in _objects_in(schema):
        if isinstance(properties := node.get("properties"), dict):
            names += properties
        if isinstance(described := node.get("description"), str):
            descriptions.append(described)
        allowed = node.get("enum", [node.get("const")])
        if isinstance(allowed, list):
            choices += (value for value in allowed if isinstance(value, str))
    texts = (name, description, " ".join(names), " ".join(descriptions), " ".join(choices))
    return ToolText(*(" ".join(words_in(text)) for text in texts))


def _objects_in(value: object) -> Iterator[dict[str, object]]:
    """Yield every JSON object within a value, at any depth."""
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node
