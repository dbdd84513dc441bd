"""`ContextPolicy`, which caps, compacts and shrinks a request, and refuses it only after that."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import cast

from tallyloop.context import recall as recall_tool
from tallyloop.context.bounds import Bounds, bounds_for, learn_from_overflow
from tallyloop.context.capping import cap_results
from tallyloop.context.compaction import CompactionPlan
from tallyloop.context.cut_planner import CutPlanner
from tallyloop.context.margins import cautious_estimate
from tallyloop.context.overflow import exceeds_window, overflow_error
from tallyloop.context.tokens import estimate_tokens
from tallyloop.core.defaults import require_members, with_defaults
from tallyloop.core.documents import documents_in, name_of
from tallyloop.core.errors import ConfigError, ModelError
from tallyloop.core.limits import require_count
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import Stop, ToolCall, ToolResult, ToolSpec
from tallyloop.core.protocols import ContextGuard, GenerativeModel, RequestGate, spec_of
from tallyloop.core.records import Cut, WindowLearned
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt
from tallyloop.core.window import Window

# A request is compacted when it takes more than this share of the window.
_COMPACT_AT = 0.8
# A compaction that removes less than this share of the messages is not worth the lost prompt cache.
_MIN_COMPACTION_GAIN = 0.1
# After this many failed summaries in a row, the rest of the run compacts by pruning.
_MAX_FAILED_SUMMARIES = 3
# A fallback is skipped when the request is more than this many times its window.
_FALLBACK_TOLERANCE = 1.1
# No server has a smaller window, so none drops input from a request below this size.
_SMALLEST_WINDOW = 2048
# A setting in the environment may be written as 20000, 20,000 or 20_000.
_WHOLE_NUMBER = r"[0-9]{1,9}|[0-9]{1,3}([,_][0-9]{3}){1,2}"


class ContextPolicy(ContextGuard):
    """Keeps every request inside its model's window. The history itself is never changed.

    Before each call it caps long tool results, clears old ones if asked to, replaces older rounds
    with a summary if the window is nearly full, and then shortens other messages if it must. A
    request that still cannot fit is refused. One policy may serve any number of sessions.

    Args:
        tool_result_max_tokens: The most tokens of one tool result that the model sees, or 0 for no
            cap. The default is the environment's `TOOL_RESULT_MAX_TOKENS`, or else 20,000.
        compression_recent_field_max_tokens: The most tokens of each message that a compaction
            keeps, or 0 for no cap. The default is the environment's
            `COMPRESSION_RECENT_FIELD_MAX_TOKENS`, or else 8,000.
        summarise: False compacts by pruning alone, which calls no model.
        summary_model: The model that writes summaries. The default is the session's own.
        recall: Whether an agent that has tools is also given `read_result`, which reads what was
            cut from a result or a document. By default every model gets it but the bundled ones.
        tokenizer: A function that counts a text's tokens exactly. It replaces the estimate, and
            the safety margins with it.
        keep_results: How many of the newest tool results always stay. Older ones give way to a
            one-line stub that `read_result` can open. That happens in steps, whenever it is worth
            the prompt cache that it breaks. The default, `None`, keeps them all.
        tool_search: Whether an agent with more than ten tools gives its model `search_tools` and
            the few that it has found, in place of them all.
        always_offered: The names of the tools that need no search. Handoffs and final tools never
            do. A name that an agent has no tool for is passed over.

    Raises:
        ConfigError: An argument, or one of the two environment variables, is invalid.

    Example:
        policy = ContextPolicy(tool_result_max_tokens=5_000, summarise=False)
        session = Session("anthropic:claude-sonnet-5", context_policy=policy)
    """

    def __init__(
        self,
        *,
        tool_result_max_tokens: int | None = None,
        compression_recent_field_max_tokens: int | None = None,
        summarise: bool = True,
        summary_model: GenerativeModel | None = None,
        recall: bool | None = None,
        tokenizer: Callable[[str], int] | None = None,
        keep_results: int | None = None,
        tool_search: bool = False,
        always_offered: Collection[str] = (),
    ) -> None:
        self.tool_result_max_tokens = _token_setting(
            "tool_result_max_tokens", tool_result_max_tokens, 20_000
        )
        self.compression_recent_field_max_tokens = _token_setting(
            "compression_recent_field_max_tokens", compression_recent_field_max_tokens, 8_000
        )
        if keep_results is not None:
            require_count("keep_results", keep_results, least=0)
        self.keep_results = keep_results
        _check_tool_search(tool_search, always_offered)
        self.tool_search = tool_search
        self.always_offered = tuple(always_offered)
        if summary_model is not None:
            _check_summary_model(summary_model)
        if tokenizer is not None and not (callable(tokenizer) and type(tokenizer("a")) is int):
            raise ConfigError("tokenizer must be a function from a text to its number of tokens.")
        self._summarise = summarise
        self._summary_model = summary_model
        self._recall = recall
        self._tokenizer = tokenizer
        self._exact = tokenizer is not None

    def count_tokens(self, text: str) -> int:
        """Return the tokens in `text`, by the policy's tokenizer or else by estimate."""
        if self._tokenizer:
            return self._tokenizer(text)
        return estimate_tokens(text)

    def tools_for(self, model: GenerativeModel) -> Sequence[ToolSpec]:
        """Return the spec of `read_result` if `model` should be offered it, and otherwise none."""
        offered = self._recall
        if offered is None:
            offered = model.handles_many_tools
        return (recall_tool.SPEC,) if offered else ()

    def run_tool(self, call: ToolCall, state: AgentState) -> ToolResult:
        """Run a call of `read_result` on the history in `state`. Bad arguments fail the call."""
        return recall_tool.read_result(call, state, self.tool_result_max_tokens)

    async def admit(self, gate: RequestGate) -> None:
        """Make the next request fit its window, by recording cuts and perhaps a compaction.

        Args:
            gate: The loop's view of the call that is about to be made.

        Raises:
            ContextOverflow: The request cannot be made to fit, so it must not be sent.
        """
        bounds = bounds_for(gate)
        if bounds is None:
            _warn_of_unknown_window(gate)
        _warn_if_input_was_dropped(gate)
        self._cap_results(gate, bounds)
        if self.keep_results is not None and not gate.is_fallback:
            await self._clear_results(gate, bounds, self.keep_results)
        if bounds is None:
            return
        if gate.is_fallback:
            self._admit_fallback(gate, bounds)
        elif self._needs_room(gate.measure(), bounds):
            await self._make_room(gate, bounds)

    def learn(self, gate: RequestGate, error: ModelError) -> None:
        """Record a lower limit for a model that has rejected an admitted request as too large.

        Args:
            gate: The loop's view of the call that failed.
            error: The provider's overflow error, which may name its real limit.
        """
        gate.record(WindowLearned(spec_of(gate.model), learn_from_overflow(gate, error)))

    async def compact(self, gate: RequestGate) -> None:
        """Compact now, however much room is left. Nothing is recorded if too little would be saved.

        Args:
            gate: The loop's view of the next call.
        """
        bounds = bounds_for(gate)
        room = gate.measure().counted
        if bounds is not None:
            room = min(room, bounds.room)
        await self._compact(gate, room)

    def _planner(self, gate: RequestGate, for_model: str = "") -> CutPlanner:
        request = gate.measure()
        has_documents = request.counter.pdfs is not None
        recalls = has_documents and not gate.is_fallback and bool(self.tools_for(gate.model))
        return CutPlanner(
            request, exact=self._exact, for_model=for_model, recalls_documents=recalls
        )

    def _cap_results(self, gate: RequestGate, bounds: Bounds | None) -> None:
        room = None
        # Every model sees these cuts, so a fallback's smaller window must not decide them.
        if bounds is not None and not gate.is_fallback:
            room = bounds.room
        planner = self._planner(gate)
        cuts = cap_results(planner, self.tool_result_max_tokens, room)
        _warn_of_cut_pdfs(gate, cuts)
        if cuts:
            gate.record(*cuts)

    async def _clear_results(self, gate: RequestGate, bounds: Bounds | None, keep: int) -> None:
        from tallyloop.context import clearing  # Most policies keep every result.

        request = gate.measure()
        old = clearing.old_results(request, keep)
        if not old:
            return
        # A compaction would break the cache just the same, and would lose more.
        spares_compaction = False
        if bounds is not None and self._needs_room(request, bounds):
            freed = sum(request.sizes[result.position] for result in old)
            spares_compaction = freed >= sum(request.sizes) * _MIN_COMPACTION_GAIN
        rates = await clearing.cache_rates(gate.model, request.estimate)
        if spares_compaction or clearing.pays_to_clear(request, old, rates):
            gate.record(*clearing.clear(request, old))

    def _admit_fallback(self, gate: RequestGate, bounds: Bounds) -> None:
        """Fit a fallback with cuts of its own, and no compaction, which every model would see."""
        request = gate.measure(own_cuts=False)
        window = bounds.window
        if window is not None and request.estimate > window.tokens * _FALLBACK_TOLERANCE:
            raise overflow_error(request, window, spec_of(gate.model))
        self._shrink(gate, bounds)

    def _needs_room(self, request: MeasuredRequest, bounds: Bounds) -> bool:
        capacity = bounds.room if bounds.window is None else bounds.window.tokens
        is_nearly_full = request.estimate > capacity * _COMPACT_AT
        return is_nearly_full or self._excess(request, bounds) > 0

    def _excess(self, request: MeasuredRequest, bounds: Bounds) -> int:
        """Return by how many tokens the request may be too large. It surely fits at 0 or less."""
        if self._exact:
            return request.estimate - bounds.room
        return cautious_estimate(request) - bounds.room

    async def _make_room(self, gate: RequestGate, bounds: Bounds) -> None:
        request = gate.measure()
        window = bounds.window
        # If what cannot be cut is too large by itself, refuse before anything is paid for or cut.
        if window is not None and exceeds_window(request, request.irreducible, window):
            raise overflow_error(request, window, spec_of(gate.model))

        room = int(bounds.room / request.calibration.slope)
        await self._compact(gate, room)
        self._shrink(gate, bounds)
        if window is None or _fits(gate.measure(), window):
            return

        last_resort = self._plan_compaction(gate, room, minimal=True)
        gate.record(*last_resort.records(None))
        self._shrink(gate, bounds)
        if not _fits(gate.measure(), window):
            raise overflow_error(gate.measure(), window, spec_of(gate.model))

    def _plan_compaction(
        self, gate: RequestGate, room: int, *, minimal: bool = False
    ) -> CompactionPlan:
        request = gate.measure()
        room_for_messages = max(room - sum(request.counter.prefix_sizes.values()), 0)
        planner = self._planner(gate)
        message_cap = self.compression_recent_field_max_tokens
        return CompactionPlan(planner, room_for_messages, message_cap, minimal=minimal)

    async def _compact(self, gate: RequestGate, room: int) -> None:
        request = gate.measure()
        plan = self._plan_compaction(gate, room)
        if not plan.drops_anything:
            return
        if plan.dropped_tokens < sum(request.sizes) * _MIN_COMPACTION_GAIN:
            return
        pruning = plan.records(None)
        if not pruning:
            return
        if not self._summarise or gate.state.run.failed_summaries >= _MAX_FAILED_SUMMARIES:
            gate.record(*pruning)
            return

        summary = await self._ask_for_summary(gate, plan)
        records = plan.records(summary) if summary else []
        if not records:
            records = plan.records(None, summary_failed=True)
        gate.record(*records)

    async def _ask_for_summary(self, gate: RequestGate, plan: CompactionPlan) -> str | None:
        """Return a model's summary of what the plan drops, or `None` if no usable one came."""
        try:
            room = await self._room_for_summary_request(gate)
        except ModelError:
            return None
        model = self._summary_model or gate.model
        output_cap = cast(GenerativeModel, with_defaults(model, GenerativeModel)).max_output_tokens
        request = plan.summary_request(room, output_cap)
        if request is None:
            return None
        reply = await gate.summarise(request, model)
        if reply is None:
            return None
        if reply.stop is Stop.MAX_TOKENS:
            _warn_of_cut_summary(gate, model)
        # A summary that stops early lacks its end, which is the latest work and what remains.
        if reply.stop is not Stop.END_TURN or reply.tool_calls:
            return None
        return reply.text.strip()

    async def _room_for_summary_request(self, gate: RequestGate) -> int:
        request = gate.measure()
        limit: Window | Bounds | None
        if self._summary_model:
            limit = await gate.window_of(self._summary_model)
        else:
            limit = bounds_for(gate)
        if limit is None:
            return 2 * request.counted  # With no known limit, allow enough that nothing is cut.
        return int(limit.room / request.calibration.slope)

    def _shrink(self, gate: RequestGate, bounds: Bounds) -> None:
        """Cut tool results until the request fits, and then other messages if need be."""
        for_model = spec_of(gate.model) if gate.is_fallback else ""
        for choose_positions in (_tool_results, _all_but_newest_input):
            request = gate.measure()
            excess = self._excess(request, bounds)
            if excess <= 0:
                return
            positions = choose_positions(request)
            tokens = sum(request.sizes[position] for position in positions)
            budget = int(tokens - excess / request.calibration.slope)
            planner = self._planner(gate, for_model)
            cap = planner.shared_cap(positions, budget)
            gate.record(*planner.cuts(positions, cap, "gate"))


