"""Decides who may read the dashboard or post to it, and what a browser may do with its pages.

The pages show every prompt and tool result in the store. Without a token they are therefore served
only on loopback, and only to requests that name a loopback host. With a token, each request must
present it as a bearer token, or carry the cookie that the sign-in form sets.

Neither of those stops another site's page from posting a form, since the browser adds the right
host and, for another port of the same host, the cookie. So a post must also come from our origin.
"""

import hashlib
import hmac
import re

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tallyloop.frontend import is_loopback
from tallyloop.web.rendering import error_page

ALLOWS_DECISIONS = web.AppKey("allows_decisions", bool)
MAX_FORM_BYTES = 16 * 1024 * 1024

_SECURITY_HEADERS = {
    # Inline styles are allowed because Plotly writes them. Nothing may be fetched from elsewhere.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under "no-referrer", a browser would hide the origin of our own forms from us too.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "X-Frame-Options": "DENY",
}


def middleware(token: str | None) -> Middleware:
    """Return the middleware that turns away the requests that may not read the dashboard."""
    if token is None:
        return _require_local_host
    return _require_token(_digest(token))


async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    """Add each of the security headers that the response has not set for itself."""
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)


@web.middleware
async def guard_posts(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Let a post reach its handler only if decisions are allowed, and only from our own pages."""
    if request.method != "POST" or request.match_info.http_exception:
        return await handler(request)
    if not request.app[ALLOWS_DECISIONS]:
        advice = "Nothing was decided. Start it with --allow-decisions, or use the command."
        return error_page(403, "This dashboard is read-only", advice)
    if not _is_from_own_origin(request):
        advice = (
            "Nothing was decided. Open the session in the dashboard, and decide there. If you did, "
            "have the proxy in front of it pass on the Host header, or set X-Forwarded-Host."
        )
        return error_page(403, "That came from another site's page", advice)
    return await handler(request)


def _is_from_own_origin(request: web.Request) -> bool:
    """Say whether a post is from our own page, by headers that only a browser can set."""
    # A browser sends this one to HTTPS and localhost. It holds whatever a proxy does to the host.
    site = request.headers.get("Sec-Fetch-Site", "none")
    if site != "none":
        return site == "same-origin"
    origin = request.headers.get("Origin")
    if origin is None:  # A browser names the origin of every post, so this is a script's.
        return True
    # The scheme is not compared, since behind a TLS proxy ours is not the browser's.
    own_hosts = (request.host, request.headers.get("X-Forwarded-Host"))
    return "://" in origin and origin.partition("://")[2] in own_hosts


@web.middleware
async def _require_local_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Stop DNS rebinding, in which another site points its own name at 127.0.0.1.

    A browser would let that site's scripts read the pages. But it still sends the site's name in
    the Host header, which gives the request away.
    """
    host_without_port = re.sub(r":\d*$", "", request.headers.get("Host", ""))
    if is_loopback(host_without_port.strip("[]")):
        return await handler(request)
    raise web.HTTPMisdirectedRequest(
        text="This dashboard answers only as localhost or 127.0.0.1. "
        "To reach it by another name, start it with TALLYLOOP_UI_TOKEN set."
    )


def _require_token(expected_digest: str) -> Middleware:
    """Return a middleware that admits only the token with this digest, or the digest's cookie."""
    # Browsers share cookies between ports, so dashboards with different tokens use different names.
    cookie_name = f"tallyloop-{_digest(expected_digest)[:4]}"

    def matches(digest: str) -> bool:
        # compare_digest raises for text that is not ASCII, which a cookie may be.
        return digest.isascii() and hmac.compare_digest(digest, expected_digest)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        submitted = await _submitted_token(request)
        if isinstance(submitted, str) and matches(_digest(submitted.strip())):
            # Exactly one slash leads, since a browser would take //name for another host.
            same_page = "/" + str(request.rel_url).lstrip("/\\")
            response = web.Response(status=303, headers={"Location": same_page})
            response.set_cookie(cookie_name, expected_digest, httponly=True, samesite="Lax")
            return response

        is_static = request.path.startswith("/static/")  # The sign-in form needs these files.
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if is_static or matches(_digest(bearer)) or matches(request.cookies.get(cookie_name, "")):
            return await handler(request)

        text = "Enter the value of TALLYLOOP_UI_TOKEN that the dashboard was started with."
        if submitted is not None:
            text = f"That is not the token. {text}"
        response = error_page(401, "This dashboard needs its token", text, sign_in=True)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    return check


async def _submitted_token(request: web.Request) -> object:
    """Return the sign-in form's field, which need not be text, or None if there is none."""
    if request.method != "POST":
        return None
    try:
        form = await request.post()
    except (ValueError, LookupError):  # The body is not a form.
        return None
    return form.get("token")


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="backslashreplace")).hexdigest()
