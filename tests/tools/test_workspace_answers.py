"""A workspace tool never reports success, or that it found nothing, when that would mislead."""

import os

import pytest
from tool_rig import use

from tallyloop import Workspace
from tallyloop.testing import call
from tallyloop.tools.workspace.search import MAX_FILE_BYTES, Walk

posix = pytest.mark.skipif(os.name != "posix", reason="needs links and POSIX names")
TREE = "a.py b.md app/[id]/page.tsx node_modules/x/i.js src/c.py src/deep/d.txt src/deep/e.py"
LATIN = "name=Müller\ncity=TODO\n".encode("latin-1")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return folder


@pytest.fixture
def do(folder):
    async def do(name, **arguments):
        return (await use(Workspace(folder), call(name, **arguments)))[0]

    return do


@pytest.fixture
def tree(folder):
    for name in TREE.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("needle\n")


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("./src/c*.py", "src/c.py"),
        ("src//c*.py", "src/c.py"),
        ("src\\c*.py", "src/c.py"),
        ("ROOT/src/c*.py", "src/c.py"),
        ("*.{txt,md}", "b.md src/deep/d.txt"),
        ("*.{txt, md}", "b.md src/deep/d.txt"),
        ("{a.py,src/{c,deep/e}.py}", "a.py src/c.py src/deep/e.py"),
        ("**", "a.py b.md app/[id]/page.tsx src/c.py src/deep/d.txt src/deep/e.py"),
        ("**/src/**/e.py", "src/deep/e.py"),
        ("src", "src/c.py src/deep/d.txt src/deep/e.py"),
        ("deep/", "src/deep/d.txt src/deep/e.py"),
        ("**/deep", "src/deep/d.txt src/deep/e.py"),
        ("[^a].md", "b.md"),
        ("app/[id]/*.{ts,tsx}", "app/[id]/page.tsx"),
        ("node_modules/**/*.js", "node_modules/x/i.js"),
    ],
)
async def test_a_glob_is_understood_as_models_write_it(folder, tree, do, glob, expected):
    glob = glob.replace("ROOT", str(folder.resolve()))
    assert (await do("list_files", glob=glob)).text.split() == expected.split()
    found = await do("search_files", pattern="needle", glob=glob)
    assert found.text == "".join(f"{name}:1: needle\n" for name in expected.split())


@pytest.mark.parametrize(
    "glob",
    [
        *("*.py,*.md", "*.py *.md", "*.py|*.md", "!*.md", "*.@(py|md)", r".*\.py", ".*py"),
        *("*.{py,md", "[ab.py", "{a..c}.py", "../work/*.py", "/src/*.py", "{a,b}" * 40, "*" * 2000),
    ],
    ids=lambda glob: glob[:20],
)
async def test_a_glob_that_is_not_understood_is_an_error(tree, do, glob):
    for result in (
        await do("list_files", glob=glob),
        await do("search_files", pattern="needle", glob=glob),
    ):
        assert result.status == "error" and "the glob" in result.text


async def test_a_glob_that_matches_nothing_says_what_was_not_looked_at(tree, do):
    listed = await do("list_files", glob="*.js")
    assert listed.status == "ok"
    assert listed.text.startswith("No files.\n[Left out, unless given as `path`: node_modules]")
    found = await do("search_files", pattern="needle", glob="*.js")
    assert found.status == "error"
    assert "nothing was searched" in found.text and "node_modules" in found.text


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"two\nthree", r"f:2: two\nthree"),
        ("o\nt", r"f:2: two\nthree|f:4: two\nten"),
        (r"(?s)^three.*?ten$", r"f:3: three\ntwo\nten"),
        (r"one[\s\S]+?wo", r"f:1: one\ntwo"),
        (r"^t[^\n]*o$", "f:2: two|f:4: two"),
        (r"e\n", "f:1: one|f:3: three"),
        ("n$", "f:5: ten"),
    ],
)
async def test_a_pattern_may_span_lines(folder, do, line_end, pattern, expected):
    (folder / "f").write_text("one\ntwo\nthree\ntwo\nten", "utf-8-sig", newline=line_end)
    assert (await do("search_files", pattern=pattern)).text.splitlines() == expected.split("|")


