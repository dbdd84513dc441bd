"""The messages of a conversation and the prefix before them, in a form that is no provider's.

These types are stored, so a field may be added with a default but never renamed or removed.

An `opaque` field contains data that a provider needs to get back with that part, such as a
signature. It is sent only to the model that the reply's `origin` names.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property
from hashlib import sha256
from types import NoneType
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tallyloop.core.hosted import HostedTool
from tallyloop.core.text import byte_size, decode_text_file, excerpt

_IMAGE_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)
# Readers look for a PDF's header and its last line within this many bytes of each end.
_PDF_MARGIN = 1024


class Value(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """The base of immutable values. Fields that have their default are not stored."""


class Stop(StrEnum):
    """Why a reply or a run ended.

    Attributes:
        END_TURN: The model finished its answer.
        TOOL_USE: The model asked for tools to be run.
        MAX_TOKENS: The output cap cut the reply off.
        REFUSAL: The model declined, or the provider blocked the reply.
        OTHER: The provider gave some other reason.
        PAUSED: Tool calls wait for a decision. Only a run stops for this.
        LIMIT: One of the run's `Limits` was reached. Only a run stops for this.
    """

    END_TURN = "end_turn"
    TOOL_USE = "tool_use"
    MAX_TOKENS = "max_tokens"
    REFUSAL = "refusal"
    OTHER = "other"
    PAUSED = "paused"
    LIMIT = "limit"


class ToolStatus(StrEnum):
    """What became of a tool call.

    Attributes:
        OK: The tool ran and returned a result.
        ERROR: The tool failed, or the call was invalid.
        NOT_RUN: The tool never started, so it had no effect.
        UNKNOWN: The tool started and its end was not seen, so it may or may not have had an effect.
        DENIED: A person denied the call, or a hook blocked it.
    """

    OK = "ok"
    ERROR = "error"
    NOT_RUN = "not_run"
    UNKNOWN = "unknown"
    DENIED = "denied"


class Citation(Value, frozen=True):
    """A source that a provider gives for some of a reply's text.

    Attributes:
        url: The source's address. It is empty for a file or a document.
        title: The source's title or file name, if that was given.
        quote: The passage of the source that is relied on, if that was given.
        start: Where the supported text starts, in characters of the `text` of whatever has this
            citation: a `Text` part, a reply or an outcome.
        end: Where it ends. Only in a `Text` part can this be `None`, which is the end of the part.
    """

    url: str = ""
    title: str = ""
    quote: str = ""
    start: int = 0
    end: int | None = None

    def placed(self, offset: int, length: int) -> "Citation":
        """Return this citation of a text of `length`, once that is at `offset` in a longer one."""
        end = length if self.end is None else min(max(self.end, 0), length)
        return replace(self, start=offset + min(max(self.start, 0), end), end=offset + end)


class Text(Value, frozen=True, tag="text"):
    """A part of a message that is plain text.

    Attributes:
        text: The text.
        opaque: Data that the provider needs to get back with this part, such as a signature.
        citations: In a reply, the sources that the provider gives for it.
    """

    text: str
    opaque: dict[str, Any] | None = None
    citations: tuple[Citation, ...] = ()

    def __post_init__(self) -> None:
        # A subclass of str could not be stored. `str()` would call the subclass's own `__str__`.
        force_setattr(self, "text", str.__str__(self.text))


class _File(Value, frozen=True, dict=True):
    """What images and documents have in common."""

    data: bytes

    def __post_init__(self) -> None:
        # A subclass of bytes could not be stored, so it is turned into a plain one.
        force_setattr(self, "data", bytes(self.data))

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its bytes in hexadecimal, under which a store keeps them."""
        return sha256(self.data).hexdigest()


