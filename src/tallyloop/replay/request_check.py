"""Has the loop prepare a request from a recorded state, and compares it with the one that left."""

from tallyloop.context.policy import ContextPolicy
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    ContextOverflow,
    HookError,
    describe_error,
)
from tallyloop.core.messages import PromptPrefix
from tallyloop.core.protocols import spec_of
from tallyloop.core.state import AgentState
from tallyloop.core.usage import GENERATION
from tallyloop.replay import limit_check
from tallyloop.replay.cursor import Cursor
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.limit_check import GOES_ON
from tallyloop.replay.models import StandInModel
from tallyloop.replay.output_check import note_unknown_type
from tallyloop.replay.prefix_check import compare_prefixes
from tallyloop.replay.preparation import (
    SHAPING,
    NeedsSummary,
    Preparation,
    RecordedGate,
    RecordedPreparer,
    with_summaries,
)
from tallyloop.replay.redaction_check import Redactions
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.request_diff import (
    compare_endings,
    compare_requests,
    ending_in,
    first_departure,
)
from tallyloop.replay.runtime import ReplayRuntime


class RequestCheck:
    """Checks each request of one session, and each end of a run that took a request's place.

    Attributes:
        prefix: Today's form of the prefix, as of the last request that was checked.
    """

    def __init__(self, cursor: Cursor, redactions: Redactions, *, parent_has_budget: bool) -> None:
        self.prefix: PromptPrefix | None = None
        self._cursor = cursor
        self._redactions = redactions
        self._parent_has_budget = parent_has_budget
        self._recorded_prefix: PromptPrefix | None = None
        records = (entry.record for entry in cursor.entries)
        self._was_cleared = any(
            type(each) is r.Cut and each.reason == "cleared" for each in records
        )

    def prefix_for(self, state: AgentState) -> PromptPrefix | None:
        """Return today's form of a recorded state's prefix, if that has been checked."""
        return self.prefix if state.prefix is self._recorded_prefix else None

    async def check(self, runtime: ReplayRuntime, length: int) -> Finding | None:
        """Check and pass the next `length` entries, which `preparation_length` has counted."""
        cursor = self._cursor
        outcome = cursor.peek(length)
        if type(outcome) is r.CallOpened and outcome.row.fallback:
            length -= self._pass_earlier_models(length)
        runtime.start_from(cursor.state, self.prefix_for(cursor.state))
        entries = cursor.advance(length)
        recorded = Preparation(entries, [entry.record for entry in entries], cursor.state)
        if type(outcome) is r.CallOpened and outcome.row.purpose == GENERATION:
            return await self._check_request(runtime, recorded, outcome)
        if isinstance(outcome, r.Answered | r.RunHalted | r.RunBlocked):
            return await self._check_ending(runtime, recorded, outcome)
        if any(isinstance(record, r.Cut | r.CompactionPoint) for record in recorded.records):
            runtime.notes.skip("Cuts that no request followed", "The run stopped before it left.")
        return None

    def _pass_earlier_models(self, length: int) -> int:
        """Follow what was recorded for models that were then given up, and return its length."""
        cursor = self._cursor
        while length and type(cut := cursor.peek(length - 1)) is r.Cut and cut.model:
            length -= 1
        cursor.advance(length)
        return length

    async def _check_ending(
        self,
        runtime: ReplayRuntime,
        recorded: Preparation,
        ending: r.Answered | r.RunHalted | r.RunBlocked,
    ) -> Finding | None:
        start, journal = runtime.journal.state, runtime.journal
        if not runtime.knows_type and type(ending) is not r.RunHalted:
            note_unknown_type(runtime, start.run.output)
            return None
        seq = recorded.state.seq + 1

        async def check() -> Finding | None:
            journal.restore(start)
            try:
                await RecordedPreparer(runtime, ()).check_last_round(CancelToken())
            except AgentInteractionError as error:
                journal.end(error)
            now = ending_in(journal.written)
            if type(ending) is r.RunHalted and not isinstance(now, r.Answered | r.RunBlocked):
                if type(now) is r.RunHalted:
                    return None
                limits = recorded.state.run.limits
                return limit_check.check_recorded_halt(
                    runtime, limits, ending, parent_has_budget=self._parent_has_budget
                )
            if now is None and type(ending) is r.RunBlocked:
                note_unsent(runtime.notes)  # It was not a final tool's answer that was blocked.
                return None
            return compare_endings(runtime, ending, now)

        finding = await runtime.notes.confirmed("What on_answer decides", check)
        return None if finding is None else finding._replace(seq=seq)

    async def _check_request(
        self, runtime: ReplayRuntime, recorded: Preparation, opened: r.CallOpened
    ) -> Finding | None:
        start, records = runtime.journal.state, recorded.records
        model = runtime.models.stand_in_for(opened, recorded.state)
        model.takes_schemas = not any(type(record) is r.OutputRequested for record in records)
        runtime.components.models = runtime.models.lineup(model, opened.row.fallback)
        runtime.expect(recorded.state.prefix, self._cursor.started.format)
        window = None
        if runtime.components.policy:
            window = await runtime.models.window_for(opened, model)

        unconfirmed: Finding | None = None

        async def check(*, asks_functions: bool = True) -> Finding | None:
            nonlocal unconfirmed
            runtime.journal.restore(start)
            gate = RecordedGate(runtime, window, records)
            preparer = RecordedPreparer(runtime, records, asks_functions=asks_functions)
            found = await self._prepare_and_compare(runtime, preparer, gate, recorded, opened)
            if found is not None and found.seq is None:
                found = found._replace(seq=first_departure(recorded, runtime.journal.written))
            unconfirmed = found
            return found

        config = runtime.config
        if config.before_generation_notice or config.history_filter or config.hooks:
            finding = await runtime.notes.confirmed("A notice, filter or final answer", check)
            if unconfirmed and (finding is None or finding.kind is DifferenceKind.MESSAGES):
                # What those functions do must not hide a change to the rest of the request.
                finding = await check(asks_functions=False) or finding
        else:
            finding = await check()
        if finding is not None:
            return finding
        limits, following = recorded.state.run.limits, self._cursor.peek(1)
        finding = limit_check.check_budget(runtime, limits, model, opened, following)
        return None if finding is None else finding._replace(seq=recorded.state.seq + 1)

    async def _prepare_and_compare(
        self,
        runtime: ReplayRuntime,
        preparer: RecordedPreparer,
        gate: RecordedGate,
        recorded: Preparation,
        opened: r.CallOpened,
    ) -> Finding | None:
        journal, failure = runtime.journal, None
        try:
            await preparer.prepare(gate, CancelToken())
        except (Blocked, HookError) as error:
            journal.end(error)
        except Exception as error:
            failure = error
        if preparer.finding:
            return preparer.finding
        if journal.state.idle:
            if runtime.knows_type or journal.state.run.halt:
                return compare_endings(runtime, None, ending_in(journal.written))
            note_unknown_type(runtime, journal.state.run.output)
            return None
        if failure is not None and not isinstance(failure, NeedsSummary | ContextOverflow):
            summary = "Preparing this request now fails."
            return Finding(DifferenceKind.ERROR, summary, GOES_ON, describe_error(failure))

        if finding := self._check_prefix(recorded, journal.state.prefix):
            return finding
        finding = compare_requests(recorded, journal.written, journal.state, gate.model, failure)
        is_about_size = finding and finding.kind in (DifferenceKind.CUT, DifferenceKind.COMPACTION)
        if is_about_size and (why := self._why_sizes_are_unsure(runtime, recorded, opened)):
            runtime.notes.skip("Cuts and compactions", why)
            return None
        return finding

    def _check_prefix(self, recorded: Preparation, now: PromptPrefix) -> Finding | None:
        old = recorded.state.prefix
        if old is self._recorded_prefix and now is self.prefix:
            return None
        finding = compare_prefixes(self._redactions.filled(old, now), now)
        if finding is None:
            self._recorded_prefix, self.prefix = old, now
            return None
        changes = [entry.seq for entry in recorded.entries if type(entry.record) is r.PrefixChanged]
        summary = finding.summary
        if changes and now is self.prefix:
            summary += " The session's own configuration changed here, and this is the earlier one."
        elif turn := self._turn_that_has(now):
            summary += (
                " The session's own configuration was later changed to this one, so turn "
                f"{turn} is the first that can be replayed with it (from_turn={turn}, or "
                f"--from-turn {turn})."
            )
        return finding._replace(summary=summary, seq=min(changes, default=recorded.state.seq + 1))

    def _turn_that_has(self, prefix: PromptPrefix) -> int | None:
        """Return the first later turn that began with this prefix, if there is one."""
        cursor = self._cursor
        turn, checked_turn, matches = cursor.turn, cursor.turn, False
        for entry in cursor.entries[cursor.position :]:
            record = entry.record
            if type(record) is r.InputAppended and not record.steers:
                turn += 1
            elif type(record) is r.PrefixChanged:
                matches = compare_prefixes(record.prefix, prefix) is None
            elif type(record) is r.CallOpened and turn > checked_turn:
                if matches:
                    return turn
                checked_turn = turn
        return None

    def _why_sizes_are_unsure(
        self, runtime: ReplayRuntime, recorded: Preparation, opened: r.CallOpened
    ) -> str:
        """Return why a difference in cuts may not be the configuration's doing, if it may not."""
        records, model = recorded.records, runtime.components.models[-1]
        had_summary = any(type(record) is r.CallOpened for record in records)
        if had_summary and not with_summaries(records):
            return "The policy had a summary written, and the journal has only what it made of it."
        if self._cursor.started.format == 1 and any(isinstance(each, SHAPING) for each in records):
            return "The release that wrote format 1 sized and worded them in its own way."
        if self._redactions.has_changed_sizes:
            return self._redactions.why_sizes_are_unsure(recorded.entries, runtime.journal.written)
        if isinstance(model, StandInModel) and model.is_configured:
            return ""
        advice = f"Give the configuration {spec_of(model)} to check them."
        if runtime.cache.measure(recorded.state, model).counted != opened.counted:
            return f"They depend on how the model counts a request. {advice}"
        policy = runtime.config.context_policy
        clears = isinstance(policy, ContextPolicy) and policy.keep_results is not None
        if clears and self._was_cleared:
            return f"When results are cleared depends on the model's prices. {advice}"
        return ""


def note_unsent(notes: Notes) -> None:
    """Note that a run failed where a request was due, so that there is none to compare with."""
    notes.skip("A request that never left", "The run failed first, as the journal has it.")
