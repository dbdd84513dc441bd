"""The preparation of a request: where it lies in a journal, and the parts that do it again."""

from collections.abc import Sequence
from typing import NamedTuple

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.messages import AssistantMessage, PromptPrefix
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.usage import GENERATION, CallStatus
from tallyloop.core.window import Window
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.preparing import RequestPreparer
from tallyloop.replay import hook_check
from tallyloop.replay.cursor import Cursor
from tallyloop.replay.findings import Finding
from tallyloop.replay.models import StandInModel
from tallyloop.replay.runtime import ReplayRuntime

# The loop records these before it opens a request and makes that fit.
_BEFORE_FITTING = (r.AnswerRejected, r.InputAppended, r.HistoryFiltered, r.NoticeAdded)
# These change what a model is sent. So does a `PrefixChanged`, which is compared by itself.
SHAPING = (*_BEFORE_FITTING, r.OutputRequested, r.Cut, r.CompactionPoint)


class Preparation(NamedTuple):
    """What a run recorded on its way to a request, without the request itself.

    Attributes:
        entries: Its entries.
        records: Their records.
        state: The state after them.
    """

    entries: Sequence[r.Entry]
    records: list[r.Record]
    state: AgentState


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
    return isinstance(record, (*SHAPING, r.PrefixChanged, r.RunLimited))


class NeedsSummary(Exception):
    """The policy asks for a summary that the run did not have."""


class RecordedGate(LoopGate):
    """A gate that takes the window and any summary from the recording."""

    def __init__(
        self, runtime: ReplayRuntime, window: Window | None, records: Sequence[r.Record]
    ) -> None:
        super().__init__(runtime, CancelToken(), model_index=len(runtime.components.models) - 1)
        self._notes = runtime.notes
        self._recorded_window = window
        self._summaries = with_summaries(records)

    async def window_of(self, model: GenerativeModel) -> Window | None:
        if model is self.model:
            return self._recorded_window
        return await StandInModel(model, is_configured=True).find_window()

    async def summarise(self, request: Request, model: GenerativeModel) -> AssistantMessage | None:
        if not self._summaries:
            raise NeedsSummary
        point = self._summaries.pop(0)
        self._notes.skip("The text of a summary", "It is the one that the model wrote in the run.")
        return AssistantMessage(point.compaction.summary) if point.summarised else None

    def warn_once(self, topic: str, message: str) -> None:
        return

    def _check_hosted_tools(self, prefix: PromptPrefix) -> None:
        return  # What the model honours may be something that only its server says.


def with_summaries(records: Sequence[r.Record]) -> list[r.CompactionPoint]:
    """Return the compactions for which a model was asked to write a summary."""
    points = (record for record in records if type(record) is r.CompactionPoint)
    return [point for point in points if point.summarised or point.summary_failed]


def _start_of_second_go(records: Sequence[r.Record]) -> int | None:
    """Return the position of the first record that a single go would have made earlier, if any."""
    has_fitted = False
    for position, record in enumerate(records):
        if has_fitted and isinstance(record, r.InputAppended | r.NoticeAdded):
            return position
        has_fitted = has_fitted or isinstance(record, r.OutputRequested | r.Cut | r.CompactionPoint)
    return None


class RecordedPreparer(RequestPreparer):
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
        if second := _start_of_second_go(self._records):
            # The run was suspended or crashed with a request half prepared, and began it again.
            for records in (self._records[:second], self._records[second:]):
                go = RecordedPreparer(self._replay, records, asks_functions=self._asks_functions)
                await go.prepare(gate, cancel)
                self.finding = self.finding or go.finding
            return
        if self._asks_functions:
            await super().prepare(gate, cancel)
            return
        self._journal.record(*(each for each in self._records if isinstance(each, _BEFORE_FITTING)))
        await self.make_request_fit(gate, cancel)

    async def take_steering(self, cancel: CancelToken) -> None:
        for record in self._records:
            if type(record) is r.InputAppended:
                self.finding = self.finding or await hook_check.check_input(self._replay, record)
                self._journal.record(record)
