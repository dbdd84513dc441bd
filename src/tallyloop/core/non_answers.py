"""Decides what follows a reply that is finished, and yet is no answer.

Such a reply is empty, or has a tool call written as text, or was cut off while the model was still
reasoning. It stands like any other reply, and is followed by a message that says what was wrong,
since the same request would tend to get the same reply. Those messages are counted in the history,
so a run that is resumed gets no more of them.
"""

from collections.abc import Callable
from typing import NamedTuple

from tallyloop.core.errors import ModelError
from tallyloop.core.leaked_calls import ends_in_quoted_call, has_leaked_call
from tallyloop.core.messages import AssistantMessage, Stop, Thinking, ToolResult, UserMessage
from tallyloop.core.provider_pauses import has_resume_data
from tallyloop.core.records import Replied
from tallyloop.core.state import AgentState, answer_so_far

# This key of a reply's `opaque` says that a server sent it with no text and no tool calls. A script
# or a user's own driver does not set it, and may mean its reply to be empty.
EMPTY = "empty"

_MOST_REMINDERS = 2
_AFTER_EMPTY = "Your reply was empty. Give your answer now, or call a tool if you need one."
_AFTER_LEAK = (
    "Your reply had a tool call written as plain text, so no tool was run. "
    "Make the call as a real tool call, or answer without one. "
    "If you only meant to show it, explain it and put it in a code block."
)
_AFTER_CUT_REASONING = (
    "Your reasoning used up the output limit before you wrote anything. "
    "Think briefly, and write your reply now, going on from any text that you have already written."
)


class Verdict(NamedTuple):
    """What to do with a reply.

    Attributes:
        replied: The record for it, unless there is an `error`.
        warning: What the user should be told about it, if anything.
        error: Why the reply is dropped and its model is given up, if it is.
    """

    replied: Replied
    warning: str = ""
    error: ModelError | None = None


def review(state: AgentState, replied: Replied, parse: Callable[[str], object]) -> Verdict:
    """Check that a reply which calls no tool is an answer, or part of one.

    Args:
        state: The state in which the reply arrived.
        replied: The record that `decide.after_reply` made for it.
        parse: Raises `ValueError` for an invalid answer, in a run that needs a structured one.
    """
    message, run, tools = replied.message, state.run, state.prefix.tools
    if message.stop is Stop.MAX_TOKENS and not message.tool_calls:
        return _after_cut(state, replied)
    if message.stop is not Stop.END_TURN:
        return Verdict(replied)
    text = answer_so_far(run, message.text)
    if has_leaked_call(text, tools) and not (run.output and _is_valid(text, parse)):
        return _after_leak(state, replied)
    if ends_in_quoted_call(text, tools):
        return Verdict(replied, "ended its answer with a tool call as code, which was not run.")
    if _is_marked_empty(message) and not text.strip():
        return _after_empty(state, replied)
    return Verdict(replied)


def _after_leak(state: AgentState, replied: Replied) -> Verdict:
    problem = "wrote a tool call as text, which was not run."
    if replied.ends is not Stop.END_TURN:
        return Verdict(replied, problem)
    if _count_reminders(state, _AFTER_LEAK, _AFTER_EMPTY) < _MOST_REMINDERS:
        return Verdict(_followed_by(replied, _AFTER_LEAK), f"{problem} It is asked again.")
    advice = (
        "keeps writing its tool calls as text, which is never run. Check that the server has the "
        "right chat template and tool-call parser for it, or use another model. If you want a call "
        "as the answer, ask for it to be explained and put in a code block."
    )
    return Verdict(replied, error=_giving_up(replied, advice))


def _after_empty(state: AgentState, replied: Replied) -> Verdict:
    if replied.ends is not Stop.END_TURN or state.run.output:
        return Verdict(replied)  # The run is over, or the check of its structured answer follows.
    reminders = _count_reminders(state, _AFTER_LEAK, _AFTER_EMPTY)
    if reminders and _follows_tool_results(state):
        # The work is done, and a model may have nothing to add to it. That is no failure.
        return Verdict(replied, "ended the run with an empty reply after its tool calls.")
    if reminders < _MOST_REMINDERS:
        return Verdict(_followed_by(replied, _AFTER_EMPTY))
    advice = "keeps giving an empty reply. Reword the input, or use another model."
    return Verdict(replied, error=_giving_up(replied, advice))


def _after_cut(state: AgentState, replied: Replied) -> Verdict:
    """Review a reply that hit the output cap, perhaps before it had got past its reasoning.

    Each call reasons afresh, so plain continuations of such a reply would all end as it did.
    """
    message = replied.message
    if message.text.strip() or has_resume_data(message):
        return Verdict(replied)
    has_reasoned = any(isinstance(part, Thinking) for part in message.parts)
    if not (has_reasoned or _is_marked_empty(message)):
        return Verdict(replied)
    if replied.ends is None and not _count_reminders(state, _AFTER_CUT_REASONING):
        return Verdict(_followed_by(replied, _AFTER_CUT_REASONING))
    warning = (
        "reached the output cap before it wrote any text. Raise max_output_tokens, or lower effort."
    )
    return Verdict(Replied(replied.effect, message, replied.ends or Stop.MAX_TOKENS), warning)


def _is_marked_empty(message: AssistantMessage) -> bool:
    return message.opaque is not None and EMPTY in message.opaque


def _is_valid(answer: str, parse: Callable[[str], object]) -> bool:
    """Say whether text that looks like a call is a valid typed answer, with no call's markup."""
    if not answer.lstrip().startswith(("{", "```")):
        return False
    try:
        parse(answer)
    except ValueError:
        return False
    return True


def _followed_by(replied: Replied, reminder: str) -> Replied:
    return Replied(replied.effect, replied.message, None, UserMessage(reminder, automatic=True))


def _giving_up(replied: Replied, problem: str) -> ModelError:
    return ModelError(f"The model {replied.message.origin} {problem}", retryable=False)


def _count_reminders(state: AgentState, *reminders: str) -> int:
    """Count these reminders since the latest input or tool result. A notice may follow each."""
    since = range(_after_last_progress(state), len(state.history))
    messages = (state.history[index] for index in since)
    return sum(
        isinstance(each, UserMessage) and each.text.startswith(reminders) for each in messages
    )


def _follows_tool_results(state: AgentState) -> bool:
    """Say whether the model has only been silent since its tools ran, and tried no other call."""
    start = _after_last_progress(state)
    if start == 0 or _count_reminders(state, _AFTER_LEAK):
        return False
    return isinstance(state.history[start - 1], ToolResult)


def _after_last_progress(state: AgentState) -> int:
    """Return the index that follows the latest input or tool result."""
    for index in reversed(range(len(state.history))):
        message = state.history[index]
        if isinstance(message, ToolResult):
            return index + 1
        if isinstance(message, UserMessage) and not message.automatic:
            return index + 1
    return 0
