"""Reads the environment's network settings: the proxy to use, and the certificates to trust."""

import asyncio
import os
import ssl
import sys
import urllib.request
from functools import cache

from yarl import URL

from tallyloop.core.errors import ErrorKind, ModelError

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def proxy_for(url: URL) -> URL | None:
    """Return the proxy that the environment names for `url`, or `None` to connect directly.

    Raises:
        ModelError: The proxy's address is not an HTTP one.
    """
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    if "://" not in address:
        address = f"http://{address}"
    try:
        proxy = URL(address)
        if proxy.scheme in ("http", "https"):
            return proxy
    except ValueError:
        pass
    raise _misconfigured(
        "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is no http or https URL."
    )


async def tls_for(url: URL, ca_file: str | None) -> ssl.SSLContext | bool:
    """Return aiohttp's `ssl` argument for `url`, which says what certificates to trust.

    They are those of the user's CA file, or else those in the operating system's trust store.

    Args:
        url: The address that will be requested.
        ca_file: The user's file or folder of certificates, which overrides the environment.

    Raises:
        ModelError: The certificates cannot be read.
    """
    if url.scheme != "https":
        return True
    for path in (ca_file, *map(os.environ.get, _CA_VARIABLES)):
        if path:
            return await asyncio.to_thread(_context_trusting, path)
    return await asyncio.to_thread(_system_context)


@cache
def _system_context() -> ssl.SSLContext:
    """Return a context that trusts what the operating system does.

    OpenSSL's own roots will not do. They are empty in python.org's build for macOS, and they lack
    the certificates that a company installs on its machines.
    """
    if sys.platform not in ("darwin", "win32"):
        # Here OpenSSL's roots are the system's, if it has any. truststore would use the same ones,
        # but it reads them again for each connection, which blocks the event loop for 20 ms.
        context = ssl.create_default_context()
        if context.cert_store_stats()["x509_ca"]:
            return context
    import truststore  # It loads system libraries, which a program without HTTPS never needs.

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@cache
def _context_trusting(ca_file: str) -> ssl.SSLContext:
    """Return a context that trusts a file or a folder of certificates.

    This is cached because only requests with the same context can share a connection.
    """
    try:
        if os.path.isdir(ca_file):
            return ssl.create_default_context(capath=ca_file)
        return ssl.create_default_context(cafile=ca_file, capath=os.environ.get("SSL_CERT_DIR"))
    except OSError as error:
        raise _misconfigured(f"The CA file {ca_file} cannot be read as PEM ({error}).") from None


def _misconfigured(problem: str) -> ModelError:
    return ModelError(
        f"{problem} Correct it, or unset it.", ErrorKind.BAD_REQUEST, turned_away=True
    )
