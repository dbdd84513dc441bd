"""`tallyloop show`: print a session's history, or what a model saw of it."""

import asyncio
import json
import sys
from base64 import b64encode
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict, replace

from tallyloop import (
    AgentState,
    AssistantMessage,
    ConfigError,
    Entry,
    Message,
    Phase,
    Store,
    SystemMessage,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
    build_request,
    fold,
    open_store,
)
from tallyloop.cli.flags import db_option, json_option, session_argument
from tallyloop.cli.messages import call_text, stored_messages
from tallyloop.cli.outcomes import source_lines
from tallyloop.cli.pending import describe_pending, pending_json
from tallyloop.cli.terminal import write_json, write_text
from tallyloop.frontend import blocked_reason, role_of, utc_text
from tallyloop.records import CallOpened

if TYPE_CHECKING:
    from tallyloop.reports import Annotations, Milestone

_GENERATION = "turn"  # The stored `purpose` of a call that is made for a reply.


@click.command()
@session_argument
@click.option("--view", is_flag=True, help="What the model sees now, with cuts and compaction.")
@click.option("--call", metavar="CALL", help="What it saw in one call, by the ledger's id.")
@db_option
@json_option
def show(session: str, view: bool, call: str | None, db: str | None, as_json: bool) -> None:
    """Print a session's whole history."""
    asyncio.run(_show(open_store(db), session, view=view, call_id=call, as_json=as_json))


async def _show(
    store: Store, session_id: str, *, view: bool, call_id: str | None, as_json: bool
) -> None:
    from tallyloop.reports import Annotations, annotations_of

    annotations = Annotations()  # A model sees none of these.
    messages: Sequence[Message]
    if call_id:
        state, model = _state_at_call(await store.entries(session_id), call_id)
        messages = build_request(state, model=model).messages
    else:
        state = await store.state(session_id)
        messages = build_request(state).messages if view else stored_messages(state)
        if not view:
            annotations = annotations_of((await store.entries(session_id))[: state.seq])
    filtered = set(state.view.filtered)
    if view or call_id:
        messages = [_without_metadata(message) for message in messages]
        filtered = set()  # Those messages are not among these.
    # A sub-agent's session has the id of the tool call that started it.
    subagents = {row.session for row in await store.calls(session_id)} - {session_id}
    if as_json:
        fields = _session_json(session_id, state, messages, subagents)
        for position in filtered:
            fields["messages"][position]["filtered"] = True
        write_json(fields | _annotations_json(annotations), sys.stdout)
    else:
        _write_transcript(state, messages, subagents, annotations, filtered)


def _without_metadata(message: Message) -> Message:
    return replace(message, metadata=None) if isinstance(message, ToolResult) else message


def _state_at_call(entries: Sequence[Entry], call_id: str) -> tuple[AgentState, str]:
    """Return the state in which a call was made, and the spec of the model that it went to."""
    for entry in reversed(entries):
        if isinstance(entry.record, CallOpened) and entry.record.row.id == call_id:
            row = entry.record.row
            if row.purpose != _GENERATION:
                raise ConfigError(
                    f"Call {call_id} was for a summary. Choose a call whose purpose is turn."
                )
            return fold(entries[: entry.seq]), row.spec
    raise ConfigError(
        f"This session has no call {call_id}. `tallyloop usage --calls --json` has the ids."
    )


def _session_json(
    session_id: str, state: AgentState, messages: Sequence[Message], subagents: set[str]
) -> dict[str, Any]:
    subagents_in_order = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            subagents_in_order += [call.id for call in message.tool_calls if call.id in subagents]
    return {
        "session": session_id,
        "phase": state.phase,
        "system": state.prefix.system,
        "messages": [_message_json(message) for message in messages],
        "waiting": [
            {"call_id": slot.call.id, "started": slot.starts > 0} for slot in state.unsettled
        ],
        "pending": pending_json(state.pending),
        "subagents": subagents_in_order,
    }


def _annotations_json(annotations: "Annotations") -> dict[str, Any]:
    """Return those of the three fields that are not empty."""
    decisions = [
        {
            "call_id": decision.call.id,
            "name": decision.call.name,
            "verdict": decision.verdict,
            "by": decision.by,
            "at": utc_text(decision.at),
            "arguments": decision.arguments,
            "session": decision.session or None,
        }
        for of_one_call in annotations.decisions.values()
        for decision in of_one_call
    ]
    fields = {
        "decisions": decisions,
        "changed_arguments": annotations.arguments,
        "milestones": [asdict(milestone) for milestone in annotations.milestones],
    }
    return {name: value for name, value in fields.items() if value}


