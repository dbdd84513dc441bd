"""Takes one session's journal from start to end, and has the loop redo each of its decisions.

Each check starts from the recorded state, and covers one stretch in which the loop needs nothing
from outside: up to a request, after a reply, before a wave of tool calls, or after a result. All
that lies between is followed as it was recorded. So a crash, a retry, a wait or a person's decision
never has to be reproduced, and the rules themselves are the loop's own.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from tallyloop.config.agent_config import AgentConfig
from tallyloop.context.policy import ContextPolicy
from tallyloop.core import records as r
from tallyloop.core.events import TraceContext
from tallyloop.core.state import Phase
from tallyloop.core.text import excerpt
from tallyloop.core.usage import GENERATION, CallStatus
from tallyloop.loop.children import MAX_DEPTH, child_config, child_trace
from tallyloop.replay import batch_check, hook_check
from tallyloop.replay.cursor import Cursor, begins_turn
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.output_check import GivenTypes, check_output
from tallyloop.replay.preparation import preparation_length
from tallyloop.replay.recording import Recording
from tallyloop.replay.redaction_check import Redactions
from tallyloop.replay.reply_check import check_reply
from tallyloop.replay.report import Difference, DifferenceKind, SubagentCall
from tallyloop.replay.request_check import RequestCheck, note_unsent
from tallyloop.replay.runtime import ReplayRuntime


class Replay:
    """What the walks through one recording's sessions share.

    Attributes:
        steps: How many replies have been replayed.
        reached: The ids of the sessions that have been replayed or noted as unchecked.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.notes = Notes()
        self.steps = 0
        self.reached = {recording.session}


