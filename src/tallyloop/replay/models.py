"""Stand-ins for a configuration's models. They know what a model takes, and can call nothing."""

from typing import Any, NoReturn, cast

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.checks import Model
from tallyloop.context.recall import is_offered as offers_recall
from tallyloop.core import records as r
from tallyloop.core.defaults import with_defaults
from tallyloop.core.errors import ConfigError, StateError
from tallyloop.core.output import OutputFormat, SchemaMode
from tallyloop.core.protocols import ContextGuard, GenerativeModel, spec_of
from tallyloop.core.state import AgentState
from tallyloop.core.window import Window
from tallyloop.replay.findings import Notes


class _Unknown:
    """A model of which only the name is known."""

    def __init__(self, spec: str) -> None:
        self.provider, _, self.name = spec.partition(":")


class StandInModel:
    """Answers the loop's questions about a model as the model would, without reaching its server.

    Attributes:
        is_configured: Whether the configuration has this model. Otherwise only the journal does,
            and its price and its options are not known.
        takes_schemas: False if the recorded run had to give its schema in a message. A server may
            have said so, and is not asked again.
    """

    def __init__(self, model: object, *, is_configured: bool) -> None:
        self._model: GenerativeModel = with_defaults(model, GenerativeModel)
        self.is_configured = is_configured
        self.handles_many_tools = self._model.handles_many_tools
        self.max_truncated_resumes = self._model.max_truncated_resumes
        self.takes_schemas = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def schema_mode(self, output: OutputFormat) -> SchemaMode:
        return SchemaMode.WITHOUT_TOOLS if self.takes_schemas else SchemaMode.NEVER

    async def prepare(self) -> None:
        return

    async def find_window(self) -> Window | None:
        """Return the window that the model declares, if it does. Its server is not asked."""
        from tallyloop.models.http_model import HttpModel  # It imports aiohttp, which is slow.

        model = self._model
        if not model.context_window:
            return None
        if isinstance(model, HttpModel):
            return await model.find_window()  # With a declared window, this sends nothing.
        return model.window_of(model.context_window)

    async def generate(self, *_: object) -> NoReturn:
        raise StateError("A replay calls no model.")

    def as_model(self) -> GenerativeModel:
        return cast(GenerativeModel, self)


class Models:
    """Chooses the stand-in, and the window, for each recorded call of one agent.

    Raises:
        ConfigError: One of the configuration's specs names no known provider.
    """

    def __init__(self, config: AgentConfig, notes: Notes) -> None:
        given = [] if config.model is None else [config.model, *config.fallbacks]
        self._configured = [StandInModel(_offline(each), is_configured=True) for each in given]
        self._by_spec = {spec_of(each.as_model()): each for each in reversed(self._configured)}
        self._window_tokens = config.context_window_tokens
        self._policy: ContextGuard | None = None
        if config.context_policy:
            self._policy = with_defaults(config.context_policy, ContextGuard)
        self._notes = notes

    def before_any_call(self) -> list[GenerativeModel]:
        """Return the models to assume while no recorded call has named any."""
        unknown = StandInModel(_Unknown(":"), is_configured=False)
        return [each.as_model() for each in self._configured or [unknown]]

    def stand_in_for(self, opened: r.CallOpened, state: AgentState) -> StandInModel:
        """Return the model that took a call. It is the configuration's, if that still has it."""
        row = opened.row
        spec = row.spec
        model = self._by_spec.get(spec)
        if model is None:
            model = self._by_spec[spec] = StandInModel(_recorded(spec), is_configured=False)
        today = self._in_place_of(row.fallback)
        if today is None or spec_of(today.as_model()) != spec:
            has = "no such model" if today is None else spec_of(today.as_model())
            self._notes.skip(
                "The model",
                f"The replies are those of {spec}, and the configuration has {has} in its place. "
                "Only going live shows what another model would do.",
            )
        if not model.is_configured and self._policy and state.prefix.tools:
            # A model is taken to be a small one if it went without a tool that others are given.
            model.handles_many_tools = True
            if self._policy.tools_for(model.as_model()):
                model.handles_many_tools = offers_recall(state)
        return model

    async def window_for(self, opened: r.CallOpened, model: StandInModel) -> Window | None:
        """Return the window that the configuration declares, or else the one that applied."""
        row = opened.row
        recorded = None
        if row.context_window and opened.room is not None:
            recorded = Window(row.context_window, opened.room)
        elif row.context_window:
            recorded = model.as_model().window_of(row.context_window)

        today = self._in_place_of(row.fallback) or model
        declared = None
        if self._window_tokens and row.fallback == 0:
            declared = today.as_model().window_of(self._window_tokens)
        elif today.is_configured:
            declared = await today.find_window()
        if declared is None:
            if recorded is not None:
                self._notes.skip(
                    "The context window",
                    f"The configuration declares none, so the recorded {recorded.tokens:,} tokens "
                    "were used.",
                )
            return recorded
        # The room that is kept for output may have come from the server, unless the user set it.
        has_own_cap = today is model and model.as_model().max_output_tokens is not None
        if recorded is not None and declared.tokens == recorded.tokens and not has_own_cap:
            return recorded
        return declared

    def lineup(self, model: StandInModel, fallback: int) -> list[GenerativeModel]:
        """Return a list of models that has this one at the place that it had in the run."""
        primary = self._in_place_of(0) or model
        return [primary.as_model()] * fallback + [model.as_model()]

    def _in_place_of(self, fallback: int) -> StandInModel | None:
        return self._configured[fallback] if fallback < len(self._configured) else None


def _offline(model: Model) -> object:
    """Return a model object for a spec, with no need of a key, a region or an address."""
    if not isinstance(model, str):
        return model
    from tallyloop.models.spec import keys_optional, open_model  # aiohttp is slow to import.

    with keys_optional():
        return open_model(model)


def _recorded(spec: str) -> object:
    """Return the model that a ledger row names.

    A row may name a model of the user's own class, which no spec opens.
    """
    try:
        return _offline(spec)
    except ConfigError:
        return _Unknown(spec)
