"""The state machine. Every transition of an agent's state is in this file.

    ready ──start──▶ generating ◀──results in── tools ──every call waits──▶ paused
                       │   └──────tool calls─────▶ │ ▲                        │
                       ▼                           │ └───────a decision───────┘
             finished, failed or cancelled ◀───────┘

A record that does not fit the state raises `StateError`. The same checks therefore refuse a
caller's misuse, a result that arrives late or twice, and a damaged journal.

`replace` needs a field's stored name, so five fields are written under one name and read under
another, such as `brief` and `prefix`. `AgentState` lists them.
"""

from collections.abc import Iterable
from typing import assert_never

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.errors import StateError
from tallyloop.core.estimate import TokenCalibration
from tallyloop.core.history import History, check_well_formed
from tallyloop.core.messages import AssistantMessage, Message, Stop, Text, ToolResult, UserMessage
from tallyloop.core.provider_pauses import AFTER_PAUSE
from tallyloop.core.state import AgentState, Effect, Phase, Run, Slot, answer_so_far
from tallyloop.core.usage import GENERATION, Totals, UsageSource
from tallyloop.core.view import View
from tallyloop.core.waiting import Decision, Wait

_PENDING_SHOWN = 5  # the most waiting calls that an error message lists


def fold(entries: Iterable[r.Entry], state: AgentState | None = None) -> AgentState:
    """Compute an agent's state from the entries of its journal.

    This is a pure function. Opening a session and recovering from a crash both use it.

    Args:
        entries: The entries, in order.
        state: A state to go on from. Entries that it already includes are skipped. By default the
            fold starts from a new agent's state.

    Returns:
        The state after the last entry.

    Raises:
        StateError: An entry is missing, or its record does not fit the state before it.

    Example:
        state = fold(await store.entries("ticket-7"))
        print(state.phase, len(state.history))
    """
    state = state or AgentState()
    for entry in entries:
        if entry.seq <= state.seq:
            continue
        if entry.seq != state.seq + 1:
            raise StateError(f"Journal entry {state.seq + 1} is missing.")
        after = apply(state, entry.record)
        active_ms = after.active_ms
        # The time since the previous entry is the run's, unless its process was dead meanwhile.
        if state.at_work and type(entry.record) is not r.Interrupted:
            active_ms += max(entry.at - state.at, 0)
        state = replace(after, seq=entry.seq, head=entry.id, at=entry.at, active_ms=active_ms)
    return state