class Walk:
    """The replay of one session.

    Args:
        replay: The replay that it is part of.
        trace: The ids of the session.
        config: Today's configuration of the session's first agent.
        given: The types that were passed to `ask`.
        parent_has_budget: Whether the run of a parent had a budget.
    """

    def __init__(
        self,
        replay: Replay,
        trace: TraceContext,
        config: AgentConfig,
        given: GivenTypes,
        *,
        parent_has_budget: bool = False,
    ) -> None:
        if config.context_policy is None:  # This is what a session does.
            config = config.replace(context_policy=ContextPolicy())
        self._replay = replay
        self._notes = replay.notes
        self._trace = trace
        self._config = config
        self._agents = config.agents()
        self._given = given
        self._runtimes: dict[str | None, ReplayRuntime] = {}
        self._cursor = Cursor(replay.recording.journals[trace.session_id])
        self._redactions = Redactions(
            replay.recording, trace.session_id, self._cursor, replay.notes
        )
        self._requests = RequestCheck(
            self._cursor, self._redactions, parent_has_budget=parent_has_budget
        )
        self._is_under_budget = parent_has_budget or _has_budget(self._cursor.entries)
        # A changed schema is reported at the end of its run, unless an answer no longer parses.
        self._changed_output: Difference | None = None

    async def run(self, from_turn: int = 1) -> Difference | None:
        """Return the first difference in the session or its sub-agents, if there is one."""
        cursor = self._cursor
        if from_turn > 1:
            self._pass_turns(from_turn - 1)
        while (record := cursor.peek()) is not None:
            if self._changed_output and (begins_turn(record) or type(record) is r.RunStarted):
                break
            difference = await self._check_next(record)
            if difference is None:
                continue
            if difference.kind is DifferenceKind.ANSWER:
                return difference  # It says more than the change of schema that caused it.
            return self._changed_output or difference
        return self._changed_output

    def _pass_turns(self, turns: int) -> None:
        """Move the cursor past the first turns, and check nothing in them."""
        cursor = self._cursor
        while (record := cursor.peek()) is not None:
            if cursor.turn == turns and begins_turn(record):
                return
            if type(record) is r.ToolDispatched:
                self._replay.reached.add(record.call)
            cursor.advance()

    async def _check_next(self, record: r.Record) -> Difference | None:
        """Check what the loop made next, and pass it. Anything else is only passed."""
        cursor, state = self._cursor, self._cursor.state
        if type(record) is r.InputAppended and not record.steers:
            return await self._check_input(record)
        if type(record) is r.Replied:
            return await self._check_reply()
        if type(record) is r.RunBlocked and _is_answered(cursor.peek(-1)):
            return self._check_blocked_answer(record)
        if type(record) is r.CompactionPoint and record.requested:
            cursor.advance()
            while type(cut := cursor.peek()) is r.Cut and cut.reason == "compaction":
                cursor.advance()
            return None

        is_due = state.open_call is None or state.call_deferred
        if state.phase is Phase.GENERATING and is_due and state.run.blocked is None:
            length = preparation_length(cursor)
            if length or _ends_preparation(record):
                return await self._check_request(length)
            is_about_reply = isinstance(cursor.peek(-1), r.Replied | r.AnswerRejected)
            if type(record) is r.RunFailed and not (state.effect.attempts or is_about_reply):
                self._note_place(cursor.replies + 1)
                note_unsent(self._notes)
        if state.phase is Phase.TOOLS and (length := batch_check.wave_length(cursor)):
            return await self._check_wave(length)
        if type(record) is r.ToolSettled:
            slot = state.batch.get(record.result.call_id)
            if slot and (slot.running or slot.pending):
                return await self._check_result(record)
        if type(record) is r.Delegated and not self._replay.recording.journals.get(record.call):
            self._note_place(cursor.replies)
            why = "Its session has been forgotten, or was not one of `run_subagent`."
            self._notes.skip(f"The agent inside {self._name_of(record.call)}", why)
        cursor.advance()
        return None

    async def _check_input(self, record: r.InputAppended) -> Difference | None:
        cursor = self._cursor
        runtime = self._runtime_at_cursor(cursor.replies + 1)
        if type(started := cursor.peek(1)) is r.RunStarted and started.labels is not None:
            runtime.run_labels = started.labels
        finding = self._check_agent_is_reachable() or await hook_check.check_input(runtime, record)
        cursor.advance()
        return self._as_difference(finding, cursor.state.seq, runtime)

    async def _check_request(self, length: int) -> Difference | None:
        cursor, seq = self._cursor, self._cursor.state.seq + 1
        outcome = cursor.peek(length)
        is_final = isinstance(outcome, r.Answered | r.RunBlocked)
        runtime = self._runtime_at_cursor(cursor.replies if is_final else cursor.replies + 1)
        if finding := self._check_agent_is_reachable():
            return self._as_difference(finding, seq, runtime)
        if finding := check_output(runtime, cursor, self._given):
            difference = self._as_difference(finding, seq, runtime)
            if runtime.run_parser is None or cursor.state.run.output is None:
                return difference
            self._changed_output = self._changed_output or difference

        finding = await self._requests.check(runtime, length)
        if _ends_preparation(outcome):
            cursor.advance()
        if finding and finding.kind is DifferenceKind.FINAL:
            self._notes.step = cursor.replies  # The result is the last step's.
        await asyncio.sleep(0)  # A long replay must not hold up its event loop.
        return self._as_difference(finding, seq, runtime)

    async def _check_reply(self) -> Difference | None:
        cursor, seq = self._cursor, self._cursor.state.seq + 1
        runtime = self._runtime_at_cursor(cursor.replies + 1)
        self._replay.steps += 1
        return self._as_difference(await check_reply(runtime, cursor), seq, runtime)

    def _check_blocked_answer(self, record: r.RunBlocked) -> Difference | None:
        runtime = self._runtime_at_cursor(self._cursor.replies + 1)
        self._cursor.advance()
        finding = hook_check.check_blocked_answer(runtime, record)
        return self._as_difference(finding, self._cursor.state.seq, runtime)

    async def _check_wave(self, length: int) -> Difference | None:
        cursor = self._cursor
        runtime, batch = self._runtime_at_cursor(cursor.replies), cursor.state.batch
        entries = cursor.advance(length)
        finding = await batch_check.check_wave(runtime, entries)
        difference = self._as_difference(finding, entries[0].seq, runtime)
        for entry in entries:
            if difference is None and type(entry.record) is r.ToolDispatched:
                call = batch[entry.record.call].call
                difference = await self._follow_subagent(runtime, call.id, call.name)
        return difference

    async def _follow_subagent(
        self, parent: ReplayRuntime, session: str, tool: str
    ) -> Difference | None:
        replay = self._replay
        if session in replay.reached or session not in replay.recording.journals:
            return None
        replay.reached.add(session)
        config = parent.subagents.get(tool)
        if config is None or self._trace.depth >= MAX_DEPTH:
            self._note_place(self._cursor.replies)
            self._notes.skip(
                f"The sub-agent of {excerpt(tool, 80)}",
                "Its tool does not declare it. Mark the tool with tool(subagent=CONFIG).",
                avoidable=True,
            )
            return None
        config = child_config(config, parent.original)
        trace = child_trace(session, self._trace)
        walk = Walk(replay, trace, config, GivenTypes(), parent_has_budget=self._is_under_budget)
        difference = await walk.run()
        if difference is None:
            return None
        caller = SubagentCall(tool, max(self._cursor.turn, 1), self._cursor.replies)
        return replace(difference, via=(caller, *difference.via))

    async def _check_result(self, record: r.ToolSettled) -> Difference | None:
        cursor = self._cursor
        runtime, previous = self._runtime_at_cursor(cursor.replies), cursor.peek(-1)
        handed_to = previous.agent if type(previous) is r.HandoffMade else None
        finding = await batch_check.check_result(runtime, record, handed_to)
        seq = cursor.state.seq if handed_to else cursor.state.seq + 1
        cursor.advance()
        return self._as_difference(finding, seq, runtime)

    def _note_place(self, step: int) -> None:
        """Say which session and step any finding or unchecked part now belongs to."""
        self._notes.session, self._notes.step = self._trace.session_id, step

    def _runtime_at_cursor(self, step: int) -> ReplayRuntime:
        """Return the agent that has the conversation, set to the state at the cursor."""
        cursor, notes = self._cursor, self._notes
        state = cursor.state
        self._note_place(step)
        notes.read_history = notes.read_labels = False
        notes.at = cursor.entries[cursor.position].at
        name = state.agent if state.agent in self._agents else self._config.name
        runtime = self._runtimes.get(name)
        if runtime is None:
            agent = self._agents[name]
            runtime = ReplayRuntime(self._config, agent, self._trace, notes, self._redactions)
            self._runtimes[name] = runtime
        runtime.run_labels = state.labels
        runtime.start_from(state, self._requests.prefix_for(state))
        return runtime

    def _check_agent_is_reachable(self) -> Finding | None:
        agent = self._cursor.state.agent
        if agent is None or agent in self._agents:
            return None
        summary = f"The conversation is with {excerpt(agent, 80)}, which no handoff reaches now."
        return Finding(DifferenceKind.HANDOFF, summary, agent, "\n".join(map(str, self._agents)))

    def _name_of(self, call: str) -> str:
        slot = self._cursor.state.batch.get(call)
        return excerpt(slot.call.name if slot else call, 80)

    def _as_difference(
        self, finding: Finding | None, seq: int, runtime: ReplayRuntime
    ) -> Difference | None:
        """Return a finding with its place, which is entry `seq` unless it names another."""
        if finding is None or self._redactions.excuses(
            finding, seq, runtime.config, runtime.run_parser
        ):
            return None
        return Difference(
            kind=finding.kind,
            summary=finding.summary,
            session=self._trace.session_id,
            turn=max(self._cursor.turn, 1),
            step=self._notes.step,
            seq=finding.seq or seq,
            recorded=finding.recorded,
            now=finding.now,
            agent=runtime.config.name,
        )


def _has_budget(entries: Sequence[r.Entry]) -> bool:
    """Say whether any run had a budget, which its sub-agents shared."""
    records = (entry.record for entry in entries)
    limits = (each.limits for each in records if isinstance(each, r.RunStarted | r.RunLimited))
    return any(each is not None and each.is_budget for each in limits)


def _ends_preparation(record: r.Record | None) -> bool:
    """Say whether a record is a request for a reply, or an end of the run in place of one."""
    if type(record) is r.CallOpened:
        return record.row.purpose == GENERATION
    return isinstance(record, r.Answered | r.RunHalted | r.RunBlocked)


def _is_answered(record: r.Record | None) -> bool:
    """Say whether a record closes a call whose reply had finished."""
    return type(record) is r.CallClosed and record.closing.status is CallStatus.OK