def _message_json(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": role_of(message), "text": message.text}
    if isinstance(message, AssistantMessage):
        calls = [asdict(call) for call in message.tool_calls]
        if message.hosted_uses:
            fields["hosted_uses"] = [
                {"tool": use.tool, "summary": use.summary} for use in message.hosted_uses
            ]
        if message.citations:
            fields["citations"] = [asdict(citation) for citation in message.citations]
        return fields | {"thinking": message.thinking, "tool_calls": calls, "stop": message.stop}
    if isinstance(message, ToolResult):
        fields |= {"call_id": message.call_id, "status": message.status}
        if message.metadata is not None:
            fields["metadata"] = message.metadata
    if message.images:
        fields["images"] = [
            {"media_type": image.media_type, "base64": b64encode(image.data).decode()}
            for image in message.images
        ]
    if message.documents:
        fields["documents"] = [
            {
                "name": each.name,
                "media_type": each.media_type,
                "base64": b64encode(each.data).decode(),
            }
            for each in message.documents
        ]
    return fields


def _write_transcript(
    state: AgentState,
    messages: Sequence[Message],
    subagents: set[str],
    annotations: "Annotations",
    filtered: set[int],
) -> None:
    if state.prefix.system:
        _write_section("system prompt", state.prefix.system)
    tool_names: dict[str, str] = {}  # By call id. A result does not name its tool.
    milestones = deque(annotations.milestones)
    for position, message in enumerate(messages):
        while milestones and milestones[0].position <= position:
            _write_milestone(milestones.popleft())
        if position in filtered:
            _write_section("a history filter has since left out the next message")
        if isinstance(message, AssistantMessage):
            _write_reply(message, subagents, annotations)
            for call in message.tool_calls:
                # A model can make up a name with a line break, which could pass for a heading.
                tool_names[call.id] = " ".join(call.name.split())
        elif isinstance(message, ToolResult):
            heading = f"result of {tool_names[message.call_id]}: {message.status}"
            _write_section(heading, _text_and_files(message))
            if message.metadata:
                _write_section("metadata", json.dumps(message.metadata, ensure_ascii=False))
        else:
            _write_section(role_of(message), _text_and_files(message))

    for slot in state.unsettled:
        if not slot.pending:
            stage = "started" if slot.starts else "waiting"
            _write_section(f"{tool_names[slot.call.id]}: {stage}, no result yet")
    for pending in state.pending:
        _write_section("paused", describe_pending(pending))
    for milestone in milestones:
        _write_milestone(milestone)
    if blocked_reason(state) is not None:
        return  # A milestone has said so.
    if state.phase is Phase.FAILED:
        _write_section("the run failed", state.run.failure)
    elif state.phase is Phase.CANCELLED:
        _write_section("the run was cancelled")
    elif state.phase is Phase.FINISHED and state.run.halt:
        _write_section("the run met its budget", state.run.halt)


def _write_milestone(milestone: "Milestone") -> None:
    headings = {
        "handoff": "handed off to",
        "answer": "answer from a final tool",
        "blocked": "a hook blocked the run, which cannot be resumed",
    }
    _write_section(headings[milestone.kind], milestone.text)


def _write_reply(reply: AssistantMessage, subagents: set[str], annotations: "Annotations") -> None:
    from tallyloop.reports import format_decision

    if reply.thinking:
        _write_section("thinking", reply.thinking)
    for use in reply.hosted_uses:
        _write_section("hosted tool", f"{use.tool}: {use.summary}")
    if reply.text or not reply.tool_calls:
        _write_section("assistant", reply.text)
    if reply.citations:
        _write_section("sources", "\n".join(source_lines(reply.citations)))
    for call in reply.tool_calls:
        where = f", run by sub-agent session {call.id}" if call.id in subagents else ""
        _write_section(f"tool call{where}", call_text(call))
        if call.id in annotations.arguments:
            changed = ToolCall(call.name, annotations.arguments[call.id])
            _write_section("arguments changed to", call_text(changed))
        for decision in annotations.decisions.get(call.id, ()):
            when = f"{decision.at:%Y-%m-%d %H:%M:%S} UTC"
            _write_section("decision", f"{format_decision(decision)}, {when}")


def _write_section(heading: str, text: str = "") -> None:
    """Write a heading and its text. The text is indented, so that none can pass for a heading."""
    lines = text.removesuffix("\n").split("\n") if text else []
    body = "".join(f"  {line}\n" for line in lines)
    write_text(f"[{heading}]\n{body}\n", sys.stdout)


def _text_and_files(message: UserMessage | SystemMessage | ToolResult) -> str:
    return "\n\n".join(
        part.text if isinstance(part, Text) else repr(part) for part in message.parts
    )
