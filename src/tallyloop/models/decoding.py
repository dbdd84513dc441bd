"""`Decoder`, the base class that turns a stream's frames into a reply for every wire protocol."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from tallyloop.core import codec
from tallyloop.core.draft import Draft
from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.messages import Stop
from tallyloop.core.text import excerpt
from tallyloop.models.failures import is_error, stream_failure
from tallyloop.models.http.frames import Frame, FrameReader
from tallyloop.models.http.sse import SseReader
from tallyloop.models.json_fields import json_or_text
from tallyloop.models.target import Target

EventT = TypeVar("EventT")


class Decoder(ABC, Generic[EventT]):
    """Writes one call's frames to its draft. It does no I/O, and each call gets a new one.

    The transport calls `read_frame` for each frame, or `read_body` if there were none. A subclass
    supplies `event_parser`, `handle_event` and `handle_unstreamed`.

    Attributes:
        event_parser: Parses the JSON of one frame into the protocol's event type.
        may_continue_after_finish: Whether more content may follow the finish signal, in which case
            the transport goes on waiting as long as it did before the signal.
        notes_reasoning_field: Whether the protocol's encoder needs to know in which field
            reasoning came, so that `opaque["field"]` of each such part names it.
        draft: Where the reply is written.
        target: The model that is being called, and its settings.
        ended: Whether the protocol's last frame has arrived.
        activity: A count of events that add nothing to the reply but show that the server is at
            work, as keep-alives do not. Raising it restarts the progress timeout.
        headers: The response's headers, which may say how long to wait after an error in its body.
        failure: An error that has ended the reply without saying why. Reading goes on, because the
            reason and the usage may follow. The transport raises it unless a later error is raised.
    """

    event_parser: msgspec.json.Decoder[EventT]
    may_continue_after_finish = False
    notes_reasoning_field = False

    def __init__(self, draft: Draft, target: Target) -> None:
        self.draft = draft
        self.target = target
        self.ended = False
        self.activity = 0
        self.headers: Mapping[str, str] = {}
        self.failure: ModelError | None = None

    @abstractmethod
    def handle_event(self, event: EventT) -> None:
        """Write one event of the stream to the draft. Pass any error in it to `report_error`."""

    @abstractmethod
    def handle_unstreamed(self, body: bytes) -> None:
        """Write a whole reply, in the form that the protocol has without streaming, to the draft.

        Raises:
            ValueError: `body` is not such a reply.
        """

    def frame_reader(self) -> FrameReader:
        """Return what splits this call's response into frames, which by default are SSE's."""
        return SseReader()

    def handle_done(self) -> None:
        """Take the `[DONE]` frame of Chat Completions, which gateways add to other protocols."""
        if self.draft.stop is not None or self.failure is not None:
            self.ended = True

    def is_known_event(self, name: bytes) -> bool:
        """Say whether an event of this name could carry part of the reply. Others are skipped."""
        return name in (b"", b"message")

    def read_frame(self, frame: Frame) -> None:
        """Parse one frame and handle it.

        Raises:
            ModelError: The frame is malformed or reports an error, and the reply is unfinished.
        """
        name, data = frame
        data = data.strip()
        if not data:
            return
        if data == b"[DONE]":
            self.handle_done()
            return
        is_error_event = name == b"error"
        if name and not is_error_event and not self.is_known_event(name):
            return
        try:
            self.handle_event(codec.loads_untrusted(data, self.event_parser))
        except codec.TooDeep as error:
            self.fail(ModelError(f"The server's {error}. Check the base URL.", ErrorKind.TOO_LARGE))
        except ValueError as error:
            if not is_error_event and not self._has_unknown_type(data):
                quoted = excerpt(data[:1000].decode(errors="replace"), 200)
                self.fail(ModelError(f'The server sent a malformed frame: "{quoted}" ({error}).'))
        if is_error_event:  # It is an error even if `handle_event` did not recognise its shape.
            self.report_error(json_or_text(data))

    def read_body(self, body: bytes) -> None:
        """Handle a body that had no frames, from a server that ignored the request to stream.

        Raises:
            ModelError: The body reports an error.
        """
        with suppress(ValueError):
            self.handle_unstreamed(body)
        report = json_or_text(body)
        if is_error(report):
            self.report_error(report)

    def check_reply_not_begun(self) -> None:
        """Fail if a reply starts when the draft has content, which is half of another attempt."""
        if self.draft.parts:
            self.fail(ModelError("The server began its reply again in mid-stream. Try again."))

    def finish(self, stop: Stop | None) -> None:
        """Give the finish signal, unless there is no `stop` or the reply has already failed."""
        if stop is not None and self.failure is None:
            self.draft.finish(stop)

    def report_error(self, error: Any) -> None:
        """Fail with an error that the server sent, as parsed JSON of any shape or as text."""
        self.fail(stream_failure(error, self.headers))

    def fail_unless_explained(self, error: ModelError) -> None:
        """Fail with `error` at the end of the stream, unless a better reason comes before then."""
        if self.draft.stop is None and self.failure is None:
            self.failure = error

    def fail(self, error: ModelError) -> None:
        """Raise `error`, unless the finish signal has come.

        After that signal the reply stands, and reading goes on because its usage may yet follow.
        But a safety stop makes it a refusal, so that its tools do not run.
        """
        if self.draft.stop is None:
            raise error
        if error.kind is ErrorKind.SAFETY:
            self.draft.stop = Stop.REFUSAL

    def _has_unknown_type(self, data: bytes) -> bool:
        """Say whether a frame is of a type of event that this decoder does not know.

        A new type of event may give a known field another shape, and that is not a fault.
        """
        event = json_or_text(data)
        if not isinstance(event, dict):
            return False
        event_type = event.get("type")
        if not isinstance(event_type, str) or event_type == "error":
            return False
        return not self.is_known_event(event_type.encode("ascii", "replace"))
