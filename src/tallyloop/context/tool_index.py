"""Ranks tools for a query with SQLite's full-text index, FTS5.

An index is kept as the bytes of its database, and each search opens a copy of its own in memory.
So no connection is shared between threads, or inherited by a forked process.
"""

import sqlite3
import threading
from contextlib import closing
from functools import lru_cache

from tallyloop import _fork
from tallyloop.context.tool_words import ToolText, text_of, words_in
from tallyloop.core import codec

# Only this much of the start of a query is read.
MAX_QUERY_CHARS = 2000

# The words are split already, so the tokenizer must not split them again at a combining mark.
_CREATE = f"""
    CREATE VIRTUAL TABLE tools USING fts5(
        {", ".join(ToolText._fields)}, content='',
        tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
    )
"""
_INSERT = f"INSERT INTO tools (rowid, {', '.join(ToolText._fields)}) VALUES (?, ?, ?, ?, ?, ?)"
# The numbers weigh the fields of `ToolText`, in their order. The earlier tool wins a tie.
_SEARCH = """
    SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 2, 1, 0.5, 0.3, 1), rowid
"""

_build_lock = threading.Lock()


def ranked(definitions: tuple[bytes, ...], query: str) -> list[int]:
    """Return the positions of the tools that share a word with `query`, the best match first.

    This blocks, and the first search of a catalogue builds its index.

    Args:
        definitions: For each tool, its name, description and schema as a JSON array.
        query: Any text. Nothing in it is read as FTS5's syntax.
    """
    words = dict.fromkeys(words_in(query[:MAX_QUERY_CHARS]))
    if not words:
        return []
    any_word = " OR ".join(f'"{word}"' for word in words)
    with _fork.Uninterrupted():
        with _build_lock:
            index = _index_of(definitions)
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(index)
            return [position for (position,) in database.execute(_SEARCH, (any_word,))]


@lru_cache(maxsize=32)
def _index_of(definitions: tuple[bytes, ...]) -> bytes:
    """Build an index. It is cached by content, since each session may get new tool objects."""
    rows = (
        (position, *text_of(*codec.loads(definition, codec.ANY)))
        for position, definition in enumerate(definitions)
    )
    with closing(sqlite3.connect(":memory:")) as database:
        with database:
            database.execute(_CREATE)
            database.executemany(_INSERT, rows)
        return database.serialize()
