"""The checks that every request passes before it is routed."""

import ipaddress
import re
from collections.abc import Collection
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tallyloop.frontend import is_loopback
from tallyloop.serve.problems import Problem, problem_of, too_large

_JSON_TYPE = re.compile(r"application/([\w.-]+\+)?json\s*(;.*)?", re.IGNORECASE)
_RESPONSE_HEADERS = {b"cache-control": b"no-store", b"x-content-type-options": b"nosniff"}


class AccessMiddleware:
    """ASGI middleware that refuses foreign requests, bounds bodies, and answers any exception.

    Args:
        app: What it guards.
        has_credentials: Whether requests need a token or pass `authenticate`.
        hosts: The names that it answers to besides loopback's, or `None` for the default.
        origins: The other origins whose pages may use it.
        max_body_bytes: The limit on a request's body.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        has_credentials: bool,
        hosts: Collection[str] | None,
        origins: Collection[str],
        max_body_bytes: int,
    ) -> None:
        self._app = app
        self._has_credentials = has_credentials
        self._hosts = hosts
        self._origins = origins
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                own = list(message.get("headers", ()))
                names = {name for name, _ in own}
                added = [pair for pair in _RESPONSE_HEADERS.items() if pair[0] not in names]
                message = {**message, "headers": own + added}
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._check_host(scope, headers)
            self._check_origin(scope, headers)
            self._check_body(scope, headers)
            await self._app(_with_escaped_slashes(scope), self._bounded(receive), send_with_headers)
        except Exception as error:
            if has_started:
                raise
            await problem_of(error).response()(scope, receive, send_with_headers)

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        """Stop other machines, and other sites that point their own names at this one."""
        if self._hosts is None and self._has_credentials:
            return
        host = re.sub(r":\d*$", "", headers.get("host", "")).strip("[]").lower()
        if not is_loopback(host) and host not in (self._hosts or ()):
            message = (
                "The service does not answer to this host name. "
                "Use localhost, or give it a token, `authenticate` or `allowed_hosts`."
            )
            raise Problem(421, "wrong_host", message)
        if not self._has_credentials and _is_remote(scope):
            message = "The service answers other machines only if it has a token or `authenticate`."
            raise Problem(403, "forbidden", message)

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        """Stop other sites' pages, which a browser lets send requests with the user's cookies."""
        origin = headers.get("origin")
        site = headers.get("sec-fetch-site")
        if origin in self._origins or site == "same-origin":
            return
        if site is None or site == "none":
            # Browsers send that header only to HTTPS and localhost.
            if origin is None or origin.partition("://")[2] == headers.get("host"):
                return
        elif origin is None and _is_link_to_page(scope, headers):
            return
        message = "Pages of other origins may not use the service. Name one in `allowed_origins`."
        raise Problem(403, "foreign_origin", message)

    def _check_body(self, scope: Scope, headers: Headers) -> None:
        length = headers.get("content-length", "0")
        if length.isdecimal() and int(length) > self._max_body_bytes:
            raise self._too_large()
        has_body = length != "0" or "transfer-encoding" in headers
        is_json = _JSON_TYPE.fullmatch(headers.get("content-type", ""))
        if scope["method"] == "POST" and has_body and not is_json:
            message = "Send the body as JSON, with 'Content-Type: application/json'."
            raise Problem(415, "unsupported_media_type", message)

    def _bounded(self, receive: Receive) -> Receive:
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._max_body_bytes:
                raise self._too_large()
            return message

        return receive_within_limit

    def _too_large(self) -> Problem:
        return too_large(f"A body may have at most {self._max_body_bytes:,} bytes. Send less.")


def _is_remote(scope: Scope) -> bool:
    """A Unix socket's peer has no address, and a test client's has a name in place of one."""
    peer = scope["client"][0] if scope.get("client") else ""
    try:
        ipaddress.ip_address(peer)
    except ValueError:
        return False
    return not is_loopback(peer)


def _is_link_to_page(scope: Scope, headers: Headers) -> bool:
    """Return whether the user has followed a link to the chat page, which holds no data."""
    is_page = scope["path"].removeprefix(scope.get("root_path", "")) in ("", "/")
    return is_page and scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"


def _with_escaped_slashes(scope: Scope) -> Scope:
    """Return a scope in whose path an id's own slashes and percent signs are still escaped.

    A server unescapes the whole path, after which the id "a/events" would look like a route.
    """
    raw_path = (scope.get("raw_path") or b"").decode("latin-1")
    if "%" not in raw_path:
        return scope
    segments = [unquote(segment) for segment in raw_path.split("/")]
    path = "/".join(each.replace("%", "%25").replace("/", "%2F") for each in segments)
    return {**scope, "path": path}
