"""What a command prints when a run ends: the answer, what it spent, and how to go on."""

import sys
from itertools import dropwhile

from tallyloop import (
    AgentInteractionError,
    Blocked,
    Cancelled,
    ErrorKind,
    ModelError,
    Phase,
    RunOutcome,
    Session,
    Stop,
    Totals,
)
from tallyloop.cli.exit_codes import (
    EXIT_BLOCKED,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
)
from tallyloop.cli.ledger_table import write_session_calls
from tallyloop.cli.outcomes import (
    BLOCKED_ADVICE,
    STOP_REASONS,
    error_json,
    exit_code,
    outcome_json,
    write_answer,
    write_sources,
)
from tallyloop.cli.pending import describe_with_commands
from tallyloop.cli.session_setup import SessionSetup
from tallyloop.cli.stores import is_in_memory
from tallyloop.cli.terminal import write_error, write_json, write_warning
from tallyloop.frontend import blocked_reason

_OUT_OF_RETRIES = "its retries allow"  # How `RunOutcome.limit` ends for a tool that kept failing.
# The flag that raises each limit, by the name that `RunOutcome.limit` uses for it. A journal stores
# only that sentence, so there is no field to read instead. The flag is only a suggestion.
_FLAG_FOR_LIMIT = {
    # This is first because its sentence quotes a tool's name, which could contain another of these.
    "max_repeated_failures": ("--max-repeated-failures", "N"),
    "spending cap": ("--cap", "LABEL=USD/PERIOD"),
    "max_tokens": ("--max-tokens", "N"),
    "max_cost_usd": ("--max-cost-usd", "USD"),
    "max_seconds": ("--max-seconds", "S"),
}
_NOTHING_TO_RESUME = "The store was in memory, so there is nothing to resume."


class RunReport:
    """Reports the end of a run in this process, and suggests shell commands that go on with it."""

    def __init__(self, setup: SessionSetup, session: Session) -> None:
        self._setup = setup
        self._session = session

    async def write_outcome(self, outcome: RunOutcome) -> int:
        """Report a run that finished, paused or met a limit, and return the exit code."""
        setup, state = self._setup, self._session.agent.state
        met_budget = bool(state.run.halt)
        if setup.as_json:
            write_json(outcome_json(self._session.id, outcome, state.spent), setup.stdout)
        elif not (setup.progress.has_streamed or outcome.pending or met_budget):
            write_answer(outcome, setup.stdout)
        if not setup.as_json:
            write_sources(outcome)
        await self._write_spending()
        if outcome.pending:
            write_warning(f"The run is paused.\n{self.describe_waiting_calls()}")
        elif met_budget:
            if outcome.limit.endswith(_OUT_OF_RETRIES):  # No flag raises a tool's own limit.
                advice = self._advice_to_prompt_again()
            else:
                advice = self._advice_on_budget(outcome.limit)
            write_warning(f"The run stopped, as {outcome.limit}.\n{advice}")
        elif outcome.stop is Stop.LIMIT:
            what = "tool calls" if state.run.passes_max_tool_calls() else "rounds"
            write_warning(f"The run reached its limit of {what}. {self._advice_to_prompt_again()}")
        elif reason := STOP_REASONS.get(outcome.stop):
            write_warning(f"{reason} {self._advice_to_prompt_again()}")
        return exit_code(outcome)

    async def write_failure(self, error: AgentInteractionError) -> int:
        """Report a run that failed or was cancelled, and return the exit code."""
        setup, agent = self._setup, self._session.agent
        setup.progress.end_line()
        blocked = blocked_reason(agent.state)
        if setup.as_json:
            message = str(error) if blocked is None else blocked
            result = error_json(
                self._session.id, message, agent.state.spent, blocked=blocked is not None
            )
            write_json(result, setup.stdout)
        if not agent.checkpoint_failed:
            await self._write_spending()
        if blocked is not None:
            write_error(f"A hook blocked the run: {blocked}\n{BLOCKED_ADVICE}")
            return EXIT_BLOCKED
        advice = self._advice_on_error(error)
        if isinstance(error, Cancelled):
            write_warning(f"Cancelled. {advice}")
            return EXIT_INTERRUPTED
        if agent.state.phase is Phase.READY:
            advice = "The run did not start."
        write_error(f"{error}\n{advice}")
        return EXIT_FAILED

    def write_refused_prompt(self, error: AgentInteractionError) -> int:
        """Report a prompt that did not get past the hooks, and return the exit code."""
        is_blocked = isinstance(error, Blocked)
        if self._setup.as_json:
            result = error_json(self._session.id, str(error), Totals(), blocked=is_blocked)
            write_json(result, self._setup.stdout)
        if isinstance(error, Cancelled):
            write_warning("Cancelled. The prompt was not stored.")
            return EXIT_INTERRUPTED
        if is_blocked:
            write_error(f"A hook blocked the prompt: {error}\nIt was not stored.")
            return EXIT_BLOCKED
        write_error(f"{error}\nThe run did not start, and the prompt was not stored.")
        return EXIT_FAILED

    def describe_waiting_calls(self) -> str:
        """Describe the calls that the run waits for, with the commands that decide them."""
        description = describe_with_commands(self._session.agent.state.pending, self._command)
        if not self._can_be_resumed():
            return f"{description}\n{_NOTHING_TO_RESUME}"
        return description

    def _advice_on_error(self, error: AgentInteractionError) -> str:
        if not self._can_be_resumed():
            return _NOTHING_TO_RESUME
        advice = f"To go on: {self._command('resume')}"
        if isinstance(error, ModelError) and error.kind is ErrorKind.OVERFLOW:
            advice += " with a larger --model, or for local a larger --context-window"
        return advice

    def _advice_on_budget(self, limit: str) -> str:
        if not self._can_be_resumed():
            return _NOTHING_TO_RESUME
        flag = _flag_that_raises(limit)
        resume = self._setup.shell.line("resume", self._session.id, *flag)
        or_wait = ", or without it in the cap's next day or month" if "--cap" in flag else ""
        return f"To go on with a higher limit{or_wait}: {resume}"

    # A chat overrides the methods below, since the user can go on without leaving it.

    def _can_be_resumed(self) -> bool:
        return not is_in_memory(self._setup.store)

    def _command(self, name: str, *arguments: str) -> str:
        return self._setup.shell.line(name, self._session.id, *arguments)

    def _advice_to_prompt_again(self) -> str:
        run = self._setup.shell.line("run", "continue", "--session", self._session.id)
        return f"To go on: {run}"

    async def _write_spending(self) -> None:
        """Show a person the calls of the run, and those that sub-agents have made since then."""
        if self._setup.as_json or not sys.stderr.isatty():
            return
        session_id, run_id = self._session.id, self._session.agent.state.run.id
        since_start = dropwhile(lambda row: row.run != run_id, await self._session.calls())
        rows = [row for row in since_start if row.run == run_id or row.session != session_id]
        if rows:
            print(file=sys.stderr)
            write_session_calls(rows, session_id, sys.stderr)


def _flag_that_raises(limit: str) -> tuple[str, ...]:
    for name, flag in _FLAG_FOR_LIMIT.items():
        if name in limit:
            return flag
    return ()
