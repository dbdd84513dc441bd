"""`Service`: what all the requests of one application share."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from starlette.requests import Request

from tallyloop.runner import Scheduler
from tallyloop.serve.authorization import Authorizer
from tallyloop.serve.identity import Authenticator
from tallyloop.serve.limits import RequestLimits


@dataclass
class Service:
    """An application's settings, and its open streams.

    Attributes:
        listeners: How many streams each tenant has open with GET, by the digest of its labels.
        waits: A future for each request that waits on a run. It is resolved at shutdown.
        is_stopping: Whether the server is shutting down.
    """

    scheduler: Scheduler
    authenticator: Authenticator
    authorizer: Authorizer
    limits: RequestLimits
    show_tool_errors: bool
    listeners: Counter[str] = field(default_factory=Counter)
    waits: set[asyncio.Future[None]] = field(default_factory=set)
    is_stopping: bool = False

    def stop(self) -> None:
        """End every stream and wait, since a server does not exit while a response is open."""
        self.is_stopping = True
        for wait in self.waits:
            if not wait.done():
                wait.set_result(None)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
