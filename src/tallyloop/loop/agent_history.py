"""The methods of `Agent` that read its state, and that edit its history between steps."""

from collections.abc import Sequence

from tallyloop.core import decide
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import StateError
from tallyloop.core.fold import wrong_phase
from tallyloop.core.history import History
from tallyloop.core.messages import (
    Message,
    SystemMessage,
    Text,
    UserMessage,
)
from tallyloop.core.state import AgentState
from tallyloop.core.text import require_name
from tallyloop.core.usage import Usage
from tallyloop.loop.checks import (
    check_content,
    checked_messages,
)
from tallyloop.loop.documents.reading import read_history
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.inputs import NO_SUBMISSION, input_records
from tallyloop.loop.journal import Journal
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.stepper import Stepper


class AgentHistory:
    """A base class of `Agent`. Each edit is a record, which the fold may refuse."""

    _runtime: Runtime
    _journal: Journal
    _stepper: Stepper

    @property
    def state(self) -> AgentState:
        """The agent's whole state, with any changes that are not yet saved."""
        return self._journal.state

    @property
    def history(self) -> History:
        """Every message of the conversation, whether or not the model still sees it."""
        return self.state.history

    @property
    def last_usage(self) -> Usage | None:
        """The latest count that a provider reported or that `replace_*` installed."""
        return self.state.last_usage

    async def append_input(self, message: UserMessage | str) -> None:
        """Add a user message. After a recovery, this gives up what remained of the old run.

        Raises:
            InputError: The message is empty or too large, or has a document that cannot be used.
            Blocked: A hook has refused it.
        """
        records = await input_records(self._runtime, message, NO_SUBMISSION, None)
        self._record_input(*records)
        await self._journal.save()

    async def add(self, *messages: Message) -> None:
        """Add messages from elsewhere. Nothing runs, and an interrupted run is given up.

        Raises:
            StateError: A tool call lacks its result, or the last run is paused.
            InputError: A message is too large, or has a document that cannot be used.
        """
        if messages:
            record = checked_messages(messages)
            await read_history(messages)
            self._record_input(record)
        await self._journal.save()

    async def hand_to(self, agent: str) -> None:
        """Pass the conversation to the agent of this name, between two runs.

        Raises:
            PreflightError: It is neither this configuration nor one that its handoffs reach.
            StateError: The last run is paused or unfinished.
        """
        require_name("The name of the agent to hand to", agent)
        self._runtime.components_of(agent)
        if not self.state.idle:
            raise wrong_phase(self.state, "be handed over")
        if agent != (self.state.agent or self._runtime.given.name):
            self._stepper.record(r.HandoffMade(agent))
        await self._journal.save()

    async def append_system(self, parts: str | Sequence[str | Text]) -> None:
        """Add an observation from the runtime, keeping the phase and the run's counters.

        Raises:
            InputError: The observation is empty or too large.
        """
        message = SystemMessage(parts)  # type: ignore[arg-type]
        check_content(message)
        self._stepper.require_no_step()
        self._journal.record(r.SystemAppended(message))
        await self._journal.save()

    async def truncate_history(self, index: int) -> History:
        """Keep the messages before `index`, and return the rest. The ledger keeps every row."""
        before = self.history
        self._stepper.record(r.HistoryTruncated(index))
        await self._journal.save()
        return before[index:]

    def replace_context(self, history: Sequence[Message], usage: Usage | None = None) -> None:
        """Install a history and its usage estimate. They are written with the next save."""
        self._stepper.record(r.HistoryReplaced(tuple(history), usage))

    def replace_at_boundary(self, history: Sequence[Message], usage: Usage | None = None) -> None:
        """Do `replace_context` in mid-run. The counters stay, and a generation is scheduled."""
        replaced = r.HistoryReplaced(tuple(history), usage, mid_run=True)
        if not self.state.at_boundary:
            raise wrong_phase(self.state, "replace the history")
        self._stepper.record(*decide.close_open_call(self.state), replaced)

    async def compact(self, cancel: CancelToken | None = None) -> bool:
        """Have the context policy compact now, and return whether there was anything to gain."""
        self._stepper.require_no_step()
        policy = self._runtime.components.policy
        if policy is None:
            raise StateError(
                "Compacting needs a context policy. Pass context_policy=ContextPolicy()."
            )
        if self.state.in_flight or self.state.batch:
            raise wrong_phase(self.state, "compact")
        self._runtime.require_active_agent()
        self._runtime.components.require_model()
        before = self.state.view.compaction

        async def compact_through_a_gate() -> None:
            gate = LoopGate(self._runtime, cancel or CancelToken(), in_generation=False)
            await gate.open()
            await policy.compact(gate)

        await self._stepper.between_saves(compact_through_a_gate)
        return self.state.view.compaction is not before

    def _record_input(self, *records: r.Record) -> None:
        """Record new messages, after giving up whatever remains of an interrupted run."""
        self._stepper.record(*decide.making_way(self.state), *records)
