"""Turns a glob, as models write them, into patterns for `fnmatch`."""

import re
from pathlib import Path, PurePosixPath

from tallyloop.tools.workspace.refusal import Refused

SYNTAX = (
    "A glob matches a whole name or path, in the same letter case. It may have *, **, ?, [abc] and "
    "{a,b}, as in src/**/*.{py,md}."
)
_MAX_GLOB_CHARS = 1000
_MAX_PATTERNS = 256
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
# These are signs of a list, a negation, a range, a regular expression or an unclosed bracket.
_OTHER_SYNTAX = re.compile(r"[\s,|(){}^$]|^!|\.\.|^\.[*+].|\[[^\]]*$|\[:")


def patterns_of(glob: str, root: Path) -> list[str]:
    """Return patterns, one of which a file's name or path must match for the glob to match it.

    Raises:
        Refused: The glob is too large, or leads out of the folder that it is applied to.
    """
    if len(glob) > _MAX_GLOB_CHARS:
        raise Refused(f"the glob is over the limit of {_MAX_GLOB_CHARS} characters.")
    relative = glob.replace("\\", "/").replace(f"{root.as_posix()}/", "./")
    # In fnmatch a star also matches slashes, so */ stands for one folder or more.
    choices = _expand_braces(relative.replace("**/", "{,*/}").replace("[^", "[!"))
    # Some names have braces or brackets in them, as app/[id]/page.tsx does.
    choices.append(relative)
    choices += [choice.replace("[", "[[]") for choice in choices]
    patterns = set()
    for choice in choices:
        path = PurePosixPath(choice)
        if path.is_absolute() or ".." in path.parts:
            raise Refused(
                "the glob must be relative to the workspace, with no .. in it. "
                "Give the folder as `path`."
            )
        pattern = path.as_posix() if path.parts else "*"
        patterns.add(pattern)
        if choice.endswith("/") or "*" not in path.name:  # It may name a folder.
            patterns.add(f"{pattern}/*")
            if len(path.parts) == 1:
                patterns.add(f"*/{pattern}/*")
    return sorted(patterns)


def require_known_syntax(glob: str) -> None:
    """Refuse a glob that has matched nothing, if it seems to be written in another syntax.

    This cannot be asked beforehand, because a file's name may have any of those characters.
    """
    choices = _expand_braces(glob.replace("[^", "[!"))
    if "\\" in glob or any(_OTHER_SYNTAX.search(choice) for choice in choices):
        raise Refused(
            f"the glob {glob!r} matches no file, and may not have been understood. {SYNTAX}"
        )


def _expand_braces(glob: str) -> list[str]:
    """Return the glob once for each way to choose among the alternatives in its braces."""
    expanded: list[str] = []
    waiting = [glob]
    while waiting:
        text = waiting.pop()
        if braces := _INNERMOST_BRACES.search(text):
            before, after = text[: braces.start()], text[braces.end() :]
            waiting += [before + choice.strip() + after for choice in braces[1].split(",")]
        else:
            expanded.append(text)
        if len(expanded) + len(waiting) > _MAX_PATTERNS:
            raise Refused(f"the glob has over {_MAX_PATTERNS} alternatives. Use a simpler one.")
    return expanded