class Image(_File, frozen=True, tag="image"):
    """A part of a message that is an image, in one of the formats that providers accept.

    Attributes:
        data: The bytes of a PNG, JPEG, GIF or WebP file.

    Raises:
        ValueError: `data` is not bytes, or does not start like such a file.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not self.media_type:
            raise ValueError("An Image takes the bytes of a PNG, JPEG, GIF or WebP file.")
        super().__post_init__()

    @property
    def media_type(self) -> str:
        """The media type that the first bytes show, such as "image/png"."""
        match = _IMAGE_SIGNATURE.match(self.data)
        return f"image/{match.lastgroup}" if match else ""

    def __repr__(self) -> str:
        return f"[{self.media_type}, {len(self.data):,} bytes]"


def is_image(data: bytes) -> bool:
    """Say whether `data` starts like a file that `Image` takes."""
    return _IMAGE_SIGNATURE.match(data) is not None


class Document(_File, frozen=True, tag="document"):
    """A part of a message that is a PDF or a text file.

    Making one parses nothing. A session reads it when it is given it, and refuses it then if it
    cannot be used. Two documents are equal if they have the same bytes and name.

    Attributes:
        data: The file's bytes.
        name: The file's name, which the model is told.
        pages: How many pages a PDF has. It is filled in when the PDF is read.
        extracted: The text of a PDF, which is empty for a scan. It is `None` until the PDF is read,
            and is stored so that no PDF is read twice.

    Raises:
        ValueError: `data` is not bytes, or another field is not of its type.

    Example:
        UserMessage(["What is the total?", Document(path.read_bytes(), name=path.name)])
    """

    name: str = ""
    pages: int = 0
    extracted: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not isinstance(self.name, str):
            raise ValueError(
                "A Document takes a file's bytes, and its name as a string: "
                "Document(path.read_bytes(), name=path.name)."
            )
        # A value of another type would be stored, and its session could not be opened again.
        if type(self.pages) is not int or type(self.extracted) not in (str, NoneType):
            raise ValueError("Give a Document only its bytes and its name. The rest is filled in.")
        super().__post_init__()
        force_setattr(self, "name", str.__str__(self.name))

    @cached_property
    def is_pdf(self) -> bool:
        """Whether the bytes are a PDF's. Any other document is taken for a text file."""
        start = self.data[:_PDF_MARGIN]
        if start.removeprefix(BOM_UTF8).lstrip().startswith(b"%PDF-"):
            return True
        # Other bytes may come before the header. But a text may merely mention it, and an archive
        # may contain it.
        has_both_ends = b"%PDF-" in start and self.data[-_PDF_MARGIN:].rstrip().endswith(b"%%EOF")
        return has_both_ends and b"endobj" in self.data

    @property
    def media_type(self) -> str:
        """Either "application/pdf" or "text/plain"."""
        return "application/pdf" if self.is_pdf else "text/plain"

    @property
    def text(self) -> str:
        """The text of a text file, or that of a PDF which has been read."""
        if self.is_pdf:
            return self.extracted or ""
        return self._decoded

    @cached_property
    def _decoded(self) -> str:
        return decode_text_file(self.data, errors="replace")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Document) and (self.name, self.data) == (other.name, other.data)

    def __ne__(self, other: object) -> bool:  # A struct's own would compare every field.
        return not self == other

    def __hash__(self) -> int:
        return hash((self.name, self.data))

    def __repr__(self) -> str:
        name = excerpt(self.name, 100) or "document"
        return f"[{name}, {self.media_type}, {len(self.data):,} bytes]"


class Thinking(Value, frozen=True, tag="thinking"):
    """A part of a reply that is the model's reasoning, or a summary of it.

    Attributes:
        text: The readable reasoning. It may be empty.
        opaque: Data that the provider needs to get back, such as the encrypted reasoning.
    """

    text: str
    opaque: dict[str, Any] | None = None


class Opaque(Value, frozen=True, tag="opaque"):
    """A part of a reply that only its provider understands, such as the trace of a hosted tool.

    Attributes:
        opaque: The provider's data, which is sent back only to the model that wrote it.
        tool: If it is a use of a hosted tool, "web_search" or "code_execution".
        summary: What that tool was asked, such as a query or code, for people to read.
    """

    opaque: dict[str, Any]
    tool: str = ""
    summary: str = ""


class ToolCall(Value, frozen=True, tag="tool_call"):
    """A part of a reply that asks for a tool to be run.

    Attributes:
        name: The tool's name.
        arguments: The arguments, or `None` if they were cut off or are not a JSON object.
        id: tallyloop's own id for the call. Results and decisions refer to this.
        provider_id: The id that the provider gave the call. It may be missing or repeated, so
            nothing is tracked by it.
        raw_arguments: What the model wrote, if `arguments` is `None`.
        opaque: Data that the provider needs to get back with this part, such as a signature.
    """

    name: str
    arguments: dict[str, Any] | None
    id: str = ""
    provider_id: str = ""
    raw_arguments: str = ""
    opaque: dict[str, Any] | None = None


