"""The loop's working parts for one agent in a replay, with nothing that reaches the outside."""

from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.components import Components
from tallyloop.context.tool_catalogue import Catalogue, is_search_tool
from tallyloop.core import output
from tallyloop.core import records as r
from tallyloop.core.contexts import RunContext
from tallyloop.core.errors import describe_error
from tallyloop.core.events import Event, TraceContext
from tallyloop.core.limits import Limits
from tallyloop.core.messages import PromptPrefix, ToolSpec
from tallyloop.core.state import AgentState
from tallyloop.loop.budget import Budget
from tallyloop.loop.host import NullHost
from tallyloop.loop.journal import Journal
from tallyloop.loop.runtime import Runtime
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.models import Models
from tallyloop.replay.redaction_check import Redactions
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.tools import StandInTools
from tallyloop.tools.toolbox import as_executor, subagents_in


class ScratchJournal(Journal):
    """A journal that is never saved, and that is set back to the recording before each check.

    Attributes:
        written: What the loop has recorded since then.
    """

    written: list[r.Record]

    def restore(self, state: AgentState) -> None:
        super().restore(state)
        self.written = []

    def record(self, *records: r.Record) -> None:
        super().record(*records)
        self.written += records


class _RecordedBudget(Budget):
    """A budget whose clock stands at the recorded time."""

    def seconds_at_work(self) -> float:
        return self._journal.state.active_ms / 1000


class _PartlyListedComponents(Components):
    """Components under tool search, when some of the tools that were searched are not listed now.

    Which of them a request has room for depends on them all, so that is taken from the journal.
    """

    recorded = PromptPrefix()

    def catalogue(self) -> Catalogue | None:
        if self.policy is None or not any(map(is_search_tool, self.recorded.tools)):
            return super().catalogue()
        return Catalogue(self.advertiser.specs, self.policy.always_offered)

    def tools_to_offer(self, state: AgentState) -> tuple[ToolSpec, ...]:
        catalogue = self.catalogue()
        if catalogue is None or not any(map(is_search_tool, self.recorded.tools)):
            return super().tools_to_offer(state)
        found = (catalogue.searchable.get(spec.name) for spec in self.recorded.tools)
        return (*catalogue.standing, *filter(None, found))


class ReplayRuntime(Runtime):
    """One agent of today's configuration, with stand-ins for its models and tools, and no sink.

    Args:
        root: The session's own configuration, whose handoffs say which agents can be reached.
        config: This agent's, as it is after any handoff. It has limits, and a policy or `False`.
        trace: The ids of the session.
        notes: Takes what cannot be checked.
        redactions: What has been redacted in the session's journal.

    Attributes:
        original: `config` as it was given.
        limits: Today's limits.
        subagents: The configuration of each sub-agent that a tool declares, by the tool's name.
        run_labels: The labels that the recorded run had.
        knows_type: False if the run has a typed answer, and its Python type is not at hand.
    """

    journal: ScratchJournal

    def __init__(
        self,
        root: AgentConfig,
        config: AgentConfig,
        trace: TraceContext,
        notes: Notes,
        redactions: Redactions,
    ) -> None:
        self.original = config
        self.notes = notes
        self.redactions = redactions
        self.limits = config.limits or Limits()
        self.models = Models(config, notes)
        self.subagents: dict[str, AgentConfig] = subagents_in(config.executor)
        self.tools = self.advertiser = StandInTools(config.executor, notes, redactions)
        if config.advertised_tools is not None:
            advertised = as_executor(config.advertised_tools)
            self.advertiser = StandInTools(advertised, notes, redactions)
        self.run_labels: dict[str, str] = {}
        self.knows_type = True
        self._recorded_system = ""
        self._recorded_tools: tuple[ToolSpec, ...] = ()
        harmless = config.replace(
            model=None,
            fallback=(),
            tools=self.tools,
            advertised_tools=self.advertiser,
            system=self._system if callable(config.system) else config.system,
            limits=self.limits,
            sink=None,
        )
        super().__init__(harmless, AgentState(), trace, NullHost())
        self.given = root
        policy = self.components.policy
        if policy and policy.tool_search and self.advertiser.has_unlisted:
            self.components = _PartlyListedComponents(harmless)
        self.components.models = self.models.before_any_call()
        self.journal = ScratchJournal(AgentState(), trace, self)
        self.budget = _RecordedBudget(self.journal)

    def start_from(self, recorded: AgentState, prefix: PromptPrefix | None = None) -> None:
        """Have the loop go on from a recorded state, under today's limits.

        Args:
            recorded: The state.
            prefix: Today's form of its prefix. A model sees no difference between the two, but the
                loop reads the tools' options there.
        """
        if recorded.run.limits != self.limits:
            recorded = replace(recorded, run=replace(recorded.run, limits=self.limits))
        if prefix is not None:
            recorded = replace(recorded, brief=prefix)
        self.journal.restore(recorded)

    def expect(self, recorded: PromptPrefix, format: int) -> None:
        """Give the stand-ins the recorded prefix, for whatever they cannot work out."""
        self._recorded_system, self._recorded_tools = recorded.system, recorded.tools
        self.tools.expect(recorded, has_marks=format > 1)
        self.advertiser.expect(recorded, has_marks=format > 1)
        if isinstance(self.components, _PartlyListedComponents):
            self.components.recorded = recorded

    def is_approval_changed(self, tool: str) -> bool:
        """Say whether a tool has gained or lost its `approval` since the recorded request."""
        then = any(spec.approval for spec in self._recorded_tools if spec.name == tool)
        return then != any(spec.approval for spec in self.tools.specs if spec.name == tool)

    async def _system(self, context: RunContext) -> Any:
        """Return what the `system` function says, or the recorded text if that proves nothing."""
        function, recorded = self.original.system, self._recorded_system
        assert callable(function)
        redactions = self.redactions
        marked = redactions.marked(recorded)
        text: Any = None

        async def check() -> Finding | None:
            nonlocal text
            try:
                text = function(context)
                if isawaitable(text):
                    text = await text
            except Exception as error:
                text = error
                return Finding(DifferenceKind.ERROR, "", recorded, describe_error(error))
            now = str(text or "")
            if redactions.filled(recorded, now) == now:
                return None
            return Finding(DifferenceKind.SYSTEM, "", marked, now)

        what = "The system prompt"
        if await redactions.confirmed(what, check, quotes_secret=marked != recorded) is None:
            return recorded
        if isinstance(text, Exception):
            raise text
        return text

    # What the loop asks of its runtime

    def follow_handoffs(self) -> None:
        return  # Each agent has a runtime of its own.

    def output_after_handoff(self, agent: str) -> output.OutputFormat | None:
        return self.journal.state.run.output  # The next step checks the type of the answer.

    def labels(self) -> dict[str, str]:
        self.notes.read_labels = True
        return self.run_labels

    def answer_form(self) -> tuple[output.OutputFormat, output.OutputParser | None]:
        """Return today's type, which an answer must suit even if the run had another schema."""
        if self.run_parser is None:
            return super().answer_form()
        return self.run_parser.format, self.run_parser

    def note_lack_of_deps(self) -> None:
        self.notes.lacked_deps = True

    def note_read_of_history(self) -> None:
        self.notes.read_history = True

    def emit(self, event: Event) -> None:
        return
