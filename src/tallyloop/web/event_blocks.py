"""Words for the events of a timeline: all that is neither a message nor a call to a model."""

import json
from dataclasses import replace

from msgspec.structs import asdict

from tallyloop import Limits
from tallyloop import records as r
from tallyloop.frontend import PromptPrefix, excerpt, list_names, role_of
from tallyloop.reports import CallItem, EventItem, MessageItem, TimelineItem, format_count
from tallyloop.web.blocks import Block, Reference, time_of
from tallyloop.web.passages import Passage

_NAME_CHARS = 80
_NAMES_LISTED = 10
_CUT_CAUSES = {
    "cap": "it was over the cap on one result",
    "batch": "its batch of results was over budget",
    "gate": "the request did not fit the window",
    "compaction": "a compaction kept it",
    "rejected": "the model rejected an image in it",
    "document": "a PDF in it was unreadable or over the model's limits",
    "cleared": "only the latest results are kept",
}


def event_block(item: EventItem) -> Block:
    """Return the block that says what happened, and why."""
    if item.limit:
        cause = f"It stopped because {item.limit}."
        block = _ending(item, "A limit stopped the run", cause, "warn")
    elif item.agent:
        block = _event(f"Handed off to {item.agent}", "handoffs")
    else:
        block = (
            _change_of_history(item)
            or _change_of_request(item)
            or _course_of_run(item)
            or _event(type(item.entry.record).__name__, "other events")
        )
    return replace(block, anchor=item.anchor, at=time_of(item.entry))


def opening_block(item: EventItem) -> Block:
    """Return the block of the system prompt, examples and tools that a session began with."""
    assert isinstance(item.entry.record, r.PrefixChanged | r.Forked)
    prefix = item.entry.record.prefix
    body = Passage(item.anchor, "System prompt", prefix.system) if prefix.system else None
    if body:
        label = "System prompt"
    elif prefix.examples:
        label = "Tools and examples" if _tools_by_name(prefix) else "Examples"
    else:
        label = "Tools"
    folded = _tools_and_examples(item, prefix, PromptPrefix())
    return Block(kind="system", anchor=item.anchor, label=label, body=body, folded=folded)


def cause_of_cut(cut: r.Cut) -> str:
    """Say why a message was cut, and for which model if it was not for all."""
    cause = _CUT_CAUSES.get(cut.reason, cut.reason)
    return f"for {cut.model}, because {cause}" if cut.model else f"because {cause}"


def _event(label: str, topic: str, text: str = "", tone: str = "") -> Block:
    return Block(kind="event", label=label, topic=topic, text=text, tone=tone)


def _ending(item: EventItem, label: str, reason: str, tone: str) -> Block:
    return Block(kind="event", label=label, tone=tone, body=Passage(item.anchor, label, reason))


def _change_of_history(item: EventItem) -> Block | None:
    messages = format_count(len(item.about), "message")
    undone = " The last compaction no longer applies." if item.drops_compaction else ""
    match item.entry.record:
        case r.HistoryTruncated():
            text = f"{messages} left the conversation.{undone}"
            block = _event("Rewound", "rewinds", text, "warn")
        case r.HistoryReplaced(history=history):
            text = f"{messages} left the conversation, which now has {len(history):,}.{undone}"
            block = _event("The history was replaced", "replacements", text, "warn")
        case r.Forked(source=source, view=view, restriction=restriction):
            text = f"It inherited the {messages} above. No inherited call ran or was paid for here."
            if restriction:
                text += " It went live from a recording, so its tools are restricted."
            block = replace(_event("This session was forked", "", text), session=source)
            if view.compaction:
                title = "What the model sees in place of the older ones"
                note = Passage(item.anchor, title, view.compaction.note.text)
                return replace(block, folded=(note,))
            return block
        case r.NoticeAdded(text=notice):
            block = _event("A notice for the model was added", "notices")
            body = Passage(item.anchor, "Notice", notice)
            return replace(block, body=body, references=_references(item.about))
        case r.Answered(text=answer):
            body = Passage(item.anchor, "Answer from a final tool", answer)
            return Block(kind="reply", label=body.title, body=body)
        case _:
            return None
    return replace(block, references=_first("Go to the first", item.about))


def _change_of_request(item: EventItem) -> Block | None:
    match record := item.entry.record:
        case r.Cut():
            sizes = _sizes(record.tokens_before, record.tokens_after)
            if record.reason == "cleared":
                block = _event(f"Cleared {sizes}", "results cleared")
            else:
                block = _event(f"Cut {sizes}", "cuts")
            seen = Passage(item.anchor, "What took its place", record.message.text)
            text = f"This was {cause_of_cut(record)}."
            return replace(block, text=text, references=_references(item.about), aside=seen)
        case r.CompactionPoint():
            return _compaction(item, record)
        case r.PrefixChanged(prefix=prefix):
            return _prefix_change(item, prefix, item.earlier_prefix or PromptPrefix())
        case r.HistoryFiltered():
            text = f"Models no longer see {format_count(len(item.about), 'message')}."
            block = _event("A history filter was applied", "filterings", text)
            return replace(block, references=_first("Go to the first", item.about))
        case r.InputRefused():
            text = "No request with it could be sent. The next input hides it from models."
            block = _event("An input was refused", "", text, "bad")
            return replace(block, references=_references(item.about))
        case r.OpaqueDropped():
            text = "The provider rejected data of its own, such as a signature, in earlier replies."
            return _event("Opaque data is no longer sent", "", text, "warn")
        case r.WindowLearned(model=model, window=window):
            room = format_count(window.room, "token")
            text = f"{model} said that the request overflowed. Later ones are fitted to ~{room}."
            return _event("A smaller window was learned", "", text, "warn")
    return None