class Imported(Value, frozen=True):
    """How a message was written in another format, so that it can be exported as it came.

    `tallyloop.convert` makes and reads this. No model is ever sent any of it.

    Attributes:
        format: The format that `item` is in.
        item: The original JSON object, with null in place of the message's own texts and files.
        slots: For each of those, its number within the message and its path in `item`.
        digest: A hash of the message, which shows whether it has been changed since.
        continues: Whether `item` was one message together with that of the message before.
        stand_in: Whether this is a result that was made for a call that had none.
    """

    format: str
    item: dict[str, Any]
    slots: tuple[tuple[int, tuple[str | int, ...]], ...]
    digest: str
    continues: bool = False
    stand_in: bool = False


Part: TypeAlias = Text | Thinking | ToolCall | Opaque
File: TypeAlias = Image | Document
Content: TypeAlias = str | Sequence[Text | File]


def _normalise_content(message: "_Input | AssistantMessage", allowed: tuple[type, ...]) -> None:
    """Give equal content one form: a string for plain text, and otherwise a tuple of parts."""
    content = message.content
    if type(content) is str:
        return
    if isinstance(content, dict) or not hasattr(content, "__iter__"):
        raise TypeError(
            f"a {type(message).__name__} cannot hold a {type(content).__name__}. "
            "Give it text, as json.dumps makes."
        )
    given = [content] if isinstance(content, str) else content
    parts: list[Part | File] = []
    for part in given:
        if isinstance(part, str):
            parts.append(Text(part))
        elif isinstance(part, allowed):
            parts.append(part)
        else:
            raise TypeError(f"a {type(message).__name__} cannot hold a {type(part).__name__}")
    if not parts:
        force_setattr(message, "content", "")
    elif len(parts) == 1 and isinstance(parts[0], Text) and _is_plain(parts[0]):
        force_setattr(message, "content", parts[0].text)
    else:
        force_setattr(message, "content", tuple(parts))


def _is_plain(text: Text) -> bool:
    return not (text.opaque or text.citations)


class _Input(Value, frozen=True, tag_field="role"):
    """What the messages that a model reads, but does not write, have in common."""

    content: Content

    def __post_init__(self) -> None:
        allowed = (Text,) if isinstance(self, SystemMessage) else (Text, Image, Document)
        _normalise_content(self, allowed)

    @property
    def parts(self) -> Sequence[Text | File]:
        """The content as a sequence of parts, even if it is a plain string."""
        return (Text(self.content),) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        """The text parts, joined with blank lines. Images and documents are left out."""
        if isinstance(self.content, str):
            return self.content
        return "\n\n".join(part.text for part in self.content if isinstance(part, Text))

    @property
    def images(self) -> list[Image]:
        """The images in the content, in order."""
        return [file for file in self.files if isinstance(file, Image)]

    @property
    def documents(self) -> list[Document]:
        """The documents in the content, in order."""
        return [file for file in self.files if isinstance(file, Document)]

    @property
    def files(self) -> list[File]:
        """The images and documents in the content, in order."""
        if isinstance(self.content, str):
            return []
        return [part for part in self.content if not isinstance(part, Text)]

    @property
    def size(self) -> int:
        """The size in bytes of the text, as UTF-8, and the files together."""
        if isinstance(self.content, str):
            return byte_size(self.content)
        return byte_size(self.text) + sum(len(file.data) for file in self.files)


class UserMessage(_Input, frozen=True, tag="user"):
    """Input for the model.

    Attributes:
        content: A string, or a sequence of `Text`, `Image` and `Document` parts.
        automatic: Whether tallyloop wrote it in the user's place, as when it asks the model to
            continue a reply.
        imported: How it was written, if `tallyloop.convert` read it from another format.

    Raises:
        TypeError: The content has a part of another kind.
    """

    automatic: bool = False
    imported: Imported | None = None


class SystemMessage(_Input, frozen=True, tag="system"):
    """An observation from the runtime, placed in the history at the point where it was made.

    Attributes:
        content: A string, or a sequence of `Text` parts.
        imported: How it was written, if `tallyloop.convert` read it from another format.

    Raises:
        TypeError: The content has a part of another kind.
    """

    imported: Imported | None = None


class ToolResult(_Input, frozen=True, tag="tool"):
    """The one answer to a `ToolCall`.

    Attributes:
        content: A string, or a sequence of `Text`, `Image` and `Document` parts.
        call_id: The `id` of the call that it answers. A tool or a hook may leave it out.
        status: What became of the call.
        imported: How it was written, if `tallyloop.convert` read it from another format.
        metadata: Plain data for the application. It is stored, and never sent to a model.
        final: Whether this result, if it is "ok", is the run's answer.
        type_name: For a final tool, the name of the class that it returned, which tells the members
            of a union apart.

    Raises:
        TypeError: The content has a part of another kind.
    """

    call_id: str = ""
    status: ToolStatus = ToolStatus.OK
    imported: Imported | None = None
    metadata: dict[str, Any] | None = None
    final: bool = False
    type_name: str = ""


