"""A configuration in the form that the loop calls."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tallyloop.config import checks, preflight
from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.retry import RetryPolicy
from tallyloop.core import answer_tool
from tallyloop.core.defaults import with_defaults
from tallyloop.core.errors import ConfigError
from tallyloop.core.events import Event
from tallyloop.core.hooks import methods_of
from tallyloop.core.messages import PromptPrefix, ToolCall, ToolSpec
from tallyloop.core.output import ANSWER_TOOL, OutputParser
from tallyloop.core.protocols import ContextGuard, GenerativeModel, ToolExecutor
from tallyloop.core.request import Memo
from tallyloop.core.state import AgentState, Run
from tallyloop.tools.results import result_of as result_of  # The loop may not import `tools`.

if TYPE_CHECKING:
    from tallyloop.context.tool_catalogue import Catalogue
    from tallyloop.context.tool_search import ToolSearch


class Components:
    """The models, executor, policy and sink of one `AgentConfig`, each with its whole protocol.

    A configuration keeps what the user gave, which may be a bare function or a class with only the
    required members. Everything here is derived from it, and is made again when it is replaced.
    """

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.executor: ToolExecutor = with_defaults(config.tools, ToolExecutor)
        self.advertiser = self.executor  # The model is told of this one's tools.
        if config.advertised_tools is not None:
            self.advertiser = with_defaults(config.advertised_tools, ToolExecutor)
        self.retry_policy = config.retry_policy or RetryPolicy()
        self.hooks = methods_of(config.all_hooks)
        self.policy: ContextGuard | None = None
        if config.context_policy:
            self.policy = with_defaults(config.context_policy, ContextGuard)
        self._memo = Memo()
        self._tool_search: ToolSearch | None = None
        if self.policy and self.policy.tool_search:
            from tallyloop.context import tool_search  # Most agents offer all their tools.

            self._tool_search = tool_search.ToolSearch()
        self.sinks: tuple[Callable[[Event], object], ...] = ()  # There is at most one.
        if config.sink is not None:
            self.sinks = (checks.emit_function(config.sink),)
        self.models: list[GenerativeModel] = []  # The primary model, and then its fallbacks.
        if config.model is not None:
            for model in (config.model, *config.fallbacks):
                checks.require_model(model, "Open it with open_model or config.with_open_models().")
                self.models.append(with_defaults(model, GenerativeModel))

    @property
    def model(self) -> GenerativeModel:
        """The primary model."""
        self.require_model()
        return self.models[0]

    def require_model(self) -> None:
        """Raise `PreflightError` if the configuration has no model."""
        if not self.models:
            raise preflight.no_model()

    @cached_property
    def parser(self) -> OutputParser | None:
        """The parser of the configured type of answer."""
        return checks.parser_of(self.config.output)

    def most_continuations(self, model: GenerativeModel) -> int:
        """Return how many times in a row a reply of `model` that hits its cap is continued."""
        configured = self.config.max_truncated_resumes
        return model.max_truncated_resumes if configured is None else configured

    def executor_specs(self) -> dict[str, ToolSpec]:
        """Return the executor's tools by name. The same dict serves until they change."""
        specs = tuple(self.executor.specs)
        return self._memo.value("specs", specs, lambda: {spec.name: spec for spec in specs})

    def catalogue(self) -> "Catalogue | None":
        """Return the tools as the model searches them, or `None` if it is offered them all."""
        if self._tool_search is None or self.policy is None:
            return None
        always_offered = set(self.policy.always_offered)
        if self.models:  # A user's tool that takes the place of one of the policy's is as visible.
            always_offered.update(spec.name for spec in self.policy.tools_for(self.model))
        return self._tool_search.catalogue(self.advertiser.specs, always_offered)

    def tools_to_offer(self, state: AgentState) -> tuple[ToolSpec, ...]:
        """Return the tools for the next request, before any `enabled` function is asked."""
        catalogue = self.catalogue()
        if catalogue is None or self._tool_search is None:
            return tuple(self.advertiser.specs)
        handles_many = not self.models or self.model.handles_many_tools
        found = self._tool_search.found(catalogue, state, handles_many=handles_many)
        return (*catalogue.standing, *found)

    def prefix(self, system: str, offered: tuple[ToolSpec, ...], state: AgentState) -> PromptPrefix:
        """Return all that the model reads before the history, given what functions decide."""
        tools = (*offered, *self._policy_tools(offered, state))
        tools += self.answer_tools(state.run)
        if catalogue := self.catalogue():
            # Found tools go last, so that a search only adds to the end of the list.
            tools = tuple(sorted(tools, key=lambda spec: spec.name in catalogue.searchable))
        hosted_tools = tuple(self.advertiser.hosted_tools)
        if state.restriction is not None:  # The provider would run them without asking.
            allowed = state.restriction.allowed
            hosted_tools = tuple(each for each in hosted_tools if each.name in allowed)
        return PromptPrefix(system, tuple(self.config.examples), tools, hosted_tools)

    def prefix_as_last_decided(self, state: AgentState) -> PromptPrefix:
        """Return `prefix` without calling a `system` or `enabled` function: as `state` has them."""
        last = state.prefix
        system = last.system if callable(self.config.system) else self.config.system or ""
        decided = {spec.name: spec for spec in last.tools}
        specs = (
            decided.get(each.name) if each.conditional else each
            for each in self.tools_to_offer(state)
        )
        return self.prefix(system, tuple(spec for spec in specs if spec), state)

    def answer_tools(self, run: Run) -> tuple[ToolSpec, ...]:
        """Return the tool that takes the run's typed answer, if it has one."""
        if run.output_mode != "tool" or run.output is None:
            return ()
        if ANSWER_TOOL in self.executor_specs():
            raise ConfigError(f"The output mode 'tool' needs the name {ANSWER_TOOL}. Rename yours.")
        return (answer_tool.spec_for(run.output, self.config.answer_retries),)

    def policy_tools(self, state: AgentState) -> list[ToolSpec]:
        """Return the tools that the context policy offers, and runs itself."""
        if catalogue := self.catalogue():
            return [catalogue.search_tool, *self._policy_tools(catalogue.standing, state)]
        return self._policy_tools(tuple(self.advertiser.specs), state)

    def problem_with_edit(
        self, call: ToolCall, offered: Sequence[ToolSpec], *, is_own: bool
    ) -> str:
        """Return what is wrong with the arguments that an approver gave, or "" if nothing is.

        Args:
            call: The call, with those arguments.
            offered: The tools as the journal has them, since whoever decides may lack the tool.
            is_own: False for a sub-agent's call, whose tool this executor does not have.
        """
        # jsonschema is slow to import, and few programs edit a call.
        from tallyloop.tools.schema_check import problems_with

        schema = next((spec.parameters for spec in offered if spec.name == call.name), {})
        if problems := problems_with(call.arguments or {}, schema, mask=str):
            return problems
        is_at_hand = is_own and call.name in self.executor_specs()
        refusal = self.executor.refusal(call) if is_at_hand else None
        return refusal.text if refusal else ""

    def _policy_tools(self, offered: tuple[ToolSpec, ...], state: AgentState) -> list[ToolSpec]:
        """Return the policy's tools, less any whose name one of the user's has taken.

        An agent that has no tools gets none, until it needs them for a document that is set aside.
        """
        if self.policy is None or not self.models:
            return []
        if not offered and not state.view.sets_aside_documents(state.history):
            return []
        has_only_hosted_tools = not offered and state.prefix.hosted_tools
        if has_only_hosted_tools and not self.model.hosted_support.with_functions:
            return []  # A function would cost this model its hosted tools.
        taken = {spec.name for spec in offered}
        return [spec for spec in self.policy.tools_for(self.model) if spec.name not in taken]
