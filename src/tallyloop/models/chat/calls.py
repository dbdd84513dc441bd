"""Decides which tool call each streamed fragment belongs to.

A fragment has an index, an id and a name. Depending on the server, each of them may be missing,
shared between calls, or repeated on every fragment. Two calls must never be merged. One call must
never become two, because a tool would then run that the model did not ask for.
"""

import re
from typing import Any

from msgspec import Struct

from tallyloop.core import codec
from tallyloop.core.draft import Draft, PartDraft
from tallyloop.models.json_fields import json_or_text

_JSON_ESCAPE = re.compile(r"\\.", re.DOTALL)


class FunctionDelta(Struct, gc=False):
    """The part of a fragment that has the tool's name and a piece of its arguments."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(Struct, gc=False):
    """One fragment of a tool call, as it appears in a delta's `tool_calls`."""

    index: int | None = None
    id: str | int | None = None
    function: FunctionDelta | None = None
    extra_content: dict[str, Any] | None = None  # Gemini puts its thought signature here.


class CallAssembler:
    """Joins the fragments of one reply into tool calls, and writes those to `draft`."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        # In both of these, a call is also listed under the index `None`, which means any index.
        self._latest_by_index: dict[int | None, PartDraft] = {}
        self._by_index_and_id: dict[tuple[int | None, str], PartDraft] = {}
        # This call has been sent a name or an id again, which may announce another call.
        self._announced_again: PartDraft | None = None
        # For each call, this is how many fragments have been scanned and how many quotes they had.
        self._scanned: dict[PartDraft, tuple[int, int]] = {}

    def add(self, delta: CallDelta) -> None:
        """Add a fragment to the call that it continues, or begin a new call with it."""
        function = delta.function or FunctionDelta()
        name = function.name or ""
        arguments = function.arguments or ""
        provider_id = "" if delta.id is None else str(delta.id)
        if isinstance(arguments, dict):
            arguments = codec.dumps(arguments).decode()
        if not (name or arguments or provider_id):
            return

        # First find the call that the fragment most likely continues.
        call = self._by_index_and_id.get((delta.index, provider_id))
        if call is None:
            call = self._latest_by_index.get(delta.index)
        if call is None and not name:
            call = self._by_index_and_id.get((None, provider_id))

        # Then check that it really does.
        if call is not None and name and _is_rest_of_name(call, provider_id, name):
            call.name += name
            name = ""
        if call is not None and self._starts_afresh(call, provider_id, name, arguments):
            name = name or call.name
            if provider_id and provider_id == call.provider_id and name == call.name:
                call, arguments = self._handle_repeat(call, arguments)
            else:
                call = None

        if call is None:
            call = self._draft.open("call", name, provider_id)
        if not call.name:
            call.name = name
        if not call.provider_id:
            call.provider_id = provider_id
        self._latest_by_index[delta.index] = call
        self._latest_by_index[None] = call
        if provider_id and provider_id == call.provider_id:
            self._by_index_and_id[delta.index, provider_id] = call
            self._by_index_and_id[None, provider_id] = call
        if delta.extra_content:
            self._draft.attach(call, {"extra_content": delta.extra_content})
        self._draft.write(call, arguments)

    def _starts_afresh(self, call: PartDraft, provider_id: str, name: str, arguments: str) -> bool:
        """Say whether a fragment is the start of a call, and so cannot simply extend `call`."""
        has_new_id = bool(provider_id and call.provider_id) and provider_id != call.provider_id
        has_new_name = bool(name and call.name) and name != call.name
        if has_new_name or (name and has_new_id):
            return True
        # The same name again, or a new id alone, proves nothing. It does once a second object
        # begins after the first is complete, because no JSON can be extended in that way.
        if name or has_new_id:
            self._announced_again = call
        if self._announced_again is not call:
            return False
        return arguments.lstrip().startswith(("{", "null")) and self._has_whole_arguments(call)

    def _handle_repeat(self, call: PartDraft, arguments: str) -> tuple[PartDraft | None, str]:
        """Handle a second object of arguments under the same id and name.

        Servers send `{}` before or after the real arguments, or send the arguments twice.

        Returns:
            The call to write to, or `None` for a new one, and the text to write.
        """
        earlier = call.arguments()
        if not earlier:
            call.fragments.clear()
            self._scanned.pop(call, None)
            return call, arguments
        repeated = json_or_text(arguments.encode(errors="backslashreplace"))
        if repeated in (earlier, {}, None):
            return call, ""
        return None, arguments

    def _has_whole_arguments(self, call: PartDraft) -> bool:
        """Say whether the call's arguments so far are complete JSON.

        Cheap checks come first, or a long string full of braces would be parsed at each one.
        """
        if not call.fragments or not call.fragments[-1].rstrip().endswith(("}", "null")):
            return False
        scanned, quotes = self._scanned.get(call, (0, 0))
        new_text = "".join(call.fragments[scanned:])
        quotes += _JSON_ESCAPE.sub("", new_text).count('"')
        self._scanned[call] = (len(call.fragments), quotes)
        is_inside_string = quotes % 2 == 1
        return not is_inside_string and call.arguments() is not None


def _is_rest_of_name(call: PartDraft, provider_id: str, name: str) -> bool:
    """Say whether `name` continues the name of `call`.

    Some servers stream the name in pieces, before any arguments and with the id on the first.
    """
    if not call.provider_id or provider_id or call.fragments:
        return False
    return name != call.name
