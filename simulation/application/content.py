"""The texts and files that clients, tools, hooks and verdicts all have to agree on."""

from dataclasses import dataclass

from tallyloop import Document, Image

# The hooks remove this from prompts, results and exceptions. It is planted only if there are hooks.
SECRET = "hunter2"
# The hooks refuse an input or an answer with the first word, and send back one with the second.
FORBIDDEN, SLOPPY = "forbidden", "sloppy"
# Every result has this NUL and this lone surrogate, which must be stored exactly.
AWKWARD = "\0\ud800"
# These are the values of a tool's `note` argument, as `before_tool` and an approver leave it.
HOOKED, EDITED = "hooked", "edited"

# There are few files, so that sessions share them.
FILES = (
    Image(b"\x89PNG\r\n\x1a\n" + bytes(range(40))),
    Image(b"\x89PNG\r\n\x1a\n" + bytes(range(40, 80))),
    Document(b"The terms of sale. " * 20, "terms.txt"),
    Document(b"A long report. " * 300, "report.txt"),
)

RESULT_CAP_TOKENS = 300
DOMAINS = ("example.org",)
# A session that has gone live from a recording may run only these tools.
ALLOWED_LIVE = ("look_up", "refund", "delegate")


@dataclass
class Answer:
    """The type of a typed answer."""

    text: str


def count_tokens(text: str) -> int:
    """The tokenizer of the simulated models."""
    return len(text) // 4


def number_of(tag: str) -> int:
    """Return the number in a tool call's tag, by which hooks choose what to do with the call."""
    return int(tag.removeprefix("t"))


def ruling_on(tag: str | None) -> str | None:
    """Return what `before_tool` does with the call that has this tag, if it does anything."""
    if tag is None:
        return None
    number = number_of(tag) % 20
    if number in (3, 7, 11, 15):
        return "change"
    return {5: "block", 9: "fail", 17: "end the run"}.get(number)
