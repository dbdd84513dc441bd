"""`redact_recording`, which takes secrets and files out of a recording.

It walks every field of every record, and takes each string for text unless it is listed here as an
id or a setting. A field that is added later is therefore redacted without any change to this file.
"""

import json
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any, Literal, Protocol, get_origin

import msgspec
from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.errors import ConfigError
from tallyloop.core.hosted import Location, WebSearch
from tallyloop.core.limits import Limits
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Image,
    Imported,
    PromptPrefix,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from tallyloop.core.output import OutputFormat
from tallyloop.core.restriction import RecordedCall, ToolRestriction
from tallyloop.core.usage import CallRow
from tallyloop.core.view import View
from tallyloop.core.waiting import Decision
from tallyloop.replay.gaps import Gap, Gaps, find_gaps, key_of, texts_in
from tallyloop.replay.recording import Recording
from tallyloop.replay.redactor import PLACEHOLDER, Redact, Redactor

# The ids that tie records together, and the names and settings that come from the program's code.
_NOT_TEXT: dict[type, set[str]] = {
    AssistantMessage: {"origin"},
    CallRow: {"id", "run", "provider", "model", "purpose", "agent"},
    Decision: {"call"},
    Imported: {"format", "digest"},
    Limits: set(Limits.__struct_fields__),
    Location: {"country"},
    ToolCall: {"id"},
    ToolRestriction: {"allowed"},
    ToolResult: {"call_id", "type_name"},
    ToolSpec: {"name", "handoff"},
    WebSearch: {"allowed_domains", "blocked_domains"},
    r.CallClosed: {"call"},
    r.Cut: {"reason", "model"},
    r.Delegated: {"call"},
    r.Forked: {"handoffs"},
    r.HandoffMade: {"agent"},
    r.InputAppended: {"submission", "changed_by"},
    r.Replied: {"changed_by"},
    r.RunStarted: {"run", "agent"},
    r.Skipped: {"model"},
    r.ToolChecked: {"call"},
    r.ToolDispatched: {"call"},
    r.ToolSettled: {"changed_by", "error_seen_by"},
    r.ToolWaiting: {"call"},
    r.WindowLearned: {"model"},
}
# These fields name a session or a tool. A user or a model may have chosen that name.
_SESSION_FIELDS = {"session", "parent_session", "root_session"}
_CALLS = (ToolCall, RecordedCall)


def redact_recording(
    recording: Recording, redact: Redact | None = None, *, files: bool = True
) -> Recording:
    """Return a copy of a recording without its secrets. The copy notes which entries were changed.

    Args:
        recording: The recording, which is left as it is.
        redact: Gets each text, and returns what is to stand in its place. `redact_patterns` makes
            such a function. It is given keys and numbers in JSON too, each by itself, and each
            argument as `"key": value`.
        files: False leaves out every image and document. Otherwise images are kept as they are,
            and a document in whose text `redact` finds something is kept as redacted text alone.

    Raises:
        ConfigError: `redact` is not a function from text to text.

    Example:
        safe = redact_recording(recording, redact_patterns(r"[0-9]{16}"), files=False)
    """
    if redact is not None and not callable(redact):
        raise ConfigError("redact must be a function of text, such as redact_patterns('sk-.*').")
    redactor = Redactor(redact or _unchanged)
    names = _names_in(recording)
    pieces = _learn(recording, redactor, names)

    sessions = _session_ids(recording, redactor, names)
    rewriter = _RecordRewriter(redactor.redact, names, sessions, keeps_files=files)
    journals, redacted = {}, {}
    for session, entries in recording.journals.items():
        changed = set(recording.redacted.get(session, ()))
        journal = []
        for entry in entries:
            record = rewriter.record(entry.record, is_piece=entry.id in pieces)
            if record is not entry.record:
                changed.add(entry.seq)
            journal.append(replace(entry, record=record))
        journals[sessions[session]] = tuple(journal)
        if changed:
            redacted[sessions[session]] = frozenset(changed)
    return Recording(sessions[recording.session], journals, redacted, _gaps_in(recording, redactor))


def _unchanged(text: str) -> str:
    return text


