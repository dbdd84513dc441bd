"""Decodes a reply in OpenAI's Responses protocol."""

from typing import Any

import msgspec
from msgspec import Struct

from tallyloop.core import codec
from tallyloop.core.draft import Draft, Kind, PartDraft
from tallyloop.core.errors import ErrorKind
from tallyloop.core.messages import Stop
from tallyloop.models.decoding import Decoder
from tallyloop.models.failures import stream_failure
from tallyloop.models.finish_reasons import stop_for
from tallyloop.models.json_fields import Json, without_empty
from tallyloop.models.responses import hosted
from tallyloop.models.responses.usage import report_usage
from tallyloop.models.target import Target


class _Content(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Item(Struct, gc=False):
    """An output item. This has the fields of the three types that we read."""

    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    status: str | None = None
    content: list[_Content] | None = None
    summary: list[_Content] | None = None


class _Response(Struct, gc=False):
    id: str | None = None
    model: Any = None
    service_tier: Any = None
    status: str | None = None
    output: list[Json] | None = None
    usage: Json | None = None
    incomplete_details: Json | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    arguments: Any = None
    annotation: Any = None
    item: Any = None
    item_id: Any = None
    output_index: Any = None
    summary_index: Any = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    param: Any = None
    message: Any = None


_RESPONSE_PARSER = msgspec.json.Decoder(_Response)
_KIND_BY_ITEM_TYPE: dict[str, Kind] = {
    "message": "text",
    "reasoning": "thinking",
    "function_call": "call",
}
_KIND_BY_DELTA_TYPE: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
    "response.function_call_arguments.delta": "call",
}
# These fields of an item are kept, to be sent back. An item of any other kind is kept whole.
_KEPT_FIELDS = {
    "text": ("id", "phase"),
    "call": ("id",),
    "thinking": ("id", "summary", "content", "encrypted_content"),
}
_FINAL_STATUSES = ("completed", "incomplete", "failed", "cancelled")


