"""Stand-ins for a model provider, for testing an agent without one.

`ScriptedModel` plays a script of replies in your own process. `FakeProvider` serves the same script
over HTTP on loopback, so that the real drivers are tested too. Both can produce, on demand, the
failures that real providers produce only now and then, such as a stream that is cut off.
`replay` runs a stored session against a configuration, and reports what has changed.

Example:
    model = ScriptedModel([call("look_up", order="A-17"), "It has shipped."])
    outcome = Session(model, tools=[look_up], store=":memory:").ask_sync("Where is it?")
    assert outcome.text == "It has shipped."
"""

from typing import TYPE_CHECKING, Any

from tallyloop.testing.fake import FakeProvider, SeenRequest
from tallyloop.testing.script import Fault, HttpError, Raw, Reply, call
from tallyloop.testing.scripted import ScriptedModel

if TYPE_CHECKING:
    from tallyloop.replay import replay

__all__ = [
    "FakeProvider",
    "Fault",
    "HttpError",
    "Raw",
    "Reply",
    "ScriptedModel",
    "SeenRequest",
    "call",
    "replay",
]


def __getattr__(name: str) -> Any:
    """Import `replay` only when it is asked for, since a scripted model needs none of it."""
    if name != "replay":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tallyloop.replay import replay

    return replay