def _gaps_in(recording: Recording, redactor: Redactor) -> Gaps:
    """Return the gaps that redaction leaves in the texts that come from the configuration."""
    texts: dict[str, None] = {}
    for entries in recording.journals.values():
        for entry in entries:
            if isinstance(entry.record, r.PrefixChanged | r.Forked):
                texts.update(dict.fromkeys(texts_in(entry.record.prefix)))
            elif isinstance(entry.record, r.RunStarted | r.HandoffMade):
                texts.update(dict.fromkeys(texts_in(entry.record.output)))
    # The key of a text that is now redacted further is dropped, as it would confirm a guess.
    intact = {key_of(text) for text in texts if redactor.redact(text) == text}
    gaps = {key: each for key, each in recording.gaps.items() if key in intact}
    for text in texts:
        redacted = redactor.redact(text)
        if redacted == text:
            continue
        key, found = key_of(redacted), find_gaps(text, redacted)
        if key_of(text) in recording.gaps or gaps.get(key, found) != found:
            # It was redacted before, or it stands for several originals, so all of it is a gap.
            known = (*recording.gaps.get(key_of(text), ()), *gaps.get(key, ()))
            spaces = len(redacted.split()) + sum(gap.spaces + 1 for gap in (*known, *found))
            found = (Gap(0, len(redacted), spaces),)
        gaps[key] = found
    return gaps


def _names_in(recording: Recording) -> set[str]:
    """Return the names of the tools that were offered, and the ids that sub-agents have."""
    names: set[str] = set()
    for entries in recording.journals.values():
        for entry in entries:
            match entry.record:
                case (
                    r.PrefixChanged(prefix=PromptPrefix(tools=tools))
                    | r.Forked(prefix=PromptPrefix(tools=tools))
                ):
                    names.update(tool.name for tool in tools)
                case r.ToolDispatched(call=call):
                    names.add(call)
    return names


def _learn(recording: Recording, redactor: Redactor, names: set[str]) -> set[str]:
    """Show the redactor every text. Return the ids of the replies that are pieces of one text."""

    def learn(text: str, *, is_piece: bool = False) -> str:
        redactor.learn(text)
        return text

    rewriter = _RecordRewriter(learn, names, {}, keeps_files=True)
    pieces: set[str] = set()
    for entries in recording.journals.values():
        for entry in entries:
            rewriter.record(entry.record)
        for replies in _continued_replies(entries):
            redactor.learn("".join(replies.values()))
            pieces.update(replies)
    return pieces


def _continued_replies(entries: tuple[r.Entry, ...]) -> Iterator[dict[str, str]]:
    """Yield the texts, by their entries' ids, of each answer that the output cap divided."""
    replies: dict[str, str] = {}
    for entry in entries:
        if type(entry.record) is r.Replied:
            replies[entry.id] = entry.record.message.text
            if entry.record.follow_up is None:
                if len(replies) > 1:
                    yield replies
                replies = {}
    if replies:
        yield replies


def _session_ids(recording: Recording, redactor: Redactor, names: set[str]) -> dict[str, str]:
    """Return the new id of each session. An application may name one after its user."""
    chosen = [session for session in recording.journals if session not in names]
    new_ids = _distinct([redactor.redact(session) or "session" for session in chosen])
    unchanged = {session: session for session in recording.journals}
    return unchanged | dict(zip(chosen, new_ids, strict=True))


def _distinct(texts: list[str]) -> list[str]:
    """Number the texts that redaction has made equal, so that none takes another's place."""
    taken, times = set(texts), dict.fromkeys(texts, 0)
    distinct = []
    for text in texts:
        times[text] += 1
        if times[text] == 1:
            distinct.append(text)
            continue
        while f"{text} {times[text]}" in taken:
            times[text] += 1
        distinct.append(f"{text} {times[text]}")
    return distinct


class _Rewrite(Protocol):
    def __call__(self, text: str, *, is_piece: bool = False) -> str: ...


