"""Working with an `AgentConfig` that somebody else wrote, such as one from `load_agent`."""

from collections.abc import Callable
from contextlib import ExitStack

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.checks import Sink, emit_function
from tallyloop.config.components import Components
from tallyloop.core.events import Event
from tallyloop.core.messages import UserMessage
from tallyloop.core.protocols import GenerativeModel
from tallyloop.loop.documents.fitting import require_a_model_for
from tallyloop.loop.documents.reading import read_documents


def models_of(config: AgentConfig) -> list[GenerativeModel]:
    """Return a configuration's primary model and then its fallbacks, or none if it has no model.

    A user's own model may leave out optional members such as `aclose` and `context_window`. Each
    model that this returns has them all.

    Args:
        config: One whose models are open, such as `Session.config` or `config.with_open_models()`.

    Raises:
        ConfigError: A model is still a spec.
    """
    return Components(config).models


def combine_sinks(*sinks: Sink | None) -> Callable[[Event], None]:
    """Return one sink that passes each event to all of these, in order.

    If one of them raises an exception, the others still get the event before it is raised.

    Args:
        *sinks: Functions, or objects with an `emit` method. Any that is None is passed over.

    Raises:
        ConfigError: One of them is not a sink.

    Example:
        session = Session(config, sink=combine_sinks(show_progress, config.sink))
    """
    functions = [emit_function(sink) for sink in sinks if sink is not None]

    def emit(event: Event) -> None:
        # An exit stack calls every callback whichever of them raise, and the last one first.
        with ExitStack() as stack:
            for function in reversed(functions):
                stack.callback(function, event)

    return emit


async def check_documents(message: UserMessage, config: AgentConfig) -> None:
    """Check the documents of a first input, before a session is created for it.

    Args:
        message: The input.
        config: The session's configuration. If it has hooks, which may replace a document, it is
            left to the session to say whether a model takes them.

    Raises:
        DocumentError: A document cannot be read, or no model can take it.
    """
    await read_documents(message)
    if message.documents and not config.hooks:
        await require_a_model_for(message, models_of(config))
