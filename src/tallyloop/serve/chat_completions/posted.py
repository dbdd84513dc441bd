"""Reads a request: its settings, and the turns of its user and assistant messages."""

import hashlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tallyloop import AssistantMessage, Document, Image, Message, Text, UserMessage
from tallyloop.frontend import encode_json, excerpt
from tallyloop.serve.attachments import File, user_message
from tallyloop.serve.caller import Caller
from tallyloop.serve.limits import RequestLimits
from tallyloop.serve.problems import Problem, invalid, too_large

MAX_MESSAGES = 10_000
_DIGEST_CHARS = 24


class _ImageUrl(Struct, frozen=True):
    url: str


class _File(Struct, frozen=True):
    file_data: str
    filename: str | None = None


class _Part(Struct, frozen=True):
    type: str
    text: str | None = None
    image_url: _ImageUrl | None = None
    file: _File | None = None


class _Message(Struct, frozen=True):
    role: Literal["user", "assistant", "system", "developer", "tool", "function"]
    content: str | list[_Part] | None = None


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class _ResponseFormat(Struct, frozen=True):
    type: str


class Body(Struct, frozen=True):
    """The fields of a request that are used or refused. Any other is ignored."""

    messages: list[_Message]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None
    n: int | None = None
    logprobs: bool | None = None
    modalities: list[str] | None = None
    response_format: _ResponseFormat | None = None
    tool_choice: str | dict[str, Any] | None = None
    function_call: str | dict[str, Any] | None = None


class Turn(NamedTuple):
    """What the user said, and what the client holds as the answer.

    Attributes:
        prompt: The user's message, or several in a row as one.
        answer: The text of the assistant's messages that follow it.
        history: A digest of who is asking, and of all the turns before this one.
        request: A digest of `history` and `prompt`, which identical requests share.
        messages: The user's messages that `prompt` was made of.
    """

    prompt: UserMessage
    answer: str
    history: str
    request: str
    messages: list[UserMessage]

    def request_of_first(self, count: int) -> str:
        """Return the `request` that it had when the client had posted only so many messages."""
        return _request_of(self.history, _joined_message(self.messages[:count]))

    def without_first(self, count: int) -> "Turn":
        """Return it with so many messages left out of its prompt. Its digests stay as they are."""
        return self._replace(prompt=_joined_message(self.messages[count:]))


class Conversation(NamedTuple):
    """All that is taken from a request's messages.

    Attributes:
        greeting: What the assistant said before the first turn.
        turns: The turns, of which the last is the one to answer.
    """

    greeting: str
    turns: list[Turn]

    def earlier(self) -> list[Message]:
        """Return the messages that precede the last prompt."""
        messages: list[Message] = [AssistantMessage(self.greeting)] if self.greeting else []
        for turn in self.turns[:-1]:
            messages += turn.messages  # They stay apart, since a hook may refuse only one.
            if turn.answer:
                messages.append(AssistantMessage(turn.answer))
        return messages


def digest_of(*values: object) -> str:
    """Return a digest of values that JSON can carry, in hex digits."""
    return hashlib.sha256(encode_json(values)).hexdigest()[:_DIGEST_CHARS]


def check_settings(body: Body) -> None:
    """Refuse a setting that promises the client an answer of another shape than it would get."""
    is_text = body.response_format is None or body.response_format.type == "text"
    own_tools = "The agent calls only its own tools"
    refusals = [
        ("n", body.n not in (None, 1), "The agent gives one answer"),
        ("logprobs", body.logprobs, "The agent has no log probabilities"),
        ("modalities", body.modalities not in (None, [], ["text"]), "The agent answers in text"),
        ("response_format", not is_text, "The agent's configuration sets the answer's format"),
        ("tool_choice", body.tool_choice not in (None, "auto", "none"), own_tools),
        ("function_call", body.function_call not in (None, "auto", "none"), own_tools),
    ]
    for field, is_refused, reason in refusals:
        if is_refused:
            raise invalid(field, f"{reason}. Leave out `{field}`.")


def read_conversation(body: Body, caller: Caller) -> Conversation:
    """Return the turns of a request. System and tool messages and tool calls are left out.

    Raises:
        Problem: There are too many messages, one cannot be used, or none is there to be answered.
    """
    if len(body.messages) > MAX_MESSAGES:
        message = f"A request may have at most {MAX_MESSAGES:,} messages. Send fewer."
        raise too_large(message, "messages")
    (_, greetings), *exchanges = _exchanges(body.messages, caller.limits)
    if not exchanges or exchanges[-1][1]:
        raise invalid("messages", "End `messages` with a message of the user's that is not empty.")
    greeting = _joined_text(greetings)
    history = digest_of(caller.name, caller.tenant, body.user, body.safety_identifier, greeting)
    turns = []
    for prompts, answers in exchanges:
        prompt, answer = _joined_message(prompts), _joined_text(answers)
        request = _request_of(history, prompt)
        turns.append(Turn(prompt, answer, history, request, prompts))
        history = digest_of(request, answer)
    return Conversation(greeting, turns)


def _request_of(history: str, prompt: UserMessage) -> str:
    return digest_of(history, [_content_of(part) for part in prompt.parts])


def _exchanges(
    messages: list[_Message], limits: RequestLimits
) -> Iterator[tuple[list[UserMessage], list[str]]]:
    """Yield the user's messages in a row with the texts that follow. The first has no messages."""
    prompts: list[UserMessage] = []
    answers: list[str] = []
    files = 0
    for index, message in enumerate(messages):
        if message.role == "assistant":
            answers.append(_text_of(message))
        elif message.role == "user":
            prompt = _read_prompt(message, limits, f"messages[{index}].content")
            if prompt is None:
                continue
            if answers or not prompts:
                yield prompts, answers
                prompts, answers, files = [], [], 0
            if isinstance(message.content, list):
                files += sum(part.type != "text" for part in message.content)
            if files > limits.max_files:
                reason = (
                    "A user's messages in a row become one, which may have at most "
                    f"{limits.max_files} files. Send fewer."
                )
                raise too_large(reason, f"messages[{index}].content")
            prompts.append(prompt)
    yield prompts, answers


def _read_prompt(message: _Message, limits: RequestLimits, field: str) -> UserMessage | None:
    """Return a user's message, or `None` if it is empty."""
    files = []
    for part in message.content if isinstance(message.content, list) else ():
        if part.type == "image_url" and part.image_url:
            files.append(File(part.image_url.url))
        elif part.type == "file" and part.file:
            files.append(File(part.file.file_data, name=part.file.filename))
        elif part.type != "text":
            kind = excerpt(part.type, 60)
            raise invalid(field, f"This {kind!r} part cannot be used. Send text, images or files.")
    text = _text_of(message)
    if not files and not text.strip():
        return None
    try:
        return user_message(text, files, limits)
    except Problem as problem:
        problem.field = field
        raise


def _text_of(message: _Message) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text or "" for part in message.content if part.type == "text")
    return message.content or ""


def _joined_text(texts: list[str]) -> str:
    """Space at the ends is dropped, since clients differ in whether they keep it."""
    return "\n\n".join(text for text in texts if text).strip()


def _joined_message(messages: list[UserMessage]) -> UserMessage:
    if all(isinstance(message.content, str) for message in messages):
        return UserMessage("\n\n".join(message.text for message in messages))
    return UserMessage([part for message in messages for part in message.parts])


def _content_of(part: object) -> object:
    """Return a part in a form that does not change with the stored format."""
    if isinstance(part, Image | Document):
        return [part.digest]
    assert isinstance(part, Text)
    return part.text