def counting_method(policy: ContextGuard | None) -> Callable[[str], int] | None:
    """Return the function that a policy counts tokens with, or `None` if that cannot be told."""
    if type(policy) is ContextPolicy:
        return policy._tokenizer or estimate_tokens
    return None


def _tool_results(request: MeasuredRequest) -> list[int]:
    return [
        position
        for position, message in enumerate(request.messages)
        if isinstance(message, ToolResult)
    ]


def _all_but_newest_input(request: MeasuredRequest) -> list[int]:
    positions = range(len(request.messages))
    return [position for position in positions if position != request.newest_input]


def _fits(request: MeasuredRequest, window: Window) -> bool:
    return not exceeds_window(request, request.counted, window)


def _warn_of_unknown_window(gate: RequestGate) -> None:
    gate.warn_once(
        "unknown",
        f"The context window of {spec_of(gate.model)} is unknown, so results are capped but "
        "nothing is compacted until the provider reports an overflow. Set context_window.",
    )


def _warn_of_cut_summary(gate: RequestGate, model: GenerativeModel) -> None:
    gate.warn_once(
        "summary",
        f"A summary by {spec_of(model)} was cut off at its output cap, so the context was pruned "
        "instead. Raise its max_output_tokens, or lower its effort.",
    )


def _warn_of_cut_pdfs(gate: RequestGate, cuts: list[Cut]) -> None:
    for cut in cuts:
        kept = list(documents_in([cut.message]))
        for pdf in documents_in([gate.state.history[cut.index]]):
            if pdf.is_pdf and pdf not in kept:
                message = (
                    f'The PDF "{name_of(pdf)}" is too long for a tool result, so the model is sent '
                    "as much of its text as fits. To send it whole, raise tool_result_max_tokens."
                )
                gate.warn_once(message, message)