class ResponsesDecoder(Decoder[_Event]):
    """Reads a stream of output items, each of which becomes one part of the reply.

    An item is announced, streamed in deltas, sent whole when it is done, and sent once more in the
    final response. Servers leave out any of these steps, and any of the ids that connect them. So
    most of the work is to match each event to its part, without ever making one call into two.

    A part is found by its keys, which are made from the item's id, its call id and its index.
    """

    event_parser = msgspec.json.Decoder(_Event)

    def __init__(self, draft: Draft, target: Target) -> None:
        super().__init__(draft, target)
        self._saw_refusal = False
        self._saw_incomplete_call = False
        self._part_by_key: dict[str, PartDraft] = {}
        self._open_part_by_kind: dict[Kind, PartDraft] = {}
        self._keys_when_closed: dict[PartDraft, list[str]] = {}
        # These arguments are used for a call that has been given none by the end of the reply.
        self._fallback_arguments: dict[PartDraft, str | None] = {}

    def is_known_event(self, name: bytes) -> bool:
        """Say whether an event of this name is about the response."""
        return name.startswith(b"response.") or super().is_known_event(name)

    def handle_unstreamed(self, body: bytes) -> None:
        """Write a whole response to the draft. Raises `ValueError` if `body` is not one."""
        response = codec.loads_untrusted(body, _RESPONSE_PARSER)
        if response.error:
            self._end(response, "failed")
        elif response.status in _FINAL_STATUSES:
            self._end(response, response.status)

    def handle_event(self, event: _Event) -> None:
        """Write one event of the stream to the draft."""
        name = event.type.removeprefix("response.")
        delta_kind = _KIND_BY_DELTA_TYPE.get(event.type)
        if delta_kind and isinstance(event.delta, str):
            if name == "refusal.delta":
                self._saw_refusal = True
            self.draft.write(self._part_for(event, delta_kind), event.delta)
        elif name == "function_call_arguments.done" and isinstance(event.arguments, str):
            self._fallback_arguments[self._part_for(event, "call")] = event.arguments
        elif name == "reasoning_summary_part.added" and event.summary_index:
            self.draft.write(self._part_for(event, "thinking"), "\n\n")
        elif name == "output_text.annotation.added":
            self._cite(self._part_for(event, "text"), [event.annotation], 0)
        elif name == "output_item.added" and isinstance(event.item, dict):
            self._item_added(event.item, event.output_index)
        elif name == "output_item.done" and isinstance(event.item, dict):
            self._item_done(event.item, event.output_index)
        elif name in _FINAL_STATUSES:
            self._end(event.response or _Response(), name)
        elif name == "error" or event.error:
            flat = {"code": event.code, "message": event.message, "param": event.param}
            self.report_error(event.error or flat)
        elif event.response:
            self.draft.response_id = event.response.id
            self.draft.report_served(event.response.model, event.response.service_tier)
        elif event.item_id:
            self.activity += 1  # The server is running one of its own tools.

    def _find_part(self, kind: Kind, keys: list[str]) -> PartDraft | None:
        """Return the part of this kind that has the first of these keys that any has.

        The keys list ids before the index, because calls may share an index. The index is still
        needed, because some gateways change the ids.
        """
        for key in keys:
            part = self._part_by_key.get(key)
            if part is not None and part.kind == kind:
                return part
        return None

    def _open_part(self, kind: Kind, keys: list[str]) -> PartDraft:
        part = self.draft.open(kind)
        self._open_part_by_kind[kind] = part
        for key in keys:
            self._part_by_key[key] = part
        return part

    def _part_for(self, event: _Event, kind: Kind) -> PartDraft:
        """Return the part that a delta belongs to, opening one if its item was never announced."""
        keys = _keys(id=event.item_id, index=event.output_index)
        part = self._find_part(kind, keys)
        if part is None and event.output_index is None:
            part = self._open_part_by_kind.get(kind)
        if part is None:
            part = self._open_part(kind, keys)
        return part

    def _item_added(self, raw: Json, index: object) -> None:
        kind = _kind_of(raw)
        item = _parse_item(raw)
        keys = _keys(id=raw.get("id"), call=item.call_id, index=index)
        if item.call_id and index is not None:
            known = self._find_part(kind, keys)
            if known is not None and all(self._part_by_key.get(key) is known for key in keys):
                return  # This very call has been announced already.
        part = self._open_part(kind, keys)
        part.name = item.name or ""
        part.provider_id = item.call_id or ""
        self._fallback_arguments[part] = item.arguments

    def _item_done(self, raw: Json, index: object) -> None:
        kind = _kind_of(raw)
        item = _parse_item(raw)
        keys = _keys(id=raw.get("id"), call=item.call_id, index=index)
        part = self._find_part(kind, keys)
        if part is None and index is None:
            still_open = self._open_part_by_kind.get(kind)
            if still_open is not None and still_open.provider_id in ("", item.call_id):
                part = still_open
        if part is not None and part in self._keys_when_closed:
            if self._keys_when_closed[part] == keys:
                return  # This is the same item again, which must not become a second call.
            part = None
        if part is None:
            part = self._open_part(kind, keys)
        self._close_part(part, raw, keys)

    def _close_part(self, part: PartDraft, raw: Json, keys: list[str]) -> None:
        """Complete a part from its finished item.

        The item overrides what was streamed, in which encrypted content may be partial.
        """
        item = _parse_item(raw)
        self._keys_when_closed[part] = keys
        if self._open_part_by_kind.get(part.kind) is part:
            del self._open_part_by_kind[part.kind]
        part.name = item.name or part.name
        part.provider_id = item.call_id or part.provider_id

        content = item.summary or item.content or []
        if any(piece.refusal for piece in content):
            self._saw_refusal = True
        if part.kind == "call" and item.status == "incomplete":
            self._saw_incomplete_call = True
        if not part.fragments:
            text = "".join(piece.text or piece.refusal or "" for piece in content)
            self.draft.write(part, item.arguments or text)
        elif part.kind == "call" and item.arguments:
            part.fragments[:] = [item.arguments]

        kept = raw
        if part.kind in _KEPT_FIELDS:
            kept = without_empty({field: raw.get(field) for field in _KEPT_FIELDS[part.kind]})
        self.draft.attach(part, kept)
        if part.kind == "opaque":
            part.tool, part.summary = hosted.use_in(raw)
            if hosted.is_search(raw):
                self.draft.searches += 1
        elif part.kind == "text":
            self._cite_content(part, content)

    def _cite_content(self, part: PartDraft, content: list[_Content]) -> None:
        """Add a finished message's citations, if it has any, in place of the streamed ones."""
        if any(piece.annotations for piece in content):
            part.citations.clear()
        offset = 0
        for piece in content:
            if isinstance(piece.annotations, list):
                self._cite(part, piece.annotations, offset)
            offset += len(piece.text or piece.refusal or "")

    def _cite(self, part: PartDraft, annotations: list[object], offset: int) -> None:
        for annotation in annotations:
            if citation := hosted.citation_of(annotation, offset):
                self.draft.cite(part, citation)

    def _add_final_output(self, output: list[Json]) -> None:
        """Add whatever the final response has that the stream left out.

        The final output usually repeats what was streamed, but it may be empty or say more.
        """
        final_call_ids = {str(raw.get("call_id")) for raw in output}
        # Some gateways change the ids. If none agree, calls are matched by position instead.
        ids_agree = any(call.provider_id in final_call_ids for call in self.draft.calls)
        unmatched = list(self.draft.parts)
        for raw in output:
            part = _take_match(unmatched, raw, by_call_id=ids_agree)
            if part is None:
                part = self.draft.open(_kind_of(raw))
            lacks_arguments = part.kind == "call" and not part.fragments
            if part not in self._keys_when_closed or lacks_arguments:
                self._close_part(part, raw, [])
        for call in self.draft.calls:
            if not call.fragments:
                self.draft.write(call, self._fallback_arguments.get(call))

    def _end(self, response: _Response, status: str) -> None:
        draft = self.draft
        if draft.stop is None:
            self._add_final_output(response.output or [])
        if response.id:
            draft.response_id = response.id
        if self.target.store and draft.response_id:
            draft.opaque["id"] = draft.response_id
        draft.report_served(response.model, response.service_tier)
        usage = response.usage or {}
        report_usage(draft, usage)

        # Some servers name the last event "completed" whatever the response's own status is.
        if status == "completed" and response.status in _FINAL_STATUSES:
            status = response.status
        if status == "completed":
            self.ended = True
            self.finish(self._stop_when_completed(usage))
        elif status == "incomplete":
            self.ended = True
            stop = stop_for(str((response.incomplete_details or {}).get("reason")))
            self.finish(stop if stop in (Stop.MAX_TOKENS, Stop.REFUSAL) else Stop.OTHER)
        else:
            self.ended = draft.stop is not None
            failure = stream_failure(response.error or f"the response was {status}", self.headers)
            if failure.kind is ErrorKind.TRANSIENT:  # Azure gives the reason in the next event.
                self.fail_unless_explained(failure)
            else:
                self.fail(failure)

    def _stop_when_completed(self, usage: Json) -> Stop:
        # llama.cpp says "completed" even when the reply has hit the output cap.
        cap = self.target.max_output_tokens
        if self._saw_incomplete_call or (cap and cap == usage.get("output_tokens")):
            return Stop.MAX_TOKENS
        if self._saw_refusal:
            return Stop.REFUSAL
        return Stop.END_TURN


def _take_match(unmatched: list[PartDraft], raw: Json, *, by_call_id: bool) -> PartDraft | None:
    """Remove and return the first of the streamed parts that could be the final item `raw`."""
    kind = _kind_of(raw)
    for part in unmatched:
        if part.kind != kind:
            continue
        if kind == "call" and by_call_id and part.provider_id != raw.get("call_id"):
            continue
        unmatched.remove(part)
        return part
    return None


def _kind_of(raw: Json) -> Kind:
    return _KIND_BY_ITEM_TYPE.get(str(raw.get("type")), "opaque")


def _parse_item(raw: Json) -> _Item:
    if _kind_of(raw) == "opaque":
        return _Item()  # Its fields may have any shape, and none of them is read.
    return msgspec.convert(raw, _Item)


def _keys(**identifiers: object) -> list[str]:
    """Return a key for each identifier that the server has given, such as `"index 0"`."""
    return [f"{name} {value}" for name, value in identifiers.items() if value not in (None, "")]