async def test_a_search_for_carriage_returns_finds_them(folder, do):
    (folder / "f").write_bytes(b"one\ntwo\r\n")
    for pattern in (r"\r$", r"\r\n"):
        assert (await do("search_files", pattern=pattern)).text == "f:2: two\\r\n"


async def test_a_pattern_that_was_meant_otherwise_gets_a_hint(folder, do):
    (folder / "f").write_text("total = add(a)\n" + "x" * 300 + "middle" + "x" * 300)

    async def search(pattern):
        return (await do("search_files", pattern=pattern)).text

    assert "is in f as plain text" in await search("add(a)")
    assert r"\| was taken as a plain |" in await search(r"total\|sum")
    assert await search("sum") == "No matches."
    assert await search("middle") == f"f:2: [...]{'x' * 100}middle{'x' * 94}[...]\n"


@posix
async def test_a_search_names_what_it_left_out(folder, do):
    (folder / "text").write_text("hay\n")
    (folder / "latin").write_bytes(LATIN)
    (folder / "binary").write_bytes(b"\0needle")
    (folder / "wide").write_text("针", "utf-16")
    (folder / "huge").write_bytes(b"x" * (MAX_FILE_BYTES + 1))
    (folder / ".venv").mkdir()
    for number in range(7):
        (folder / f"link{number}").symlink_to(".venv" if number else "text")
    always = {
        "[Left out, as links are not followed: link1, link2, link3, link4, link5 and 2 more]",
        "[Left out, as over 16 MiB: huge]",
        "[Left out, as UTF-16: wide]",
    }
    latin = "[Left out, where their bytes are not UTF-8: latin]"
    routine = {
        "[Left out, unless given as `path`: .venv]",
        "[Left out, as binary or UTF-16: binary]",
    }
    for pattern, expected in [
        ("needle", {"No matches.", *always, latin, *routine}),
        ("hay", {"text:1: hay", *always}),
        ("hay|Müller", {"text:1: hay", *always, latin}),
    ]:
        assert set((await do("search_files", pattern=pattern)).text.splitlines()) == expected
    assert (await do("search_files", pattern="needle", path="binary")).status == "error"


def test_a_walk_names_a_folder_that_it_cannot_read(folder, tree, monkeypatch):
    scandir = os.scandir

    def guarded(path):  # Permissions would not stop root.
        if os.path.basename(path) == "deep":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        walk = Walk(folder, folder, ["*.py"])
        assert [file.name for file in walk] == ["a.py", "c.py"]
        with pytest.raises(PermissionError):
            list(Walk(folder / "src/deep", folder, ["*"]))
    assert walk.notes(found_any=True) == ["[Left out, as unreadable (Permission denied): src/deep]"]


async def test_a_file_never_gets_two_encodings_or_loses_characters(folder, do):
    (file := folder / "f").write_bytes(LATIN)
    shown = (await do("read_file", path="f")).text
    assert shown.startswith("name=M\ufffdller\ncity=TODO\n[The file is not UTF-8.")
    for result in (
        await do("edit_file", path="f", old="TODO", new="Köln"),
        await do("edit_file", path="f", old="M\ufffdller", new="Miller"),
        await do("write_file", path="f", content="name=M\ufffdller\n"),
    ):
        assert result.status == "error" and "not UTF-8" in result.text
    assert file.read_bytes() == LATIN
    await do("edit_file", path="f", old="TODO", new="Bonn")
    assert file.read_bytes() == LATIN.replace(b"TODO", b"Bonn")


@pytest.mark.parametrize(
    ("before", "remark", "after"),
    [
        (LATIN, " It was not UTF-8, and now is.", "Köln\n"),
        ("a\n".encode("utf-16"), " It was not UTF-8, and now is.", "Köln\n"),
        (b"a\r\n", " Its lines still end in CRLF.", "Köln\r\n"),
        ("ü\n".encode(), "", "Köln\n"),
    ],
)
async def test_a_write_says_what_the_model_would_not_expect(folder, do, before, remark, after):
    (folder / "f").write_bytes(before)
    assert (await do("write_file", path="f", content="Köln\n")).text == f"Replaced f.{remark}"
    assert (folder / "f").read_bytes() == after.encode()


@posix
async def test_a_real_name_may_have_a_backslash(folder, do):
    (folder / "a\\b").mkdir()
    assert (await do("write_file", path="a\\b/c", content="x")).status == "ok"
    assert (folder / "a\\b/c").read_text() == "x"