def _warn_if_input_was_dropped(gate: RequestGate) -> None:
    suspect = gate.state.suspect_count
    if suspect is None or suspect.model != spec_of(gate.model):
        return
    pdfs = gate.measure().counter.pdfs
    if pdfs is not None and pdfs.native:
        return  # Some providers count only the text of a page that has no picture on it.
    if suspect.counted > _SMALLEST_WINDOW:
        gate.warn_once(
            "dropped",
            f"{suspect.model} counted {suspect.reported:,} tokens of about {suspect.counted:,}. "
            "Its server may be dropping input. Set context_window to what it really serves.",
        )


def _check_summary_model(model: object) -> None:
    try:
        require_members(model, GenerativeModel)
    except ConfigError:
        raise ConfigError("summary_model must be a model. Make one with open_model.") from None


def _check_tool_search(tool_search: object, always_offered: object) -> None:
    if not isinstance(tool_search, bool):
        raise ConfigError("tool_search must be True or False.")
    if (
        isinstance(always_offered, str)
        or not isinstance(always_offered, Collection)
        or not all(isinstance(name, str) for name in always_offered)
    ):
        raise ConfigError("always_offered must be a list of tools' names, such as ['get_user'].")


def _token_setting(name: str, given: int | None, default: int) -> int:
    """Return `given`, or else the environment variable that is `name` in capitals, or `default`."""
    if given is not None:
        require_count(name, given, least=0)
        return given
    variable = name.upper()
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not re.fullmatch(_WHOLE_NUMBER, text):
        raise ConfigError(
            f"{variable} must be a whole number of tokens, or 0 for off, not {excerpt(text, 40)!r}."
        )
    return int(re.sub("[,_]", "", text))
