"""`AgentConfig`: the one owner of every setting of an agent.

To add a setting, add a field here with a function in `checks` that vets its value, give its type in
`keywords`, describe it in the docstring and in docs/reference/configuration.md, and read it where
it takes effect. Sessions, forks, sub-agents, agent files, the command and workers pass the whole
value along, so none of them needs to change.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from difflib import get_close_matches
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, cast

from tallyloop.config import checks, preflight
from tallyloop.config.checks import HistoryFilter, Model, Notice, Sink, System
from tallyloop.config.keywords import Settings, with_fields_as_keywords
from tallyloop.config.retry import RetryPolicy
from tallyloop.core.contexts import Deps
from tallyloop.core.defaults import with_defaults
from tallyloop.core.hooks import Hooks
from tallyloop.core.hosted import HostedTool, fit
from tallyloop.core.limits import Limits
from tallyloop.core.messages import Message, OnUnknown
from tallyloop.core.output import MOST_REPAIRS, OutputMode
from tallyloop.core.protocols import ContextGuard, GenerativeModel, MinimalExecutor, ToolExecutor
from tallyloop.core.state import AgentState
from tallyloop.tools.handoff import HandoffTool
from tallyloop.tools.toolbox import Tools, as_executor, executors_in

F = TypeVar("F", bound=Callable[..., Any])

# After a handoff, these settings remain the session's, whatever the new agent's are.
_KEPT_BY_HANDOFF = ("limits", "labels", "sink", "cancel_grace")
# And these are the session's if the new agent leaves them out.
_DEFAULTS_AFTER_HANDOFF = ("model", "output", "context_policy", "retry_policy")


def _setting(default: Any, check: Callable[[Any], Any]) -> Any:
    """Declare a field whose value `check` must accept, and may put in a standard form."""
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class AgentConfig(Generic[Deps]):
    """What an agent is: its model, its tools, its instructions and the rules that it runs under.

    It is frozen and has nothing about any one conversation, so any number of sessions may share
    it. `replace` makes a changed copy. `AgentConfig[Deps]` declares the type of `deps`.

    Example:
        config = AgentConfig("openai:gpt-5", tools=[refund], system="You run a support desk.")
        session = Session(config, id="ticket-7", labels={"customer": "acme"})

    Attributes:
        model: A spec such as "local", or a model from `open_model`. It may be left for the
            session to give. A sub-agent without one uses its parent's.
        name: What the agent is called in the ledger, by a handoff, and as a sub-agent's tool.
        tools: Functions, executors and hosted tools, or one executor. They are kept as one.
        system: The system prompt, or a plain or async function of the `RunContext` that returns it
            before each model call.
        examples: Messages that the model sees before the history.
        output: The type of the answer, unless a run is given another. The default is text.
        fallback: The models to try in order, each when the one before has failed.
        context_policy: Keeps requests inside the window. A session's default is
            `ContextPolicy()`, and False turns it off.
        limits: The bounds on each run. A session's default is `Limits()` for a new run, while a
            resumed run keeps those that it had.
        labels: Text pairs that are copied to every ledger row. By default a session goes on under
            the labels of its last model call.
        retry_policy: When to call a model again. The default is `RetryPolicy()`, or for a
            sub-agent its parent's.
        on_unknown: With "pause", a call whose outcome is unknown waits for a person to supply it.
            With "report", the model is told that it is unknown.
        sink: A function, or an object with an `emit` method, that gets every event.
        cancel_grace: The seconds that a running tool has to return after a cancellation.
        context_window_tokens: The window of `model`, in place of the one that it declares.
        max_truncated_resumes: How many times in a row a reply that hits the output cap is
            continued. The default is the model's own figure.
        before_generation_notice: An async function of the trace and the history, which is called
            once for each generation. Any text that it returns joins the latest input or result.
        advertised_tools: The tools that the model is told of, if those are not `tools`.
        hooks: `Hooks` that check and change inputs, tool calls, results and answers, in this order.
        answer_retries: How many times an invalid answer is sent back, and how many times one that
            a hook rejects with `Retry` is.
        output_mode: How a typed answer is asked for. "auto" binds the model to the schema where its
            provider can, "prompt" gives the schema in a message, and "tool" gives it as a tool's.
        history_filter: A plain or async function of the messages and the `RunContext`, which
            returns those that the model is to see. It is asked when a run starts, and after a
            handoff to this agent.
        deps: Any object, which tools, hooks, predicates and sub-agents find in their context. It is
            never stored. It is usually given to each session, rather than here.

    Raises:
        ConfigError: A setting cannot be used. The message names it.
        StateError: `examples` is not a well-formed history.
    """

    model: Model | None = _setting(None, checks.model)
    _: KW_ONLY
    name: str | None = _setting(None, checks.name)
    tools: Tools = _setting((), checks.tools)
    system: System[Deps] | None = _setting(None, checks.system)
    examples: Sequence[Message] = _setting((), checks.examples)
    output: Any = _setting(None, checks.output)
    fallback: Model | Sequence[Model] = _setting((), checks.fallback)
    context_policy: ContextGuard | Literal[False] | None = _setting(None, checks.context_policy)
    limits: Limits | None = _setting(None, checks.limits)
    labels: Mapping[str, str] | None = _setting(None, checks.labels)
    retry_policy: RetryPolicy | None = _setting(None, checks.retry_policy)
    on_unknown: OnUnknown = _setting("report", checks.on_unknown)
    sink: Sink | None = _setting(None, checks.sink)
    cancel_grace: float = _setting(2.0, checks.cancel_grace)
    context_window_tokens: int | None = _setting(None, checks.context_window_tokens)
    max_truncated_resumes: int | None = _setting(None, checks.max_truncated_resumes)
    before_generation_notice: Notice | None = _setting(None, checks.before_generation_notice)
    advertised_tools: Tools | None = _setting(None, checks.advertised_tools)
    hooks: Hooks[Deps] | Sequence[Hooks[Deps]] = _setting((), checks.hooks)
    answer_retries: int = _setting(MOST_REPAIRS, checks.answer_retries)
    output_mode: OutputMode = _setting("auto", checks.output_mode)
    history_filter: HistoryFilter[Deps] | None = _setting(None, checks.history_filter)
    deps: Deps | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._assign(dict(vars(self)))

    def __hash__(self) -> int:
        # Labels and examples may not be hashable, and equal values need only share a hash.
        return hash((self.name, self.system if isinstance(self.system, str) else None))

    @property
    def executor(self) -> MinimalExecutor:
        """`tools`, typed as the one executor that they are kept as."""
        return as_executor(self.tools)

    @property
    def fallbacks(self) -> tuple[Model, ...]:
        """`fallback`, typed as the tuple that it is kept as."""
        return cast(tuple[Model, ...], self.fallback)

    @property
    def all_hooks(self) -> tuple[Hooks[Deps], ...]:
        """`hooks`, typed as the tuple that they are kept as."""
        return cast(tuple[Hooks[Deps], ...], self.hooks)

    @staticmethod
    def lists_keywords(function: F) -> F:
        """Decorate a function that takes `**settings`, so that `help` lists them as keywords."""
        return with_fields_as_keywords(function, AgentConfig)

    def replace(self, **changes: Unpack[Settings]) -> Self:
        """Return a copy with these settings changed.

        New `tools` reset `advertised_tools`, and another `model` resets `context_window_tokens`,
        unless that is given too.

        Raises:
            ConfigError: A new value cannot be used.
            TypeError: There is no setting of that name.
        """
        if self.model is not None and changes.get("model", self.model) != self.model:
            changes.setdefault("context_window_tokens", None)
        if "tools" in changes:
            changes.setdefault("advertised_tools", None)
        changed = copy.copy(self)
        changed._assign(changes)
        return changed

    @contextmanager
    def override(self, **changes: Unpack[Settings]) -> Iterator[None]:
        """In a test, change what the application's own code gets when it uses this configuration.

        Within the block, each session or agent that is made from this very object, in any thread,
        has these settings. They win over its keywords. A handoff to it has them too, and so
        does a sub-agent that was made from it.

        Example:
            with config.override(model=ScriptedModel(["Hello."]), deps=fake_deps):
                assert handle_message("Hi.") == "Hello."
        """
        self.replace(**changes)  # This raises if a value cannot be used.
        earlier = _overrides.get(id(self), {})
        _overrides[id(self)] = {**earlier, **changes}
        try:
            yield
        finally:
            _overrides[id(self)] = earlier
            if not earlier:
                del _overrides[id(self)]

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings that `override` has in force for this very object. Usually there are none.

        Code that keeps a copy of a configuration can apply these to it, as `subagent` does.
        """
        return dict(_overrides.get(id(self), {}))

    def with_open_models(self) -> Self:
        """Return a copy in which each spec has become a model, as by `open_model`.

        A session that is given a spec opens a model of its own. Sessions that are given this copy
        share its models and their connections. Nothing is connected until the first call.

        Raises:
            ConfigError: A spec is wrong, or its provider's key is not set.
        """
        given = [self.model, *self.fallbacks]
        if not any(isinstance(model, str) for model in given):
            return self
        from tallyloop.models.spec import open_model  # It imports aiohttp, which is slow.

        models = [open_model(model) if isinstance(model, str) else model for model in given]
        opened = copy.copy(self)
        opened._assign({"model": models[0], "fallback": models[1:]})
        return opened

    def agents(self) -> "dict[str | None, AgentConfig[Deps]]":
        """Return this configuration and all that its handoffs can reach, by name.

        Each is as it would run after a handoff. Of two with one name, the nearer is taken.

        Raises:
            PreflightError: A handoff names an agent that is not among them.
        """
        agents: dict[str | None, AgentConfig[Deps]] = {self.name: self}
        unvisited, named = deque([self]), []
        while unvisited:
            for each in executors_in(unvisited.popleft().executor):
                if type(each) is not HandoffTool:
                    continue
                named.append(each.agent)
                if each.config is not None and each.agent not in agents:
                    other = each.config
                    if changes := _overrides.get(id(each.given)):
                        other = other.replace(**changes).with_open_models()
                    agents[each.agent] = self._handed_to(other)
                    unvisited.append(other)
        for name in named:
            if name not in agents:
                raise preflight.no_agent(name, is_active=False)
        return agents

    def _handed_to(self, other: "AgentConfig[Any]") -> "AgentConfig[Deps]":
        """Return `other` with what belongs to the session, and defaults for what it leaves out."""
        changes: dict[str, Any] = {name: getattr(self, name) for name in _KEPT_BY_HANDOFF}
        for name in _DEFAULTS_AFTER_HANDOFF:
            if getattr(other, name) is None:
                changes[name] = getattr(self, name)
        if other.model is None:
            changes["fallback"] = other.fallbacks or self.fallbacks
            if other.context_window_tokens is None:
                changes["context_window_tokens"] = self.context_window_tokens
        if self.deps is not None:
            changes["deps"] = self.deps
        if self.on_unknown == "pause":
            changes["on_unknown"] = "pause"
        # The session's hooks stay, so that a handoff cannot lift a safeguard.
        added = [new for new in other.all_hooks if all(new is not old for old in self.all_hooks)]
        return other.replace(**changes, hooks=[*self.all_hooks, *added])

    async def preflight(
        self,
        state: AgentState | None = None,
        *,
        resuming: bool | None = None,
        deciding: bool = False,
    ) -> None:
        """Check that a run could go ahead with these settings. Nothing is stored or sent.

        There must be a model, a label for each spending cap, and under a limit on cost a price for
        each model, also of the agents that handoffs reach. A tool that declares `deps` must have
        them. A run that is resumed must also have the tools that its open calls need.

        Args:
            state: The state of the session, if it has one.
            resuming: Whether the state's run goes on, rather than a new one. By default it does
                if it is unfinished or can be reopened.
            deciding: Also require the tools of the calls that wait, because a decision on them is
                about to be recorded.

        Raises:
            PreflightError: Something is lacking. Its `setting` says where.
            ConfigError: A spec cannot be opened, the model cannot honour a hosted tool, or there is
                a limit on cost and the fee for a search is unknown.
        """
        state = state or AgentState()
        if resuming is None:
            resuming = state.can_resume
        opened = self.with_open_models()
        if opened.model is None:
            raise preflight.no_model()
        agents = opened.agents()
        active = opened if state.agent is None else agents.get(state.agent)
        if active is None:
            raise preflight.no_agent(str(state.agent), is_active=True)
        for agent in agents.values():
            if agent.deps is None:
                preflight.require_deps(agent.executor)
            hosted_tools, has_functions = agent._hosted_tools()
            if hosted_tools:
                model = with_defaults(agent.model, GenerativeModel)
                preflight.require_hosted_tools(model, hosted_tools, has_functions=has_functions)
        limits = self.limits
        if resuming:
            limits = limits or state.run.limits
            preflight.require_tools(active.executor, state, deciding=deciding)
        if limits is None:
            return
        preflight.require_labels(limits, preflight.labels_for_caps(self.labels, state, resuming))
        if limits.bounds_cost:
            for agent in agents.values():
                await preflight.require_price(with_defaults(agent.model, GenerativeModel), "model")
                for model in agent.fallbacks:
                    await preflight.require_price(with_defaults(model, GenerativeModel), "fallback")
                agent._require_search_fees()

    def _hosted_tools(self) -> tuple[tuple[HostedTool, ...], bool]:
        """Return the hosted tools on offer, and whether any function is sure to be beside them."""
        tools = self.tools if self.advertised_tools is None else self.advertised_tools
        executor: ToolExecutor = with_defaults(tools, ToolExecutor)
        if not executor.hosted_tools:
            return (), False
        return tuple(executor.hosted_tools), any(not spec.conditional for spec in executor.specs)

    def _require_search_fees(self) -> None:
        hosted_tools, has_functions = self._hosted_tools()
        for given in (self.model, *self.fallbacks):
            model = with_defaults(given, GenerativeModel)
            offered, _ = fit(hosted_tools, model.hosted_support, has_functions=has_functions)
            preflight.require_search_fee(model, offered)

    def _assign(self, values: Mapping[str, Any]) -> None:
        """Check and set these fields. This is only for a value that nobody else has seen yet."""
        known = self.__dataclass_fields__
        for name, value in values.items():
            if name not in known:
                similar = get_close_matches(name, known, n=1)
                advice = f"Did you mean {similar[0]}?" if similar else "See help(AgentConfig)."
                if isinstance(value, AgentConfig):
                    advice = "Give a configuration as the first argument, with no keyword."
                raise TypeError(f"An agent has no setting called {name!r}. {advice}")
            check = known[name].metadata.get("check")
            object.__setattr__(self, name, check(value) if check else value)


_DEFAULTS = AgentConfig()
# What `AgentConfig.override` has in force, by the `id` of each configuration.
_overrides: dict[int, dict[str, Any]] = {}


def configured(base: AgentConfig | Model | None, settings: Mapping[str, Any]) -> AgentConfig:
    """Return the configuration for a constructor that takes a model or a whole configuration.

    Args:
        base: The constructor's first argument.
        settings: Its keywords, which override a configuration.
    """
    if isinstance(base, AgentConfig):
        return base.replace(**{**settings, **_overrides.get(id(base), {})})
    return _DEFAULTS.replace(**{"model": base, **settings})
