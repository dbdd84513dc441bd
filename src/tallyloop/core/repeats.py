"""Notices a model that keeps making tool calls that fail."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec, ToolStatus
from tallyloop.core.rounds import Round, latest_rounds
from tallyloop.core.state import AgentState

# From this many failures on, the model is told that it repeats itself.
_POINTED_OUT_AT = 3
# A model may go round a cycle of calls. One of up to this many rounds is still noticed.
_LONGEST_CYCLE = 4
# A call that was denied or never run has not used up one of its tool's retries.
_TOOL_FAILED = {ToolStatus.ERROR, ToolStatus.UNKNOWN}


class Repeat(NamedTuple):
    """A call of the latest round, and in how many rounds it has failed with nothing new between."""

    call: ToolCall
    failures: int

    @property
    def notice(self) -> str:
        """What the model is told."""
        return (
            f"This call of {self.call.name} has now failed {self.failures} times with the same "
            "arguments. Do not send it again. Try another way, or say what went wrong."
        )


def most_failures(state: AgentState) -> int | None:
    """Return the number of repeated failures at which the run stops, if there is one."""
    return state.run.limits.max_repeated_failures if state.run.limits else None


def repeated_failure(state: AgentState, latest: Round) -> Repeat | None:
    """Return the call of the `latest` round that has failed most often, if that is often enough.

    A call that succeeded with something new, such as an edit between two runs of the tests, may
    have removed the cause. So the failures before it are not counted. `latest` must have a failure.
    """
    failing = [call for call, result in latest if result.status is not ToolStatus.OK]
    limit = most_failures(state) or _POINTED_OUT_AT
    rounds = latest_rounds(state, _LONGEST_CYCLE * max(limit, _POINTED_OUT_AT))
    successes = Counter(
        _result_key(call, result)
        for each in rounds
        for call, result in each
        if result.status is ToolStatus.OK
    )
    failures: Counter[tuple[str, str]] = Counter()
    for each in rounds:
        failures.update(
            {_call_key(call) for call, result in each if result.status is not ToolStatus.OK}
        )
        if any(successes[_result_key(call, result)] == 1 for call, result in each):
            break
    call = max(failing, key=lambda call: failures[_call_key(call)])
    count = failures[_call_key(call)]
    return Repeat(call, count) if count >= min(limit, _POINTED_OUT_AT) else None


def tool_out_of_retries(state: AgentState, latest: Round, specs: Iterable[ToolSpec]) -> str | None:
    """Return the name of a tool that has failed more often in a row than its `retries` allow."""
    failing = {call.name for call, result in latest if result.status in _TOOL_FAILED}
    for spec in specs:
        if spec.name not in failing or spec.retries is None:
            continue
        failures = 0
        for each in latest_rounds(state, _LONGEST_CYCLE * (spec.retries + 1)):
            statuses = {result.status for call, result in each if call.name == spec.name}
            if ToolStatus.OK in statuses:
                break
            if statuses & _TOOL_FAILED:
                failures += 1
        if failures > spec.retries:
            return spec.name
    return None


def _call_key(call: ToolCall) -> tuple[str, str]:
    """Return what two calls share if one repeats the other."""
    return call.name, call.raw_arguments or json.dumps(call.arguments, sort_keys=True)


def _result_key(call: ToolCall, result: ToolResult) -> tuple[object, ...]:
    """Return what two calls share if one repeats the other and has the same result."""
    return (*_call_key(call), result.status, result.text)
