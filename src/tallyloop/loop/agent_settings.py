"""The methods of `Agent` that read and change its settings."""

from typing import Unpack

from tallyloop.config import checks
from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.checks import Notice
from tallyloop.config.keywords import Settings
from tallyloop.config.retry import RetryPolicy
from tallyloop.core.errors import ConfigError
from tallyloop.core.events import TraceContext
from tallyloop.core.limits import Limits
from tallyloop.core.output import OutputParser
from tallyloop.core.protocols import GenerativeModel, MinimalExecutor
from tallyloop.loop.runtime import Checkpoint, Runtime


class AgentSettings:
    """A base class of `Agent`. A change applies from the next model call or tool batch."""

    _runtime: Runtime

    @property
    def config(self) -> AgentConfig:
        """The agent's present settings. `configure` and each setter replace this value."""
        return self._runtime.given

    @property
    def active(self) -> AgentConfig:
        """The settings of the agent that has the conversation: `config`, until a handoff."""
        return self._runtime.config

    @property
    def tools(self) -> MinimalExecutor:
        """The executor that runs the model's calls."""
        return self.config.executor

    @property
    def context(self) -> TraceContext:
        """The ids that every event and ledger row carries."""
        return self._runtime.journal.context

    @property
    def context_window_tokens(self) -> int | None:
        """The window that was set, else the model's, else `None`. Only a policy enforces it."""
        models = self._runtime.components.models
        declared = models[0].context_window if models else None
        return self.active.context_window_tokens or declared

    def configure(self, **changes: Unpack[Settings]) -> None:
        """Change any fields of `config`, as `AgentConfig.replace` does. Models must be open.

        Here as with each setter, a change applies from the next model call or tool batch.

        Raises:
            ConfigError: A value cannot be used. Nothing was changed.
        """
        self._runtime.configure(self.config.replace(**changes))

    def set_model(self, model: GenerativeModel) -> None:
        """Use `model` from the next call on. Raises `ConfigError` if it is not a model object."""
        checks.require_model(model)
        self.configure(model=model, context_window_tokens=self.config.context_window_tokens)

    def set_tools(self, tools: MinimalExecutor | None, advertise: bool = True) -> None:
        """Replace the executor. With `advertise=False` the model still sees the earlier tools."""
        checks.require_executor(tools)
        advertised = None
        if not advertise:
            advertised = self.config.advertised_tools
            if advertised is None:
                advertised = self.config.tools
        self.configure(tools=() if tools is None else tools, advertised_tools=advertised)

    def set_before_generation_notice(self, notice: Notice | None) -> None:
        """Install an async callback whose text, if any, joins the latest input or tool result."""
        self.configure(before_generation_notice=notice)

    def set_retry_policy(self, policy: RetryPolicy) -> None:
        """Say when a failed model call is tried again."""
        if policy is None:
            raise ConfigError("retry_policy must be a RetryPolicy, not None.")
        self.configure(retry_policy=policy)

    def set_limits(self, limits: Limits | None) -> None:
        """Bound this run and later ones. With `None`, a run under way keeps the limits it has."""
        self.configure(limits=limits)

    def set_output(self, parser: OutputParser | None) -> None:
        """Set the form of the answer, for runs that start from now on. `None` means text."""
        self.configure(output=parser)

    def set_context_window_tokens(self, tokens: int) -> None:
        """Take the primary model's window to be this large, whatever the model declares."""
        self.configure(context_window_tokens=tokens)

    def set_max_truncated_resumes(self, resumes: int) -> None:
        """Say how many times in a row a reply that hits the output cap is continued."""
        self.configure(max_truncated_resumes=resumes)

    def set_context(self, context: TraceContext) -> None:
        """Replace the ids that later events and ledger rows carry."""
        self._runtime.journal.context = context

    def set_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        """Install a plain or async callback that gets the state and the entries not yet saved.

        It is called before each effect and after each outcome, once the host, if any, has saved.
        """
        self._runtime.checkpoint = checkpoint
