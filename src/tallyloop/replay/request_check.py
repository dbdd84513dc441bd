"""Has the loop prepare a request from a recorded state, and compares it with the one that left."""

from collections.abc import Sequence
from typing import NamedTuple

from tallyloop.config.request import build_request
from tallyloop.context.policy import ContextPolicy
from tallyloop.core import decide
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    ContextOverflow,
    HookError,
    describe_error,
)
from tallyloop.core.messages import AssistantMessage, PromptPrefix
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.usage import GENERATION, CallStatus
from tallyloop.core.window import Window
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.generation import Generation
from tallyloop.replay import hook_check, limit_check
from tallyloop.replay.cursor import Cursor
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.limit_check import GOES_ON
from tallyloop.replay.models import StandInModel
from tallyloop.replay.output_check import note_unknown_type
from tallyloop.replay.prefix_check import compare_prefixes
from tallyloop.replay.redacted import Redactions
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime
from tallyloop.replay.wording import message_text, messages_text

# The loop records these before it opens a request and makes that fit.
_BEFORE_FITTING = (r.AnswerRejected, r.InputAppended, r.HistoryFiltered, r.NoticeAdded)
# These change what a model is sent. So does a `PrefixChanged`, which is compared by itself.
_SHAPING = (*_BEFORE_FITTING, r.OutputRequested, r.Cut, r.CompactionPoint)
# Of two requests, this many messages are shown from the first that differs.
_MESSAGES_SHOWN = 6


def preparation_length(cursor: Cursor) -> int:
    """Return how many of the next entries the loop made on its way to a request, or to an end."""
    length = 0
    while _is_preparation(cursor.peek(length), cursor.peek(length + 1)):
        length += 1
    return length


def _is_preparation(record: r.Record | None, following: r.Record | None) -> bool:
    match record:
        case r.CallOpened():  # A summary that was broken off ends the preparation.
            return record.row.purpose != GENERATION and type(following) is r.CallClosed
        case r.CallClosed():  # That of a summary, or of a call that never left.
            return record.closing.status is not CallStatus.INTERRUPTED
        case r.Cut():  # A provider's rejection of an image is followed as recorded.
            return record.reason != "rejected"
        case r.CompactionPoint():
            return not record.requested
        case r.OutputRequested():  # A repair is asked for when a failed run is reopened.
            return not record.repair
        case r.InputAppended():
            return record.steers
    return isinstance(record, (*_SHAPING, r.PrefixChanged, r.RunLimited))


class _NeedsSummary(Exception):
    """The policy asks for a summary that the run did not have."""


class _RecordedGate(LoopGate):
    """A gate that takes the window and any summary from the recording."""

    def __init__(
        self, runtime: ReplayRuntime, window: Window | None, records: Sequence[r.Record]
    ) -> None:
        super().__init__(runtime, CancelToken(), model_index=len(runtime.components.models) - 1)
        self._notes = runtime.notes
        self._recorded_window = window
        self._summaries = _with_summaries(records)

    async def window_of(self, model: GenerativeModel) -> Window | None:
        if model is self.model:
            return self._recorded_window
        return await StandInModel(model, is_configured=True).find_window()

    async def summarise(self, request: Request, model: GenerativeModel) -> AssistantMessage | None:
        if not self._summaries:
            raise _NeedsSummary
        point = self._summaries.pop(0)
        self._notes.skip("The text of a summary", "It is the one that the model wrote in the run.")
        return AssistantMessage(point.compaction.summary) if point.summarised else None

    def warn_once(self, topic: str, message: str) -> None:
        return

    def _check_hosted_tools(self, prefix: PromptPrefix) -> None:
        return  # What the model honours may be something that only its server says.


def _with_summaries(records: Sequence[r.Record]) -> list[r.CompactionPoint]:
    points = (record for record in records if type(record) is r.CompactionPoint)
    return [point for point in points if point.summarised or point.summary_failed]


class _RecordedGeneration(Generation):
    """Prepares a request, and is steered by the inputs that steered the recorded one.

    Args:
        runtime: The agent.
        records: What the run recorded on its way to the request.
        asks_functions: False takes from `records` what a notice, a history filter or `on_answer`
            did, and calls none of them.

    Attributes:
        finding: The first difference in what `on_input` makes of those inputs.
    """

    def __init__(
        self, runtime: ReplayRuntime, records: Sequence[r.Record], *, asks_functions: bool = True
    ) -> None:
        super().__init__(runtime)
        self._replay = runtime
        self._records = records
        self._asks_functions = asks_functions
        self.finding: Finding | None = None

    async def prepare(self, gate: LoopGate, cancel: CancelToken) -> None:
        if self._asks_functions:
            await super().prepare(gate, cancel)
            return
        self._journal.record(*(each for each in self._records if isinstance(each, _BEFORE_FITTING)))
        await self._make_request_fit(gate, cancel)

    async def look_back(self) -> None:
        """Do only the part of `prepare` that may end the run."""
        if not self._has_looked_back:
            await self._look_back(CancelToken())

    async def _take_steering(self, cancel: CancelToken) -> None:
        for record in self._records:
            if type(record) is r.InputAppended:
                self.finding = self.finding or await hook_check.check_input(self._replay, record)
                self._journal.record(record)


