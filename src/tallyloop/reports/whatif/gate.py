"""The gate through which the real context policy works on a state that is never saved."""

from collections.abc import Callable

from tallyloop.config.request import RequestCache
from tallyloop.core.fold import apply
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage, Stop, Text
from tallyloop.core.protocols import GenerativeModel, RequestGate
from tallyloop.core.records import Record
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.window import Window


class OfflineGate(RequestGate):
    """A `RequestGate` that calls no model, and keeps records only in its own state.

    Args:
        state: The state before the call.
        model: The model that would be called.
        window: Its window, if that is known.
        cache: The token counts of the conversation so far.
        is_fallback: Whether the model stands in for one that has failed.
        summarise: Gives the text of a summary, or `None` if its call fails.
    """

    def __init__(
        self,
        state: AgentState,
        model: GenerativeModel,
        window: Window | None,
        cache: RequestCache,
        *,
        is_fallback: bool,
        summarise: Callable[[Request], str | None],
    ) -> None:
        self.model = model
        self.window = window
        self.is_fallback = is_fallback
        self._state = state
        self._cache = cache
        self._summarise = summarise

    @property
    def state(self) -> AgentState:
        return self._state

    def record(self, *records: Record) -> None:
        for record in records:
            self._state = apply(self._state, record)

    def measure(self, *, own_cuts: bool = True) -> MeasuredRequest:
        return self._cache.measure(self._state, self.model, own_cuts=own_cuts)

    def warn_once(self, topic: str, message: str) -> None:
        """Do nothing, because a warning is about a run, and none is taking place."""

    async def window_of(self, model: GenerativeModel) -> Window | None:
        return self.window

    async def summarise(self, request: Request, model: GenerativeModel) -> AssistantMessage | None:
        text = self._summarise(request)
        return None if text is None else AssistantMessage([Text(text)], stop=Stop.END_TURN)
