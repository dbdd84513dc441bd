"""Asks an agent's `history_filter` which messages it is to see, and records those it leaves out."""

from inspect import isawaitable

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.detach import detached
from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import Message, ToolResult
from tallyloop.core.state import AgentState
from tallyloop.core.view import is_input
from tallyloop.loop.run_context import LiveRunContext, explaining_lack_of_deps
from tallyloop.loop.runtime import Runtime


async def filter_history(runtime: Runtime, cancel: CancelToken) -> None:
    """Apply the filter, if there is one and the agent has just taken up the conversation.

    Later in a run it could take away the results that the model is waiting for.

    Raises:
        Exception: Whatever the filter raised, or `ConfigError` if it did more than leave out.
    """
    function, state = runtime.config.history_filter, runtime.journal.state
    if function is None or not _is_taking_up(state):
        return
    seen = [index for index in state.view.indexes(state.history) if index is not None]
    copies = {index: detached(state.history[index]) for index in seen}
    context = LiveRunContext(runtime, cancel)
    with cancel.interrupting(), explaining_lack_of_deps("history_filter", context):
        kept = function(list(copies.values()), context)
        if isawaitable(kept):
            kept = await kept
    given = {id(message) for message in copies.values()}
    if not isinstance(kept, list | tuple) or not all(id(message) in given for message in kept):
        raise ConfigError(
            "A history_filter must return a list of some of the messages that it was given. "
            "To change a message, use a hook."
        )
    runtime.journal.record(r.HistoryFiltered(_left_out(copies, {id(each) for each in kept})))


def _is_taking_up(state: AgentState) -> bool:
    """Say whether this is the first generation of a run, or the first since a handoff."""
    if state.view.filtered_at == len(state.history):
        return False  # It has been asked already, before the run failed or was cancelled.
    if state.handoffs and state.handoffs[-1][0] == len(state.history):
        return True
    return state.run.totals.calls == 0


def _left_out(messages: dict[int, Message], kept: set[int]) -> tuple[int, ...]:
    """Return the indexes to hide, given the `id` of each message that the filter kept.

    A reply and the results of its calls go together. The newest input always stays, and so does
    the last message if there is no input.
    """
    groups: list[list[int]] = []
    for index, message in messages.items():
        if isinstance(message, ToolResult):
            groups[-1].append(index)
        else:
            groups.append([index])
    inputs = [group for group in groups if is_input(messages[group[0]])]
    needed = (inputs or groups)[-1:]
    return tuple(
        index
        for group in groups
        if group not in needed and any(id(messages[each]) not in kept for each in group)
        for index in group
    )