class _Recorded(NamedTuple):
    entries: Sequence[r.Entry]  # These are the preparation, without what it led to.
    records: list[r.Record]
    state: AgentState  # This is the state after them.


class RequestCheck:
    """Checks each request of one session, and each end of a run that took a request's place.

    Attributes:
        prefix: Today's form of the prefix, as of the last request that was checked.
    """

    def __init__(self, cursor: Cursor, redactions: Redactions, *, is_bound_above: bool) -> None:
        self.prefix: PromptPrefix | None = None
        self._cursor = cursor
        self._redactions = redactions
        self._is_bound_above = is_bound_above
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
        recorded = _Recorded(entries, [entry.record for entry in entries], cursor.state)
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
        recorded: _Recorded,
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
                await _RecordedGeneration(runtime, ()).look_back()
            except AgentInteractionError as error:
                journal.end(error)
            now = _ending_in(journal.written)
            if type(ending) is r.RunHalted and not isinstance(now, r.Answered | r.RunBlocked):
                if type(now) is r.RunHalted:
                    return None
                limits = recorded.state.run.limits
                return limit_check.check_recorded_halt(
                    runtime, limits, ending, is_bound_above=self._is_bound_above
                )
            if now is None and type(ending) is r.RunBlocked:
                note_unsent(runtime.notes)  # It was not a final tool's answer that was blocked.
                return None
            return _compare_endings(runtime, ending, now)

        finding = await runtime.notes.confirmed("What on_answer decides", check)
        return None if finding is None else finding._replace(seq=seq)

    async def _check_request(
        self, runtime: ReplayRuntime, recorded: _Recorded, opened: r.CallOpened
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
            gate = _RecordedGate(runtime, window, records)
            generation = _RecordedGeneration(runtime, records, asks_functions=asks_functions)
            found = await self._prepare_and_compare(runtime, generation, gate, recorded, opened)
            if found is not None and found.seq is None:
                found = found._replace(seq=_first_departure(recorded, runtime.journal.written))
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
        generation: _RecordedGeneration,
        gate: _RecordedGate,
        recorded: _Recorded,
        opened: r.CallOpened,
    ) -> Finding | None:
        journal, failure = runtime.journal, None
        try:
            await generation.prepare(gate, CancelToken())
        except (Blocked, HookError) as error:
            journal.end(error)
        except Exception as error:
            failure = error
        if generation.finding:
            return generation.finding
        if journal.state.idle:
            if runtime.knows_type or journal.state.run.halt:
                return _compare_endings(runtime, None, _ending_in(journal.written))
            note_unknown_type(runtime, journal.state.run.output)
            return None
        if failure is not None and not isinstance(failure, _NeedsSummary | ContextOverflow):
            summary = "Preparing this request now fails."
            return Finding(DifferenceKind.ERROR, summary, GOES_ON, describe_error(failure))

        if finding := self._check_prefix(recorded, journal.state.prefix):
            return finding
        finding = _compare_requests(recorded, journal.written, journal.state, gate.model, failure)
        is_about_size = finding and finding.kind in (DifferenceKind.CUT, DifferenceKind.COMPACTION)
        if is_about_size and (why := self._why_sizes_are_unsure(runtime, recorded, opened)):
            runtime.notes.skip("Cuts and compactions", why)
            return None
        return finding

    def _check_prefix(self, recorded: _Recorded, now: PromptPrefix) -> Finding | None:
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
        self, runtime: ReplayRuntime, recorded: _Recorded, opened: r.CallOpened
    ) -> str:
        """Return why a difference in cuts may not be the configuration's doing, if it may not."""
        records, model = recorded.records, runtime.components.models[-1]
        had_summary = any(type(record) is r.CallOpened for record in records)
        if had_summary and not _with_summaries(records):
            return "The policy had a summary written, and the journal has only what it made of it."
        if self._cursor.started.format == 1 and any(isinstance(each, _SHAPING) for each in records):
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


def _shaping(records: Sequence[r.Record]) -> list[r.Record]:
    return [record for record in records if isinstance(record, _SHAPING)]