class _RecordRewriter:
    """Rewrites all the text in a record. A value in which nothing changes is returned itself."""

    def __init__(
        self, rewrite: _Rewrite, names: set[str], sessions: dict[str, str], *, keeps_files: bool
    ) -> None:
        self._rewrite = rewrite
        self._names = names
        self._sessions = sessions
        self._keeps_files = keeps_files
        self._is_piece = False
        self._is_in_schema = False

    def record(self, record: r.Record, *, is_piece: bool = False) -> r.Record:
        """Rewrite a record. With `is_piece`, a secret may go on in the reply before or after."""
        self._is_piece = is_piece
        rewritten: r.Record = self._value(record)
        return rewritten

    def _text(self, text: str, *, is_piece: bool = False) -> str:
        rewritten = self._rewrite(text, is_piece=is_piece)
        return text if rewritten == text else rewritten

    def _value(self, value: Any, *, is_json: bool = False) -> Any:
        """In free-form JSON a number may be a secret too. Elsewhere it is a count or a position."""
        if isinstance(value, Enum | bool):
            return value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, int | float) and is_json:
            text = self._text(str(value))
            return value if text == str(value) else text
        if isinstance(value, tuple | list):
            items = [self._value(item, is_json=is_json) for item in value]
            return value if _are_same(items, value) else type(value)(items)
        if isinstance(value, dict):
            return self._dict(value, is_json=is_json)
        if isinstance(value, Image | Document):
            return self._file(value)
        if isinstance(value, msgspec.Struct):
            return self._struct(value)
        return value

    def _dict(self, value: dict[Any, Any], *, is_json: bool) -> dict[Any, Any]:
        keys = [self._value(key) for key in value]
        items = [self._value(item, is_json=is_json) for item in value.values()]
        if not self._is_in_schema:
            items = [self._beside_key(key, item) for key, item in zip(value, items, strict=True)]
        if not _are_same(keys, value):
            keys = _distinct(keys)
        elif _are_same(items, value.values()):
            return value
        return dict(zip(keys, items, strict=True))

    def _beside_key(self, key: Any, item: Any) -> Any:
        """Return the placeholder for a value that is found only as `"key": value`, or else it."""
        if not isinstance(key, str) or type(item) not in (str, int, float) or item == PLACEHOLDER:
            return item
        key_json, item_json = (json.dumps(each, ensure_ascii=False) for each in (key, item))
        for separator in (": ", ":"):
            if not self._text(key_json + separator + item_json).endswith(item_json):
                # What is found in the value alone has been dealt with, whatever it has become.
                return PLACEHOLDER if self._text(item_json) == item_json else item
        return item

    def _struct(self, given: msgspec.Struct) -> Any:
        value = self._with_text_joined(given) if isinstance(given, AssistantMessage) else given
        kind: type = type(value)
        changes = {}
        for name, is_json in _text_fields(kind):
            old = getattr(value, name)
            self._is_in_schema = isinstance(value, ToolSpec | OutputFormat)
            new = self._field(value, name, old, is_json=is_json)
            if new is not old:
                changes[name] = new
        if not changes:
            return value
        if imported := changes.get("imported") or getattr(value, "imported", None):
            # Its hash would confirm a guess at the secret. Without one, it is taken for edited.
            changes["imported"] = replace(imported, digest="")
        return replace(value, **changes)

    def _field(self, owner: msgspec.Struct, name: str, value: Any, *, is_json: bool) -> Any:
        if name in _SESSION_FIELDS and value in self._sessions:
            return value if self._sessions[value] == value else self._sessions[value]
        if name == "name" and isinstance(owner, _CALLS) and value in self._names:
            return value
        if name == "cuts_for" and isinstance(owner, View):  # Its keys are the names of models.
            cuts = {model: self._value(own) for model, own in value.items()}
            return value if _are_same(list(cuts.values()), value.values()) else cuts
        if self._is_piece and isinstance(owner, AssistantMessage | Text) and type(value) is str:
            return self._text(value, is_piece=True)
        return self._value(value, is_json=is_json)

    def _with_text_joined(self, reply: AssistantMessage) -> AssistantMessage:
        """Join a reply's text parts if a secret lies across them, as a citation may divide one."""
        texts = [part for part in reply.parts if isinstance(part, Text)]
        if len(texts) < 2 or self._text(reply.text) == "".join(self._text(t.text) for t in texts):
            return reply
        joined = Text(reply.text, citations=reply.citations)
        parts = [joined if part is texts[0] else part for part in reply.parts]
        others = [part for part in parts if part is joined or not isinstance(part, Text)]
        return replace(reply, content=others, imported=None)

    def _file(self, file: File) -> File | Text:
        if isinstance(file, Image):
            return file if self._keeps_files else Text("[An image was left out.]")
        name = self._text(file.name)
        if not self._keeps_files:
            return Text(
                f"[The document {name} was left out.]" if name else "[A document was left out.]"
            )
        text = self._text(file.text)
        if text != file.text:
            return Document(text.encode(errors="replace"), name)
        return file if name is file.name else replace(file, name=name)


@cache
def _text_fields(kind: type) -> tuple[tuple[str, bool], ...]:
    """Return the name of each field that may have text, and whether it is free-form JSON."""
    return tuple(
        (field.name, field.type in (dict[str, Any], dict[str, Any] | None))
        for field in msgspec.structs.fields(kind)
        if field.name not in _NOT_TEXT.get(kind, ()) and get_origin(field.type) is not Literal
    )


def _are_same(new: list[Any], old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))
