"""The base class of the protocols, and the checks and the framing that they share."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from typing import Any

from tallyloop.testing.script import HttpError, Reply

Json = dict[str, Any]

# An empty comment. Protocols that send nothing after the finish signal are padded with it, so that
# the signal is the third frame from the end in all of them, as `Reply.after` promises.
FILLER = b": \n\n"


class Rejected(Exception):
    """The request breaks a rule of its protocol. `code` is the provider's code for the error."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class Wire(ABC):
    """The server's side of one protocol. One instance serves one request.

    Attributes:
        content_type: The media type of a reply's stream.
        id_header: The response's header that has its id, if its body does not.
        keepalive: A frame that says nothing.
        garbage: A frame that is malformed.
        error_event: The name of the server-sent event that carries an error, if it has a name.
        body: The request's JSON.
        model: The name of the model that was asked for.
        number: The request's number, from which unique ids are made.
        stored: The server's stored responses, which outlast this request.
    """

    content_type = "text/event-stream"
    id_header: str | None = None
    keepalive = b": keep-alive\n\n"
    garbage = b'data: {"choices": [{\n\n'
    error_event: str | None = None

    def __init__(self, body: Json, path: str, number: int, stored: dict[str, Any]) -> None:
        self.body = body
        # Gemini names the model in the path, which ends in /MODEL:streamGenerateContent.
        self.model = body.get("model") or path.rpartition("/")[2].partition(":")[0]
        self.number = number
        self.stored = stored

    @abstractmethod
    def check(self) -> None:
        """Raise `Rejected` if the real provider would answer 400."""

    @abstractmethod
    def frames(self, reply: Reply) -> list[bytes]:
        """Return the whole stream of a reply, without its fault."""

    @classmethod
    def error_response(cls, error: HttpError) -> tuple[Json, dict[str, str]]:
        """Return the body of an HTTP error, and any headers that the protocol adds to it."""
        return {"error": {"message": error.message, "code": error.code}}, {}

    def error_frame(self) -> bytes:
        """Return a frame that reports a failure of the server in mid-stream."""
        error = {"type": "error", "error": {"message": "scripted failure", "type": "server_error"}}
        return frame(error, self.error_event)

    def sign(self, *covered: object) -> str:
        """Return a signature, in valid base64, that only this protocol and model will accept."""
        text = json.dumps([type(self).__name__, self.model, *covered], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


def frame(data: object, event: str | None = None) -> bytes:
    """Return a server-sent event with JSON data, and with a name if `event` gives one."""
    name_line = f"event: {event}\n" if event else ""
    return f"{name_line}data: {json.dumps(data)}\n\n".encode()


def event(kind: str, /, **fields: object) -> bytes:
    """Return a server-sent event whose name is repeated as the `type` of its data."""
    return frame({"type": kind, **fields}, kind)


def stated_cost(reply: Reply) -> Json:
    """Return the fields with which OpenRouter states a cost in the usage of any protocol."""
    if reply.billed_usd is None:
        return {}
    return {"cost": float(reply.billed_usd), "is_byok": False}


def halves(text: str) -> tuple[str, str]:
    """Split a text in the middle, so that a client has to join two deltas."""
    middle = len(text) // 2
    return text[:middle], text[middle:]


def require(condition: object, message: str, code: str | None = None) -> None:
    """Reject the request unless `condition` is true."""
    if not condition:
        raise Rejected(message, code)


def require_tool_name(name: str) -> None:
    """Reject a tool's name that providers do not accept."""
    require(re.fullmatch("[A-Za-z0-9_-]{1,64}", name), f"invalid tool name {name!r}")


class Pairing:
    """Checks that each tool call has a valid, unique id, and then exactly one result.

    Args:
        id_pattern: A regular expression for the ids that the protocol accepts.
    """

    def __init__(self, id_pattern: str) -> None:
        self._id_pattern = id_pattern
        self._seen: set[str] = set()
        self._unanswered: set[str] = set()

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        """Check the request's next tool call."""
        require(re.fullmatch(self._id_pattern, call_id), f"invalid tool call id {call_id!r}")
        require(call_id not in self._seen, f"repeated tool call id {call_id!r}")
        require(isinstance(arguments, dict), "tool call arguments are not an object")
        require_tool_name(name)
        self._seen.add(call_id)
        self._unanswered.add(call_id)

    def add_result(self, call_id: str) -> None:
        """Check the request's next tool result."""
        require(call_id in self._unanswered, f"the result {call_id!r} answers no call")
        self._unanswered.remove(call_id)

    def require_all_answered(self) -> None:
        """Reject the request if any call so far has no result."""
        require(not self._unanswered, f"the tool calls {sorted(self._unanswered)} have no result")
