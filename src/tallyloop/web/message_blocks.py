"""The blocks of what was said: inputs, replies, notes, and tool calls with their results.

A passage's key appears in URLs. For the message whose anchor is `m7`, its text has the key `m7`,
its thinking `t7`, the shortened form that a model saw `s7`, the arguments of the call that it
answers `am7`, and those that last took their place `cm7`. Keys of long names start with `lm7`.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tallyloop import (
    AssistantMessage,
    Message,
    Pending,
    Stop,
    StoredDecision,
    SystemMessage,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
    Wait,
)
from tallyloop import records as r
from tallyloop.frontend import escape_invisible, is_input
from tallyloop.reports import MessageItem, format_arguments, format_decision
from tallyloop.web.blocks import Block, Reference, Remark, time_of
from tallyloop.web.event_blocks import cause_of_cut
from tallyloop.web.passages import Passage
from tallyloop.web.sources import hosted_uses_of, sources_of

_RESULT_PREVIEW_CHARS = 260
_TOOL_NAME_CHARS = 120
# templates/blocks.html shows this much of a document's or hosted tool's name.
_OTHER_NAME_CHARS = 300
_ORIGINS = {r.Forked: "Inherited", r.MessagesAdded: "Imported", r.HistoryReplaced: "Put in"}
_WAITS = {
    Wait.APPROVAL: "waited for approval",
    Wait.RESULT: "waited for its result",
    Wait.OUTCOME: "waited for somebody to say how it ended",
}


def message_block(item: MessageItem, decisions: Sequence[StoredDecision], status: str) -> Block:
    """Return the block of a message, or of a tool call and its result.

    Args:
        item: The message or the tool call.
        decisions: The decisions on the tool call, or on the calls of its sub-agent.
        status: Its badge, unless it is a reply or has a result, which have their own.
    """
    message = item.message
    if item.tool_call:
        block = _tool_block(item, item.tool_call, decisions, status)
    elif isinstance(message, AssistantMessage):
        block = _reply_block(item, message)
    else:
        assert isinstance(message, UserMessage | SystemMessage)
        block = _input_block(item, message, status)
    block = replace(block, tags=tuple(_tags(item)), folded=tuple(_long_names(block, item)))
    return _with_cut(block, item, message) if message else block


def _long_names(block: Block, item: MessageItem) -> Iterator[Passage]:
    """Yield each name in a block that is too long to be shown whole in its place."""
    if item.tool_call and len(item.tool_call.name) > _TOOL_NAME_CHARS:
        yield Passage(f"l{item.anchor}", "The tool's whole name", item.tool_call.name, exact=True)
    names = [(f"document {n}", each.name) for n, each in enumerate(block.documents, 1)]
    names += [(f"hosted tool {n}", each.title) for n, each in enumerate(block.hosted, 1)]
    for number, (owner, name) in enumerate(names):
        if len(name) > _OTHER_NAME_CHARS:
            yield Passage(f"l{item.anchor}-{number}", f"The whole name of {owner}", name)


def _tags(item: MessageItem) -> Iterator[str]:
    """Yield where a message came from, if not from a run here, and what hooks did to it."""
    record = item.updates[-1].record if item.updates else item.entry.record
    if type(record) in _ORIGINS:
        yield _ORIGINS[type(record)]
    if isinstance(record, r.InputAppended | r.ToolSettled) and record.changed_by:
        yield f"Changed by {_hooks(record.changed_by)}"
    if isinstance(record, r.ToolSettled) and record.error_seen_by:
        yield f"Its error went to {_hooks(record.error_seen_by)}"
    if isinstance(record, r.Replied) and record.rewritten and item.message is record.message:
        yield f"Rewritten by {_hooks(record.changed_by)}"


def _hooks(names: Sequence[str]) -> str:
    if not names:
        return "a hook"
    return f"the {'hook' if len(names) == 1 else 'hooks'} {', '.join(names)}"


def _input_block(item: MessageItem, message: UserMessage | SystemMessage, status: str) -> Block:
    label = "User" if is_input(message) else "Runtime note"
    match item.entry.record:
        case r.InputAppended(steers=True):
            label = "User, steering the run"
        case r.AnswerRejected():
            label = "A hook sent the answer back"
        case r.OutputRequested(repair=True):
            label = "The answer was not valid, so it was asked for again"
    return Block(
        kind="user" if is_input(message) else "note",
        anchor=item.anchor,
        label=label,
        status=status,
        at=None if type(item.entry.record) in _ORIGINS else time_of(item.entry),
        body=Passage(item.anchor, "Message", message.text),
        images=tuple(message.images),
        documents=tuple(message.documents),
    )


def _reply_block(item: MessageItem, reply: AssistantMessage) -> Block:
    place = item.anchor.removeprefix("m")
    return Block(
        kind="reply",
        anchor=item.anchor,
        label=reply.origin or "Assistant",
        status="" if reply.stop in (Stop.END_TURN, Stop.TOOL_USE) else reply.stop,
        body=Passage(item.anchor, "Reply", reply.text) if reply.text else None,
        aside=Passage(f"t{place}", "Thinking", reply.thinking) if reply.thinking else None,
        hosted=hosted_uses_of(reply, place),
        sources=sources_of(reply, place),
    )


def _tool_block(
    item: MessageItem, call: ToolCall, decisions: Sequence[StoredDecision], status: str
) -> Block:
    name = escape_invisible(call.name[:_TOOL_NAME_CHARS])
    if len(call.name) > _TOOL_NAME_CHARS:
        name += "..."
    arguments = format_arguments(call)
    block = Block(
        kind="tool",
        anchor=item.anchor,
        label=name,
        status=status,
        aside=Passage(f"a{item.anchor}", f"Arguments of {name}", arguments, exact=True),
        remarks=tuple(_remarks(item, name, decisions)),
        call_id=call.id if item.updates else "",  # A call that ran elsewhere has no sub-agent here.
    )
    result = item.message
    if not isinstance(result, ToolResult):
        return block
    title = f"Result of {name}"
    body = Passage(item.anchor, title, result.text, preview_chars=_RESULT_PREVIEW_CHARS)
    images, documents = tuple(result.images), tuple(result.documents)
    return replace(block, status=result.status, body=body, images=images, documents=documents)


def _remarks(item: MessageItem, name: str, decisions: Sequence[StoredDecision]) -> Iterator[Remark]:
    """Yield what hooks, approvers and crashes did to a tool call. A plain call has nothing."""
    changes = {
        entry.seq: arguments
        for entry in item.updates
        if (arguments := _new_arguments(item, entry.record)) is not None
    }
    later_decisions = deque(decisions)
    has_started = False
    unended_starts = 0  # A start that is followed by another was cut off.
    for entry in item.updates:
        text = ""
        match entry.record:
            case r.ToolChecked() if entry.seq in changes:
                text = "A hook changed the arguments, or they were decoded from JSON strings"
            case r.ToolDispatched():
                text = "It was tried again" if unended_starts else ""
                has_started = True
                unended_starts += 1
            case r.Deferred():
                unended_starts -= 1
            case r.ToolWaiting(pending=[first, *_]):
                text = _describe_wait(first)
                unended_starts = 0
            case r.Decided() | r.ToolSettled() if later_decisions:
                text = format_decision(later_decisions.popleft())
            case r.ToolSettled(served=int()):
                text = "It did not run here, and was given a recorded result"
            case r.ToolSettled(restricted=True):
                text = "It did not run, because this session's tools are restricted"
            case r.ToolSettled(result=ToolResult(status=ToolStatus.DENIED)) if not has_started:
                text = "A hook blocked it"
        changed = None
        if entry.seq in changes:
            key = f"c{item.anchor}" if entry.seq == max(changes) else f"j{entry.seq}"
            arguments_text = format_arguments(ToolCall(name, changes[entry.seq]))
            changed = Passage(key, f"Changed arguments of {name}", arguments_text, exact=True)
        if text:
            yield Remark(text, time_of(entry), changed)


def _describe_wait(pending: Pending) -> str:
    subject = "Its sub-agent" if pending.session else "It"
    if pending.metadata is not None:
        return f"{subject} deferred {'a' if pending.session else 'its'} result"
    return f"{subject} {_WAITS[pending.wait]}"


def _new_arguments(item: MessageItem, record: r.Record) -> dict[str, Any] | None:
    """Return the arguments that a record gives to the item's own call, if it gives any."""
    if isinstance(record, r.ToolChecked):
        return record.arguments
    if isinstance(record, r.Decided) and item.tool_call:
        return record.decision.arguments if record.decision.call == item.tool_call.id else None
    return None


def _with_cut(block: Block, item: MessageItem, message: Message) -> Block:
    """Add the last cut, even if only a fallback saw it or a compaction has since replaced it."""
    if item.cut is None:
        return block
    record = item.cut.entry.record
    is_cleared = False
    if isinstance(record, r.Forked):
        shortened, why = record.view.cuts[item.index], "Cut before the fork"
    else:
        assert isinstance(record, r.Cut)
        is_cleared = record.reason == "cleared"
        verb = "Later cleared" if is_cleared else "Cut"
        shortened, why = record.message, f"{verb} {cause_of_cut(record)}"
    key = f"s{item.anchor.removeprefix('m')}"
    seen = Passage(key, "What the model saw", shortened.text, message.text)
    return replace(block, seen=seen, cut=Reference(why, item.cut.anchor), is_cleared=is_cleared)
