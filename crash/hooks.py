"""An application that never says the same thing twice, and notes all that it says.

Each answer has a stamp of its own, so wherever one turns up it is known which asking it came from.
"""

import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from crash.scenarios import Rulings, Scenario, tag_in, turn_of
from crash.witness import Witness
from tallyloop import Blocked, Hooks, Message, Retry, RunContext, ToolCall, ToolResult, UserMessage

# Prompts, results and exceptions have this. It is also the `deps`, from which the hooks learn it.
SECRET = "card-4111-1111-1111-1111"
INPUT_REFUSED = "input"  # The reason for refusing a prompt begins with this.


class PlannedFailure(Exception):
    """A hook fails, as its scenario says that it should."""


def is_unplanned(record: logging.LogRecord) -> bool:
    """A filter that keeps the tracebacks of planned failures out of the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], PlannedFailure))


def new_stamp() -> str:
    return f"#{secrets.token_hex(6)}"


def prompts_in(history: Sequence[Message]) -> int:
    return sum(isinstance(m, UserMessage) and turn_of(m.text) is not None for m in history)


class Fickle(Hooks[str]):
    """Each time that a hook is asked about the same thing, it takes the next of its rulings."""

    def __init__(self, scenario: Scenario, log: Witness) -> None:
        self._scenario = scenario
        self._log = log

    def on_input(self, message: UserMessage, context: RunContext[str]) -> str:
        turn = turn_of(message.text)
        if turn is None:  # It is a sub-agent's task.
            stamp = self._rule("on_input", message.text, ("change",))
        else:
            rulings = self._scenario.turns[turn].on_input
            stamp = self._rule("on_input", f"{INPUT_REFUSED} {turn}", rulings)
        return _masked(message.text, stamp, context)

    async def before_tool(
        self, call: ToolCall, context: RunContext[str]
    ) -> Mapping[str, Any] | None:
        tag = tag_in(call.arguments)
        stamp = self._rule("before_tool", tag, self._scenario.uses[tag].before)
        return call.arguments | {"stamp": stamp} if stamp else None

    async def after_tool(self, call: ToolCall, result: ToolResult, context: RunContext[str]) -> str:
        tag = tag_in(call.arguments)
        stamp = self._rule("after_tool", tag, self._scenario.uses[tag].after)
        if result.status == "error":  # It is left unmasked, so that `on_tool_error` is relied on.
            return f"{result.text} {stamp}"
        return _masked(result.text, stamp, context)

    def on_tool_error(self, call: ToolCall, error: Exception, context: RunContext[str]) -> str:
        tag = tag_in(call.arguments)
        stamp = self._rule("on_tool_error", tag, self._scenario.uses[tag].on_error)
        return _masked(str(error), stamp, context)

    def on_answer(self, answer: str, context: RunContext[str]) -> str:
        subject = answer.split()[0]  # This is a reply's mark, or the tag of a final tool's call.
        stamp = self._rule("on_answer", subject, self._scenario.step_of[subject].on_answer)
        return f"{answer} {stamp}"

    def _rule(self, hook: str, subject: str, rulings: Rulings) -> str:
        """Note the next ruling. Raise it, or return the stamp to add, which is empty for none."""
        asked = [n for n in self._log.read() if (n["hook"], n["subject"]) == (hook, subject)]
        if asked and asked[0].get("repeated"):  # This is a replay. See `replays.py`.
            ruling, stamp = asked[0]["ruling"], asked[0]["stamp"]
        else:
            ruling = rulings[len(asked) % len(rulings)]
            stamp = "" if ruling in ("pass", "fail") else new_stamp()
            self._log.note(hook=hook, subject=subject, ruling=ruling, stamp=stamp)
        if ruling in ("block", "end"):
            raise Blocked(f"{subject} {stamp}", end_run=ruling == "end")
        if ruling == "retry":
            raise Retry(f"{subject} {stamp}")
        if ruling == "fail":
            raise PlannedFailure(SECRET)
        return stamp


def _masked(text: str, stamp: str, context: RunContext[str]) -> str:
    return f"{text.replace(context.deps, '[card]')} {stamp}"


def system_of(agent: str, log: Witness) -> Callable[[RunContext[str]], str]:
    def system(context: RunContext[str]) -> str:
        log.note(function="system", agent=agent, stamp=(stamp := new_stamp()))
        return f"You are {agent} {stamp}."

    return system


def flickering(log: Witness) -> Callable[[RunContext[str]], bool]:
    """Return an `enabled` function that says yes and no by turns."""

    def enabled(context: RunContext[str]) -> bool:
        answer = sum(note["function"] == "enabled" for note in log.read()) % 2 == 0
        log.note(function="enabled", answer=answer)
        return answer

    return enabled


def in_odd_turns(context: RunContext[str]) -> bool:
    return (prompts_in(context.history) - 1) % 2 == 1
