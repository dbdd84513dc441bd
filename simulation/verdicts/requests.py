"""What must hold of a request, at the moment that the provider gets it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from simulation.application.content import DOMAINS, FILES, RESULT_CAP_TOKENS, SECRET, count_tokens
from simulation.witness import Problems, Saved, Violation, Witness
from simulation.world import World
from tallyloop import AssistantMessage, Request, ToolResult, ToolStatus, UserMessage, build_request

if TYPE_CHECKING:
    from simulation.application.provider import SimulatedModel


def of_request(world: World, model: "SimulatedModel", request: Request) -> Iterator[Violation]:
    opened = world.witness.opened.get(request.id)
    if opened is None:
        yield Violation("A1", None, f"Request {request.id} left before its row was on disk.")
        return
    problems = [*_of_timing(world, model, opened), *_of_content(model, request)]
    if opened.record.row.purpose != "summary":
        problems += [*_of_history(world.witness, request, opened), *_of_agent(request, opened)]
    for guarantee, problem in problems:
        yield Violation(guarantee, opened.root, f"Request {request.id} {problem}.")


def _of_timing(world: World, model: "SimulatedModel", opened: Saved) -> Problems:
    if opened.record.row.id in world.witness.exchanges:
        yield "A1", "was sent twice under one row"
    if model.max_in_flight and model.in_flight >= model.max_in_flight:
        yield "R2", f"left while {model.in_flight} were in flight"
    for began, ends, session in model.rate_limits:
        if world.scheduler.now >= ends:
            continue
        if session == opened.session:
            yield "R1", "was a retry that came sooner than the provider asked"
        elif opened.asked_at > began:
            yield "R2", "was let through during a rate limit"
    draining_since = model.process.draining_since
    is_served = opened.root.startswith("served")
    if is_served and draining_since is not None and opened.asked_at > draining_since:
        yield "S2", "was started during a drain"
    if opened.state.run.blocked is not None and opened.record.row.purpose != "summary":
        yield "H3", "was sent for a run that a hook has ended"


def _of_content(model: "SimulatedModel", request: Request) -> Problems:
    unanswered: list[str] = []
    for message in request.messages:
        if isinstance(message, ToolResult):
            if message.call_id not in unanswered:
                yield "E5", f"has a result for {message.call_id}, which needs none"
                return
            unanswered.remove(message.call_id)
            if count_tokens(message.text) > RESULT_CAP_TOKENS:
                yield "C1", f"has a result of {count_tokens(message.text)} tokens"
        elif unanswered:
            break
        if isinstance(message, AssistantMessage):
            unanswered = [call.id for call in message.tool_calls]
        elif any(image not in FILES for image in message.images):
            yield "F1", "has an image that nobody gave"
    if unanswered:
        yield "E5", f"has no result for {unanswered[0]}"
    for search in request.hosted_tools:
        if model.name != "primary" or tuple(search.allowed_domains or ()) != DOMAINS:
            yield "T1", "offers a search that is not kept to its domains"
    text = "".join(message.text for message in request.messages)
    if SECRET in text:
        yield "H2", "has the secret"
    tokens = max(count_tokens(text), request.estimated_input_tokens)
    if model.name == "backup":  # C3 lets a fallback be sent a little more than fits.
        if tokens > model.context_window * 1.1:
            yield "C3", f"has {tokens} tokens, for a fallback's window of {model.context_window}"
    elif tokens + model.max_output_tokens > model.context_window:
        yield "C2", f"has {tokens} tokens, for a window of {model.context_window}"


def _of_history(witness: Witness, request: Request, opened: Saved) -> Problems:
    """The process may have its state from a snapshot or from memory. The witness has the fold."""
    expected = build_request(opened.state, model=f"simulated:{opened.record.row.model}")
    if (request.messages, request.system) != (expected.messages, expected.system):
        yield "C8", "is not what the journal on disk gives"
    if request.tools != expected.tools:
        yield "C10", "has other tools than the journal on disk gives"
    newest = opened.state.history[-1]
    is_input = isinstance(newest, UserMessage) and not newest.automatic
    if is_input and not any(newest.text in message.text for message in request.messages):
        yield "C5", "has the newest input cut"
    for message in reversed(request.messages):
        if not isinstance(message, ToolResult):
            break
        # After a rewind, a request may end with a result that the model has seen before.
        if "old result was cleared" in message.text and message.call_id not in witness.shown:
            yield "C9", "has a result that was cleared before the model saw it"


def _of_agent(request: Request, opened: Saved) -> Problems:
    """The agent is the last that a transfer has succeeded to, anywhere in the history."""
    agent = "support" if opened.session == opened.root else "delegate"
    transfers = {}
    for message in opened.state.history:
        if isinstance(message, AssistantMessage):
            calls = [call for call in message.tool_calls if call.name.startswith("transfer_to_")]
            transfers = {call.id: call.name.removeprefix("transfer_to_") for call in calls}
        elif isinstance(message, ToolResult) and message.status is ToolStatus.OK:
            agent = transfers.get(message.call_id, agent)
    if (request.system, opened.record.row.agent) != (f"You are {agent}.", agent):
        yield "H4", f"says {request.system!r}, though {agent} has the conversation"