def apply(state: AgentState, record: r.Record) -> AgentState:
    """Return the state that follows one record, or raise `StateError` if it does not fit."""
    match record:
        # The work of a run. Cases are tried in order, so those of every round come first.
        case r.CallOpened():
            return _call_opened(state, record)
        case r.CallClosed():
            return _call_closed(state, record)
        case r.Replied():
            return _replied(state, record)
        case r.ToolDispatched():
            return _tool_dispatched(state, record)
        case r.ToolSettled():
            return _tool_settled(state, record)
        case r.ToolWaiting():
            return _tool_waiting(state, record)
        case r.ToolChecked():
            return _tool_checked(state, record)
        case r.BatchPaused():
            _require_effect(state, record.effect, Phase.TOOLS)
            running = any(slot.running for slot in state.batch.values())
            _require(state, bool(state.pending) and not running, "pause")
            return _stopped(state, Phase.PAUSED)
        case r.HandoffMade():
            return _handoff_made(state, record)
        case r.Answered():
            return _answered(state, record)
        case r.AnswerRejected():
            return _answer_rejected(state, record)
        case r.Decided(decision):
            return _decided(state, decision)
        case r.Delegated(call, spent):
            return _delegated(state, call, spent)
        case r.OutputRequested():
            return _output_requested(state, record)
        case r.NoticeAdded():
            return _notice_added(state, record)
        case r.Deferred() | r.Recovered():
            return _pending_again(state, record)
        case r.Interrupted():
            return _interrupted(state)
        case r.Skipped():
            return state

        # Changes to what a model is sent.
        case r.PrefixChanged():
            return _prefix_changed(state, record)
        case r.OpaqueDropped():
            view = replace(state.view, opaque_dropped_before=len(state.history))
            return replace(state, view=view)
        case r.Cut(index=index, message=message, model=model):
            _require_message(state, index)
            return replace(state, view=state.view.with_cut(index, message, model))
        case r.CompactionPoint():
            return _compacted(state, record)
        case r.InputRefused(index):
            _require_message(state, index)
            return replace(state, view=replace(state.view, refused=index))
        case r.HistoryFiltered(indexes):
            for index in indexes:
                _require_message(state, index)
            view = replace(state.view.hiding(*indexes), filtered=state.view.filtered + indexes)
            return replace(state, view=replace(view, filtered_at=len(state.history)))
        case r.WindowLearned(model, window):
            return replace(state, lessons=state.learned_windows | {model: window})

        # Changes that a caller makes to the history.
        case r.InputAppended(message, steers=True):
            _require_between_rounds(state, "take input in mid-run")
            return replace(state, history=state.history.appended(message))
        case r.InputAppended(message):
            _require(state, state.idle, "take input")
            return _ready_with(state, message)
        case r.SystemAppended(message):
            _require(state, not state.in_flight and not state.batch, "take an observation")
            return replace(state, history=state.history.appended(message))
        case r.MessagesAdded(messages):
            _require(state, state.idle, "take messages")
            check_well_formed(messages, "The list of messages")
            return _ready_with(state, *messages)
        case r.HistoryTruncated():
            return _truncated(state, record)
        case r.HistoryReplaced():
            return _replaced(state, record)
        case r.Forked(history=history, view=view, prefix=prefix, labels=labels):
            _require(state, state.seq == 0, "become a fork")
            check_well_formed(history)
            state = replace(state, history=History(history), handoffs=record.handoffs)
            state = replace(state, restriction=record.restriction)
            return replace(state, view=view, brief=prefix, labels=labels)

        # The start and the end of a run.
        case r.RunStarted():
            return _run_started(state, record)
        case r.RunLimited(limits):
            return replace(state, run=replace(state.run, limits=limits))
        case r.RunReopened():
            _require(state, state.can_reopen, "reopen the run")
            # Reopening lifts a halt. An end that a reply had already decided still stands.
            ends = None if state.run.halt else state.run.ends
            return _advance(replace(state, run=replace(state.run, failure="", halt="", ends=ends)))
        case r.RunHalted(reason):
            _require(state, state.phase is Phase.GENERATING and not state.open_call, "halt the run")
            return _advance(replace(state, run=replace(state.run, halt=reason, ends=Stop.LIMIT)))
        case r.RunBlocked(reason):
            _require(state, not state.idle, "block the run")
            return replace(state, run=replace(state.run, blocked=reason))
        case r.RunFailed(reason):
            _require(state, state.phase is Phase.GENERATING and not state.open_call, "fail the run")
            return _stopped(replace(state, run=replace(state.run, failure=reason)), Phase.FAILED)
        case r.RunCancelled():
            running = state.phase not in (Phase.READY, Phase.CANCELLED)
            _require(state, running and not state.batch and not state.open_call, "cancel the run")
            return _stopped(state, Phase.CANCELLED)
        case _:
            assert_never(record)


def _advance(state: AgentState) -> AgentState:
    """Schedule what comes next: the open batch, the end of the run, or a generation."""
    if not state.batch and state.run.ends is not None:
        return _stopped(state, Phase.FINISHED)
    phase = Phase.TOOLS if state.batch else Phase.GENERATING
    return replace(state, phase=phase, effect=Effect(state.effect.number + 1))


def _stopped(state: AgentState, phase: Phase) -> AgentState:
    """Enter a phase in which nothing runs. The effect keeps its number and loses its progress."""
    return replace(state, phase=phase, effect=Effect(state.effect.number))


def _run_started(state: AgentState, record: r.RunStarted) -> AgentState:
    _require(state, state.idle, "start a run")
    if not state.history:
        raise StateError("There is nothing to answer. Call append_input first.")
    run = Run(
        record.run,
        record.limits,
        output=record.output,
        submitted=record.submitted,
        agent=record.agent,
        output_mode=record.output_mode,
    )
    if record.labels is not None:
        run = replace(run, labelled=True)
        state = replace(state, labels=record.labels)
    if record.restriction is not None:
        state = replace(state, restriction=record.restriction)
    return _advance(replace(state, run=run, active_ms=0))