def _first_departure(recorded: _Recorded, written: Sequence[r.Record]) -> int:
    """Return the number of the first recorded entry that the loop has not made again."""
    now = iter(_shaping(written))
    for entry in recorded.entries:
        if isinstance(entry.record, _SHAPING) and entry.record != next(now, None):
            return entry.seq
    return recorded.state.seq + 1


def _compare_requests(
    recorded: _Recorded,
    written: Sequence[r.Record],
    state: AgentState,
    model: GenerativeModel,
    failure: Exception | None,
) -> Finding | None:
    if isinstance(failure, _NeedsSummary):
        summary = "The context is now compacted here, with a summary that the run did not have."
        return Finding(DifferenceKind.COMPACTION, summary, GOES_ON, "A summary is asked for first.")
    if failure is not None:
        summary = "This request no longer fits the model's window."
        return Finding(DifferenceKind.COMPACTION, summary, GOES_ON, str(failure))
    if decide.out_of_rounds(recorded.state) != decide.out_of_rounds(state):
        texts = ["The model may call tools.", "The model may call no more tools."]
        summary = "max_rounds now makes this the run's last request."
        if decide.out_of_rounds(recorded.state):
            texts.reverse()
            summary = "The run reached max_rounds here, and that has been raised or lifted."
        return Finding(DifferenceKind.LIMIT, summary, texts[0], texts[1])

    # The same records make the same request from the same state, so most need not be built.
    old_records, new_records = _shaping(recorded.records), _shaping(written)
    if old_records == new_records:
        return None
    old = build_request(recorded.state, model=spec_of(model)).messages
    new = build_request(state, model=spec_of(model)).messages
    if old == new:
        return None
    unequal = (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    first = next(unequal, min(len(old), len(new)))
    was, text = (messages_text(each[first : first + _MESSAGES_SHOWN]) for each in (old, new))

    changed = [each for each in old_records if each not in new_records]
    changed += [each for each in new_records if each not in old_records]
    kinds = {type(record) for record in changed}
    if r.AnswerRejected in kinds:
        summary = "on_answer now decides otherwise on a final tool's result."
        return Finding(DifferenceKind.HOOK, summary, was, text)
    if not kinds <= {r.Cut, r.CompactionPoint}:
        return Finding(DifferenceKind.MESSAGES, "This request has other messages.", was, text)
    if r.CompactionPoint in kinds:
        summary = "The context is compacted otherwise before this request."
        return Finding(DifferenceKind.COMPACTION, summary, was, text)
    reasons = ", ".join(sorted({cut.reason for cut in changed if type(cut) is r.Cut}))
    summary = f"Message {first + 1} of this request is cut otherwise ({reasons})."
    return Finding(DifferenceKind.CUT, summary, was, text)


def _ending_in(records: Sequence[r.Record]) -> r.Record | None:
    endings = (r.Answered, r.AnswerRejected, r.RunHalted, r.RunBlocked, r.RunFailed)
    return next((record for record in records if isinstance(record, endings)), None)


def _compare_endings(
    runtime: ReplayRuntime, recorded: r.Record | None, now: r.Record | None
) -> Finding | None:
    """Compare what followed a round. `None` stands for a call of the model."""
    if recorded == now:
        return None
    was, text = _ending_text(recorded), _ending_text(now)
    if type(now) is r.RunHalted:
        return limit_check.stops_now(now.reason)._replace(recorded=was)
    if now is None and type(recorded) is r.Answered:
        if runtime.journal.state.run.output is not None:
            try:
                runtime.parse_answer(recorded.text)
            except ValueError as error:
                summary = f"This answer no longer parses as {runtime.answer_form()[0].name}."
                return Finding(DifferenceKind.ANSWER, summary, was, f"{error}\n{text}")
        return Finding(DifferenceKind.FINAL, "A tool's result no longer ends the run.", was, text)
    if type(now) is r.Answered and not isinstance(recorded, r.Answered | r.RunBlocked):
        return Finding(DifferenceKind.FINAL, "A tool's result now ends the run.", was, text)
    summary = "on_answer now decides otherwise on a final tool's result."
    if recorded is None:
        summary = "A hook or another of the configuration's functions now stops the run here."
    return Finding(DifferenceKind.HOOK, summary, was, text)


def _ending_text(record: r.Record | None) -> str:
    match record:
        case r.Answered(text=text):
            return f"The run ends with this answer:\n{text}"
        case r.AnswerRejected(message):
            return message_text(message)
        case r.RunHalted(reason) | r.RunBlocked(reason) | r.RunFailed(reason):
            return f"The run stops: {reason}"
    return GOES_ON