class AssistantMessage(Value, frozen=True, tag_field="role", tag="assistant"):
    """A model's finished reply.

    Attributes:
        content: A string, or a sequence of `Text`, `Thinking`, `ToolCall` and `Opaque` parts.
        stop: Why the reply ended.
        origin: The "provider:name" of the model that wrote it.
        opaque: Data that the provider needs to get back with the reply as a whole.
        imported: How it was written, if `tallyloop.convert` read it from another format.

    Raises:
        TypeError: The content has a part of another kind.
    """

    content: str | Sequence[Part]
    stop: Stop = Stop.END_TURN
    origin: str = ""
    opaque: dict[str, Any] | None = None
    imported: Imported | None = None

    def __post_init__(self) -> None:
        _normalise_content(self, (Text, Thinking, ToolCall, Opaque))

    @property
    def parts(self) -> Sequence[Part]:
        """The content as a sequence of parts. An empty reply has none."""
        if isinstance(self.content, str):
            return (Text(self.content),) if self.content else ()
        return self.content

    @property
    def text(self) -> str:
        """The text parts, joined. Reasoning and tool calls are left out."""
        if isinstance(self.content, str):
            return self.content
        return "".join([part.text for part in self.content if isinstance(part, Text)])

    @property
    def thinking(self) -> str:
        """The readable text of the reasoning parts, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, Thinking))

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The citations of all its text parts, in order, with their offsets in `text`."""
        if isinstance(self.content, str):
            return ()
        citations: list[Citation] = []
        offset = 0
        for part in self.content:
            if isinstance(part, Text):
                citations += [each.placed(offset, len(part.text)) for each in part.citations]
                offset += len(part.text)
        return tuple(citations)

    @property
    def hosted_uses(self) -> tuple[Opaque, ...]:
        """The parts that are uses of a hosted tool, in order."""
        if isinstance(self.content, str):
            return ()
        return tuple([part for part in self.content if isinstance(part, Opaque) and part.tool])

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The reply's tool calls, in the order in which the model made them."""
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])


Message: TypeAlias = UserMessage | SystemMessage | AssistantMessage | ToolResult


def role_of(message: Message) -> str:
    """Return a message's role: "user", "system", "assistant" or "tool"."""
    return str(message.__struct_config__.tag)


# What follows a tool call whose outcome is unknown: the model is told so, or the run pauses.
OnUnknown: TypeAlias = Literal["report", "pause"]


class ToolSpec(Value, frozen=True):
    """What a model is told about a tool, and how the loop may treat its calls.

    Attributes:
        name: The name by which the model calls the tool.
        description: What the model reads about it.
        parameters: The JSON schema of its arguments.
        idempotent: Whether a call that a crash interrupted may be run again.
        timeout: The seconds after which a call is closed as "outcome unknown", or `None` for no
            limit.
        approval: Whether calls may have to wait for approval. The executor's `needs_approval` says
            which of them do.
        client: Whether the caller supplies each result, so that the run pauses and the executor
            does not run the tool.
        on_unknown: What follows a call whose outcome is unknown. With "report" the model is told
            so, and with "pause" the run waits for a person to supply the outcome.
        conditional: Whether the executor's `offer` says each time if, and how, the tool is offered.
        final: Whether a successful result is the run's answer.
        sequential: Whether a call runs alone, after the earlier calls of its reply and before the
            later ones.
        handoff: The name of the agent that a successful call passes the conversation to.
        retries: How many times in a row the model may call it again after a failure, if that is
            limited.
        discovered: Whether an MCP server or a client described it, and not the agent's own code.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    idempotent: bool = False
    timeout: float | None = None
    approval: bool = False
    client: bool = False
    on_unknown: OnUnknown = "report"
    conditional: bool = False
    final: bool = False
    sequential: bool = False
    handoff: str | None = None
    retries: int | None = None
    discovered: bool = False


class PromptPrefix(Value, frozen=True):
    """Everything that a model reads before the history.

    Attributes:
        system: The system prompt.
        examples: Messages that precede the history in every request.
        tools: The tools on offer.
        hosted_tools: The tools on offer that the provider runs.
    """

    system: str = ""
    examples: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    hosted_tools: tuple[HostedTool, ...] = ()