def _call_opened(state: AgentState, record: r.CallOpened) -> AgentState:
    row = record.row
    if state.open_call is not None:
        # Only one call is open at a time, but a deferred one is opened again under its own id.
        _require(state, state.call_deferred and state.open_call.id == row.id, "open a call")
    state = replace(
        state, open_call=row, open_call_counted=record.counted, held=False, labels=row.labels
    )
    if row.purpose != GENERATION:
        return state  # a summary is not an effect, and may even be made between runs
    _require_effect(state, record.effect, Phase.GENERATING)
    _require(state, row.attempt == state.effect.attempts + 1, "open a call")
    if state.run.truncations and state.history[-1] == AFTER_PAUSE:
        # A provider paused its reply. Only that model extends the text, and another replaces it.
        reply = state.history[-2]
        is_same_model = isinstance(reply, AssistantMessage) and reply.origin == row.spec
        state = replace(state, run=replace(state.run, continuing=is_same_model))
    return replace(state, effect=replace(state.effect, executing=True, recovered=False))


def _call_closed(state: AgentState, record: r.CallClosed) -> AgentState:
    if state.open_call is None or state.open_call.id != record.call:
        raise StateError(f"Call {record.call} is not open.")
    row = state.open_call.closed(record.closing)
    run = state.run if state.idle else replace(state.run, totals=state.run.totals.plus(row))
    state = replace(state, open_call=None, held=False, run=run)
    if row.purpose != GENERATION:
        return state
    state = replace(state, effect=replace(state.effect, attempts=row.attempt))
    if row.source is not UsageSource.PROVIDER:
        return state
    if record.used_hosted_tools:
        return replace(state, last_usage=row.usage)  # The count says nothing of the request's size.
    calibration = TokenCalibration(row.spec, row.usage.input_tokens, state.open_call_counted)
    if calibration.is_suspect:
        return replace(state, last_usage=row.usage, doubted=calibration)
    return replace(state, last_usage=row.usage, anchor=calibration)


def _compacted(state: AgentState, record: r.CompactionPoint) -> AgentState:
    start = record.compaction.start
    _require(state, state.view.start <= start <= len(state.history), "compact there")
    # A tool result must not be parted from the reply that made its call.
    splits_a_round = start < len(state.history) and isinstance(state.history[start], ToolResult)
    _require(state, not splits_a_round, "compact there")
    _require(state, record.tokens_after < record.tokens_before, "compact to no gain")
    run = state.run
    if record.summarised:
        run = replace(run, failed_summaries=0)
    elif record.summary_failed:
        run = replace(run, failed_summaries=run.failed_summaries + 1)
    return replace(state, view=state.view.compacted(record.compaction), run=run)


def _output_requested(state: AgentState, record: r.OutputRequested) -> AgentState:
    _require_between_rounds(state, "ask again")
    repairs = state.run.repairs + 1 if record.repair else state.run.repairs
    run = replace(state.run, answering=True, repairs=repairs)
    return replace(state, run=run, history=state.history.appended(record.message))


def _answer_rejected(state: AgentState, record: r.AnswerRejected) -> AgentState:
    _require_between_rounds(state, "ask again")
    run = replace(state.run, answer=(), text="", citations=(), rejections=state.run.rejections + 1)
    return replace(state, run=run, history=state.history.appended(record.message))


def _answered(state: AgentState, record: r.Answered) -> AgentState:
    _require_effect(state, record.effect, Phase.GENERATING)
    _require(state, not state.in_flight, "take an answer")
    run = _before_new_text(state.run)
    run = replace(run, answer=(Text(record.text),), text=record.text, ends=Stop.END_TURN)
    return _advance(replace(state, run=run))


def _prefix_changed(state: AgentState, record: r.PrefixChanged) -> AgentState:
    changes = state.system_changes
    if record.prefix.system != state.prefix.system:
        last_handoff = state.handoffs[-1][0] if state.handoffs else 0
        changes = changes.with_change(state.history, state.view, last_handoff)
    return replace(state, brief=record.prefix, system_changes=changes)


def _handoff_made(state: AgentState, record: r.HandoffMade) -> AgentState:
    if state.idle:
        return replace(state, handoffs=(*state.handoffs, (len(state.history), record.agent)))
    _require(state, bool(state.batch), "hand the conversation off")
    # The model has yet to be asked for an answer of another type.
    answering = state.run.answering and record.output == state.run.output
    run = replace(state.run, next_agent=record.agent, output=record.output, answering=answering)
    return replace(state, run=run)