def _course_of_run(item: EventItem) -> Block | None:
    match item.entry.record:
        case r.Skipped(model=model, reason=reason):
            return _ending(item, f"The fallback {model} was skipped", reason, "warn")
        case r.RunFailed(reason=reason):
            return _ending(item, "The run failed", reason, "bad")
        case r.RunBlocked(reason=reason):
            return replace(_ending(item, "A hook ended the run", reason, "bad"), status="blocked")
        case r.RunCancelled():
            return _event("The run was cancelled", "", "Its caller stopped or gave it up.", "warn")
        case r.RunReopened():
            return _event("The run was resumed", "")
        case r.RunLimited(limits=limits):
            return _event("The run's limits were set", "changes of limits", _limits(limits))
        case r.Interrupted():
            text = "Its process or task had stopped between two steps."
            if item.about:
                text = "Its process or task had died. This was cut off:"
            block = _event("The run was interrupted", "", text, "warn")
        case r.Recovered():
            return _event("The run was recovered", "", "What was left unfinished can go on.")
        case r.Deferred():
            text = "A save had failed, or the run was being suspended. This did not start then:"
            block = _event("Work was put off", "", text, "warn")
        case _:
            return None
    return replace(block, references=_references(item.about))


def _compaction(item: EventItem, point: r.CompactionPoint) -> Block:
    if point.summarised:
        how = "were summarised"
    elif point.summary_failed:
        how = "were left out, since no usable summary could be had"
    else:
        how = "were left out"
    why = "The caller asked for this" if point.requested else "The next request needed the room"
    title = "What the model saw in place of earlier messages"
    return Block(
        kind="event",
        label=f"Compacted {_sizes(point.tokens_before, point.tokens_after)}",
        tone="compaction",
        text=f"{why}, so older messages {how}.",
        references=_first("Go to the first that stayed", item.about),
        folded=(Passage(item.anchor, title, point.compaction.note.text),),
    )


def _prefix_change(item: EventItem, prefix: PromptPrefix, earlier: PromptPrefix) -> Block:
    changed, folded = [], _tools_and_examples(item, prefix, earlier)
    if prefix.system != earlier.system:
        changed.append("system prompt")
        folded = (Passage(item.anchor, "New system prompt", prefix.system or "(none)"), *folded)
    if prefix.examples != earlier.examples:
        changed.append("examples")
    if (prefix.tools, prefix.hosted_tools) != (earlier.tools, earlier.hosted_tools):
        changed.append("tools")

    old, new = _tools_by_name(earlier), _tools_by_name(prefix)
    differences = {
        "Added": [name for name in new if name not in old],
        "Removed": [name for name in old if name not in new],
        "Redefined": [name for name in new if name in old and new[name] != old[name]],
    }
    text = " ".join(
        f"{how}: {list_names(names, _NAMES_LISTED)}." for how, names in differences.items() if names
    )
    label = f"The {' and '.join(changed) or 'prompt'} changed"
    return replace(_event(label, "changes of prompt or tools", text), folded=folded)


def _tools_by_name(prefix: PromptPrefix) -> dict[str, object]:
    hosted = {type(tool).__name__: tool for tool in prefix.hosted_tools}
    return {**{tool.name: tool for tool in prefix.tools}, **hosted}


def _tools_and_examples(
    item: EventItem, prefix: PromptPrefix, earlier: PromptPrefix
) -> tuple[Passage, ...]:
    """Return the tools on offer and the examples, each only if it differs from before."""
    passages = []
    if (tools := _tools_by_name(prefix)) and tools != _tools_by_name(earlier):
        lines = [
            f"{tool.name}: {tool.description}\n{json.dumps(tool.parameters, ensure_ascii=False)}"
            for tool in prefix.tools
        ]
        lines += map(repr, prefix.hosted_tools)
        title = f"{format_count(len(tools), 'tool')} on offer"
        passages.append(Passage(f"{item.anchor}-tools", title, "\n\n".join(lines)))
    if prefix.examples and prefix.examples != earlier.examples:
        text = "\n\n".join(f"{role_of(message)}: {message.text}" for message in prefix.examples)
        passages.append(Passage(f"{item.anchor}-examples", "Examples", text))
    return tuple(passages)


def _limits(limits: Limits) -> str:
    given = asdict(limits)
    caps = [f"${cap.usd} a {cap.per} for each {cap.label}" for cap in given.pop("caps")]
    bounds = [f"{name}={value}" for name, value in given.items() if value is not None]
    return ", ".join(bounds + caps) or "It has none."


def _sizes(before: int, after: int) -> str:
    return f"from ~{before:,} to ~{format_count(after, 'token')}"


def _first(label: str, items: list[TimelineItem]) -> tuple[Reference, ...]:
    return (Reference(label, items[0].anchor),) if items else ()


def _references(items: list[TimelineItem]) -> tuple[Reference, ...]:
    return tuple(Reference(_name_of(item), item.anchor) for item in items)


def _name_of(item: TimelineItem) -> str:
    if isinstance(item, CallItem):
        return f"The call to {item.row.model}"
    assert isinstance(item, MessageItem)
    if item.tool_call:
        return excerpt(item.tool_call.name, _NAME_CHARS)
    return excerpt(item.message.text if item.message else "", _NAME_CHARS) or "The message"
