"""An agent as an HTTP service, whose runs outlive the request, the process and the deploy.

Example:
    app = create_app(Runner(partial(Session, config), store="agents.db"))
"""

from tallyloop import ConfigError
from tallyloop.frontend import describe_missing_extra

try:
    import starlette  # noqa: F401
except ImportError:
    raise ConfigError(describe_missing_extra("Serving an agent", "serve")) from None

from tallyloop.serve.app import App, create_app
from tallyloop.serve.decisions import Decision
from tallyloop.serve.identity import Identity
from tallyloop.serve.limits import RequestLimits

__all__ = ["App", "Decision", "Identity", "RequestLimits", "create_app"]