def _ready_with(state: AgentState, *messages: Message) -> AgentState:
    """Add messages between two runs."""
    if state.view.refused is not None:
        # The input that was too large would block this one too, so models no longer see it.
        state = replace(state, view=replace(state.view.hiding(state.view.refused), refused=None))
    return replace(state, phase=Phase.READY, history=state.history.appended(*messages))


def _replied(state: AgentState, record: r.Replied) -> AgentState:
    _require_effect(state, record.effect, Phase.GENERATING)
    _require(state, state.effect.executing and not state.open_call, "take a reply")
    message = record.message
    calls = message.tool_calls
    batch = {call.id: Slot(call) for call in calls}
    run = _with_citations(state.run, record)
    texts = [part for part in message.parts if isinstance(part, Text) and part.text]
    run = replace(
        run,
        truncations=run.truncations + 1 if message.stop is Stop.MAX_TOKENS else 0,
        answer=tuple([Text(part.text, citations=part.citations) for part in texts]),
        text=message.text if record.rewritten else answer_so_far(run, message.text),
        # After any other follow-up, the next reply replaces this one's text.
        continuing=record.follow_up is not None and message.stop is Stop.MAX_TOKENS,
        ends=record.ends,
        tool_calls=run.tool_calls + run.count_of(calls),
    )
    history = state.history.appended(message)
    if record.follow_up:
        history = history.appended(record.follow_up)
    if state.view.refused is not None:  # the refused input has been answered after all
        state = replace(state, view=replace(state.view, refused=None))
    return _advance(replace(state, run=run, history=history, batch=batch))


def _with_citations(run: Run, record: r.Replied) -> Run:
    """Add a reply's citations to the run, whose `text` does not have that reply yet."""
    if record.rewritten:  # No source is known to support a hook's text, and any may give it away.
        return replace(run, citations=(), earlier_citations=())
    citations = record.message.citations
    if not run.continuing:
        run = _before_new_text(run)
    elif citations:
        length = len(record.message.text)
        citations = tuple([each.placed(len(run.text), length) for each in citations])
    return replace(run, citations=run.citations + citations) if citations else run


def _before_new_text(run: Run) -> Run:
    """Keep the sources of the text that is about to be replaced, but not their offsets in it."""
    if not run.citations:
        return run
    earlier = tuple([replace(each, start=0, end=0) for each in run.citations])
    return replace(run, citations=(), earlier_citations=run.earlier_citations + earlier)


def _tool_checked(state: AgentState, record: r.ToolChecked) -> AgentState:
    slot = _unsettled_slot(state, record.effect, record.call)
    if slot.checked or slot.starts:
        raise StateError(f"Tool call {record.call} has already been checked.")
    call = slot.call
    if record.arguments is not None:
        call = replace(call, arguments=record.arguments)
    return replace(state, batch=state.batch | {record.call: replace(slot, call=call, checked=True)})


def _tool_dispatched(state: AgentState, record: r.ToolDispatched) -> AgentState:
    slot = _unsettled_slot(state, record.effect, record.call)
    if slot.running or (slot.starts and not slot.idempotent):
        raise StateError(f"Tool call {record.call} has already started.")
    if slot.waiting:
        raise StateError(f"Tool call {record.call} is waiting for a decision.")
    slot = replace(
        slot,
        starts=slot.starts + 1,
        running=True,
        checked=True,
        idempotent=record.idempotent,
        pause_if_unknown=record.pause_if_unknown,
    )
    effect = replace(state.effect, executing=True, recovered=False)
    return replace(state, effect=effect, batch=state.batch | {record.call: slot})


def _tool_settled(state: AgentState, record: r.ToolSettled) -> AgentState:
    call = record.result.call_id
    slot = _unsettled_slot(state, record.effect, call)
    if record.served is not None and state.restriction is not None:
        state = replace(state, restriction=state.restriction.after_serving(record.served))
    run = state.run
    if slot.spent:
        run = replace(run, totals=run.totals + slot.spent)
    if slot.pending:
        # The result answers everything that the call was waiting for.
        given = record.result
        if slot.is_edited:
            given = replace(given, content=given.parts[:-1])  # The last is our note of the edit.
        decisions = [Decision(pending.id, pending.wait, given) for pending in slot.pending]
        run = _remember_decisions(run, *decisions)
    batch = state.batch | {call: replace(slot, running=False, result=record.result, pending=())}
    results = [slot.result for slot in batch.values() if slot.result is not None]
    if len(results) < len(batch):
        # Even in a paused run, this may be the result that a sequential call was waiting for.
        return _paused_if_all_wait(replace(state, phase=Phase.TOOLS, batch=batch, run=run))
    # Results enter the history together, so that they keep the order of their calls.
    run = replace(run, rounds=run.rounds + 1)
    history, handoffs = state.history.appended(*results), state.handoffs
    if run.next_agent is not None:
        handoffs = (*handoffs, (len(history), run.next_agent))
        run = replace(run, agent=run.next_agent, next_agent=None)
    return _advance(replace(state, batch={}, run=run, history=history, handoffs=handoffs))


def _tool_waiting(state: AgentState, record: r.ToolWaiting) -> AgentState:
    slot = _unsettled_slot(state, record.effect, record.call)
    _require(state, bool(record.pending), "wait for nothing")
    slot = replace(slot, running=False, pending=record.pending, decisions=(), checked=True)
    return _paused_if_all_wait(replace(state, batch=state.batch | {record.call: slot}))


def _interrupted(state: AgentState) -> AgentState:
    batch = dict(state.batch)
    for call, slot in state.batch.items():
        if slot.running:
            batch[call] = replace(slot, interruptions=slot.interruptions + 1)
    return replace(state, batch=batch)


def _delegated(state: AgentState, call: str, spent: Totals) -> AgentState:
    slot = _unsettled_slot(state, state.effect.number, call)
    if spent.calls > (slot.spent.calls if slot.spent else 0):
        # The sub-agent has made progress, so it is not what keeps killing the process.
        slot = replace(slot, interruptions=min(slot.interruptions, 1))
    return replace(state, batch=state.batch | {call: replace(slot, spent=spent)})


def _decided(state: AgentState, decision: Decision) -> AgentState:
    """Apply a decision to the call that waits for it, so that the batch can go on."""
    answered = (decision.call, decision.wait)
    for call, slot in state.batch.items():
        rest = tuple(pending for pending in slot.pending if (pending.id, pending.wait) != answered)
        if len(rest) == len(slot.pending):
            continue
        if call != decision.call:
            # The waiting call is a sub-agent's, which gets the decision when it is resumed.
            slot = replace(slot, pending=rest, decisions=(*slot.decisions, decision))
        elif decision.wait is Wait.APPROVAL and decision.result is None:
            slot = replace(slot, pending=rest, approved=True)
            if decision.arguments is not None:
                edited = replace(slot.call, arguments=decision.arguments)
                slot = replace(slot, call=edited, unedited=slot.call.arguments)
        else:
            break  # a result for one of the run's own calls must come as `ToolSettled`
        run = _remember_decisions(state.run, decision)
        return replace(state, phase=Phase.TOOLS, run=run, batch=state.batch | {call: slot})
    raise StateError(f"Tool call {decision.call} is not waiting for that decision.")


def _remember_decisions(run: Run, *decisions: Decision) -> Run:
    """Note what was decided, so that a repeated answer can be told from a conflicting one."""
    verdicts, checksums = dict(run.verdicts), dict(run.checksums)
    for decision in decisions:
        verdicts[decision.call] = decision.verdict
        if (checksum := decision.checksum) is not None:
            checksums[decision.call] = checksum
    return replace(run, verdicts=verdicts, checksums=checksums)


def _paused_if_all_wait(state: AgentState) -> AgentState:
    if all(slot.result or slot.waiting for slot in state.batch.values()):
        return _stopped(state, Phase.PAUSED)
    return state


def _unsettled_slot(state: AgentState, effect: int, call: str) -> Slot:
    """Return the slot of a call in the current batch, which must not have a result yet."""
    _require_effect(state, effect, Phase.PAUSED if state.phase is Phase.PAUSED else Phase.TOOLS)
    slot = state.batch.get(call)
    if slot is None or slot.result is not None:
        raise StateError(f"Tool call {call} is not waiting for a result.")
    return slot


def _pending_again(state: AgentState, record: r.Deferred | r.Recovered) -> AgentState:
    """Return an effect that had been recorded as started to the state of waiting to start."""
    _require(state, not state.idle or state.open_call is not None, "suspend an effect")
    _require_effect(state, record.effect, state.phase)
    recovered = isinstance(record, r.Recovered)
    batch = dict(state.batch)
    for call, slot in state.batch.items():
        if slot.running:
            # A deferred start never happened. A recovered one may have, so it stays counted.
            starts = slot.starts if recovered else slot.starts - 1
            batch[call] = replace(slot, running=False, starts=starts)
    effect = replace(state.effect, executing=False, recovered=recovered)
    return replace(state, batch=batch, effect=effect, held=state.open_call is not None)


def _notice_added(state: AgentState, record: r.NoticeAdded) -> AgentState:
    """Append the notice to the latest user message or tool result, or else add it on its own."""
    _require_effect(state, record.effect, Phase.GENERATING)
    state = replace(state, effect=replace(state.effect, noticed=True))
    for index in reversed(range(len(state.history))):
        message = state.history[index]
        if isinstance(message, UserMessage | ToolResult) and index not in state.view.hidden:
            message = replace(message, content=(*message.parts, Text(record.text)))
            view = state.view.without_cuts(range(index, index + 1))  # a cut would hide the notice
            return replace(state, history=state.history.amended(index, message), view=view)
    return replace(state, history=state.history.appended(UserMessage(record.text, automatic=True)))


def _truncated(state: AgentState, record: r.HistoryTruncated) -> AgentState:
    _require(state, state.idle, "truncate the history")
    if not 0 <= record.length <= len(state.history):
        raise StateError(f"The history has {len(state.history)} messages; choose an index in it.")
    history = state.history[: record.length]
    # The history was well formed, so only a cut between a call and its result can spoil it.
    if record.length < len(state.history) and isinstance(state.history[record.length], ToolResult):
        check_well_formed(history, "The truncated history")
    view = state.view.truncated(history, len(state.history))
    return replace(
        state,
        phase=Phase.READY,
        history=history,
        view=view,
        last_usage=None,
        anchor=TokenCalibration(),
        handoffs=tuple(each for each in state.handoffs if each[0] <= record.length),
    )


def _replaced(state: AgentState, record: r.HistoryReplaced) -> AgentState:
    _require(state, state.at_boundary if record.mid_run else state.idle, "replace the history")
    check_well_formed(record.history)
    history = History(record.history)
    state = replace(
        state, history=history, last_usage=record.usage, view=View(), anchor=TokenCalibration()
    )
    if state.agent is not None:
        state = replace(state, handoffs=((0, state.agent),))
    if not record.mid_run:
        return replace(state, phase=Phase.READY)
    if not history:
        raise StateError("A run cannot go on from an empty history.")
    run = replace(state.run, ends=None, failure="", halt="", blocked=None)
    return _advance(replace(state, run=run))


def _require(state: AgentState, allowed: bool, action: str) -> None:
    if not allowed:
        raise wrong_phase(state, action)


def _require_between_rounds(state: AgentState, action: str) -> None:
    _require(state, state.phase is Phase.GENERATING and not state.in_flight, action)


def _require_message(state: AgentState, index: int) -> None:
    _require(state, 0 <= index < len(state.history), "change a message that it lacks")


def _require_effect(state: AgentState, number: int, phase: Phase) -> None:
    """Refuse a record that belongs to any effect but the current one."""
    if state.phase is not phase or state.effect.number != number:
        raise StateError(f"Effect {number} is not the outstanding one.")


def wrong_phase(state: AgentState, action: str) -> StateError:
    """Return the error for an action that the state does not allow, with advice on what to do."""
    if state.in_flight:
        advice = "If its effect was dropped in flight, call recover_interrupted first."
    elif state.pending:
        shown = "; ".join(str(pending) for pending in state.pending[:_PENDING_SHOWN])
        if len(state.pending) > _PENDING_SHOWN:
            shown += "; and more"
        advice = f"{shown}. Approve, deny or supply each, or abandon the run."
    elif not state.idle:
        advice = "Finish the run with continue_run first."
    elif state.phase in (Phase.FAILED, Phase.CANCELLED) and state.can_reopen:
        advice = "Call reopen_run to go on with the run, or start_run for a new one."
    else:
        advice = "Start a run first."
    return StateError(f"The agent cannot {action} in phase '{state.phase}'. {advice}")
