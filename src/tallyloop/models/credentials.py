"""Credentials that expire, and how one refresh serves every session that is waiting for it."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import NamedTuple, TypeAlias

from yarl import URL

from tallyloop import _fork
from tallyloop.core.errors import ErrorKind, ModelError

# A credential is refreshed this long before it expires. Managed identities on Azure and Google
# Cloud hand out the same token until about five minutes before that.
REFRESH_MARGIN = 240.0
_MAX_WAIT_SECONDS = 30.0
# A call that has a valid credential waits only this long for the next. The refresh goes on.
_WAIT_WHILE_VALID = 5.0
# One with no stated expiry is fetched for each call, and again if that call then queues this long.
_UNDATED_SECONDS = 30.0
# The seconds to wait before each new attempt at a refresh that could not reach its server.
_RETRY_DELAYS = (0.25, 1.0)
# These classes mean that no answer came. They are known by name, so that no library is imported.
_NETWORK_ERRORS = {
    "ClientConnectionError",  # aiohttp
    "ConnectionError",  # Python, botocore and requests
    "HTTPClientError",  # botocore
    "ServiceRequestError",  # azure-core
    "ServiceResponseError",  # azure-core
    "Timeout",  # requests
    "TimeoutError",  # Python and urllib3
    "TransportError",  # google-auth and httpx
    "gaierror",  # Python
}


class Credential:
    """What proves who is sending a request. Its `repr` shows none of it.

    Args:
        headers: The headers that carry it, named in lower case.
        secrets: The texts that must be masked if a server repeats them.
        expires_at: The Unix time at which it expires, if that is known.
        project: The Google Cloud project that it belongs to, if any.
    """

    def __init__(
        self,
        headers: Mapping[str, str],
        secrets: tuple[str, ...],
        expires_at: float | None,
        project: str | None = None,
    ) -> None:
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise Unavailable("The token holds characters that a header cannot carry.")
        self.headers = headers
        self.secrets = secrets
        self.expires_at = expires_at
        self.project = project
        self.usable_until = time.time() + _UNDATED_SECONDS if expires_at is None else expires_at

    async def authorize(self, url: URL, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        """Return the `headers` of a request, with those added that authorize it."""
        return {**headers, **self.headers}

    def lasts(self, seconds: float) -> bool:
        """Say whether it is known to be valid for this much longer."""
        return self.expires_at is not None and time.time() + seconds < self.expires_at


class Unavailable(Exception):
    """A source has no credential to give. The message says why, and has no secret in it."""


class _Failure(NamedTuple):
    """Each waiter makes its own error from this, since the loop changes the errors it is given."""

    message: str
    kind: ErrorKind = ErrorKind.AUTH


# `None` means that the event loop on which the refresh ran has ended, so another must take over.
_Outcome: TypeAlias = Credential | _Failure | None


class _Refresh:
    """One attempt to fetch a credential, which tasks on any event loop may wait for."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        self.task: asyncio.Future[object] | None = None
        self.outcome: Future[_Outcome] = Future()
        self.outcome.set_running_or_notify_cancel()  # Now no waiter's cancellation reaches it.

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


class CredentialSource:
    """Keeps one credential fresh. Models, sessions, threads and event loops may all share it.

    A subclass says how to fetch one.

    Attributes:
        name: What it fetches from, for use in a sentence.
        advice: The step to take if that fails, or if the server rejects what it gave.
        is_async: Whether `fetch` returns an awaitable at once, and so needs no thread.
    """

    name: str
    advice: str
    is_async = False

    def __init__(self) -> None:
        self._credential: Credential | None = None
        self._refresh: _Refresh | None = None
        self._lock = threading.Lock()
        _fork.in_child(self, CredentialSource._reset_in_child)

    def fetch(self) -> object:
        """Return what `read` takes, or an awaitable of that. This runs in a thread of its own."""
        raise NotImplementedError

    def read(self, fetched: object) -> Credential:
        """Return the credential in what was fetched."""
        assert isinstance(fetched, Credential)
        return fetched

    def reset(self) -> None:
        """Drop whatever `fetch` keeps between calls, because it may be stale or stuck."""

    @property
    def secrets(self) -> tuple[str, ...]:
        """The secrets of the latest credential."""
        credential = self._credential
        return credential.secrets if credential else ()

    async def fresh(self, timeout: float) -> Credential:
        """Return a credential for a new call, which is fetched unless the last has long to live.

        Raises:
            ModelError: None could be had within `timeout` seconds, or within 30.
        """
        credential = self._credential
        if credential and credential.lasts(REFRESH_MARGIN):
            return credential
        if credential and credential.lasts(0):
            with suppress(ModelError, TimeoutError):
                async with asyncio.timeout(_WAIT_WHILE_VALID):
                    return await self._refreshed(credential, timeout)
            if credential is self._credential and credential.lasts(0):
                return credential  # The next call tries again.
        return await self._refreshed(credential, timeout)

    async def current(self, timeout: float) -> Credential:
        """Return the credential that `fresh` gave, or a new one if that can no longer be used."""
        credential = self._credential
        if credential and time.time() < credential.usable_until:
            return credential
        return await self._refreshed(credential, timeout)

    def discard(self, rejected: Credential) -> None:
        """Stop using a credential that a server has rejected, unless it was replaced already."""
        with self._lock:
            if self._credential is rejected:
                self._credential = None
                self.reset()

    async def _refreshed(self, stale: Credential | None, timeout: float) -> Credential:
        outcome: _Outcome = None
        # A call that has a valid credential is not held up by retries.
        delays = [] if stale and stale.lasts(0) else list(_RETRY_DELAYS)
        while outcome is None:
            with self._lock:
                if self._credential is not None and self._credential is not stale:
                    return self._credential  # Another thread has just fetched it.
                refresh = self._refresh
                if refresh is None or refresh.seconds_left <= 0:
                    refresh = self._start(min(timeout, _MAX_WAIT_SECONDS))
            try:
                async with asyncio.timeout(refresh.seconds_left):
                    outcome = await asyncio.wrap_future(refresh.outcome)
            except TimeoutError:
                outcome = self._too_slow(refresh)
            is_transient = isinstance(outcome, _Failure) and outcome.kind is ErrorKind.TRANSIENT
            if is_transient and delays and refresh.seconds_left > 2 * delays[0]:
                delay = delays.pop(0)
                timeout = refresh.seconds_left - delay  # All the attempts share one deadline.
                outcome = None
                await asyncio.sleep(delay)
        if isinstance(outcome, _Failure):
            raise ModelError(f"{outcome.message} {self.advice}", outcome.kind, turned_away=True)
        return outcome

    def _start(self, seconds: float) -> _Refresh:
        if self._refresh is not None:
            self.reset()
        refresh = _Refresh(seconds)
        loop = asyncio.get_running_loop()
        if self.is_async:
            self._await_on_this_loop(refresh, self._fetch_async())
        else:
            # A fetch that hangs must neither fill the loop's executor nor keep the process alive.
            threading.Thread(
                target=self._fetch_in_thread,
                args=(refresh, loop),
                name="tallyloop-credentials",
                daemon=True,
            ).start()
        self._refresh = refresh
        return refresh

    async def _fetch_async(self) -> object:
        awaitable = self.fetch()
        assert inspect.isawaitable(awaitable)
        return await awaitable

    def _fetch_in_thread(self, refresh: _Refresh, loop: asyncio.AbstractEventLoop) -> None:
        try:
            fetched = self.fetch()
        except BaseException as error:
            self._finish(refresh, self._failure(error))
            return
        if not inspect.isawaitable(fetched):
            self._finish(refresh, self._outcome_of(fetched))
            return
        try:
            loop.call_soon_threadsafe(self._await_on_this_loop, refresh, fetched)
        except RuntimeError:  # The loop has been closed.
            if inspect.iscoroutine(fetched):
                fetched.close()
            self._finish(refresh, None)

    def _await_on_this_loop(self, refresh: _Refresh, awaitable: Awaitable[object]) -> None:
        """Finish a refresh with the result of `awaitable`, in a task of the running loop.

        The task serves every waiter, so it gets the context variables of none of them.
        """
        task = refresh.task = Context().run(asyncio.ensure_future, awaitable)
        timer = asyncio.get_running_loop().call_later(refresh.seconds_left, task.cancel)

        def finish(_: object) -> None:
            timer.cancel()
            if not task.cancelled():
                error = task.exception()
                outcome = self._failure(error) if error else self._outcome_of(task.result())
                self._finish(refresh, outcome)
            elif refresh.seconds_left <= 0:
                self._finish(refresh, self._too_slow(refresh))
            elif isinstance(task, asyncio.Task) and task.cancelling():
                self._finish(refresh, None)
            else:  # The function raised this itself, and would do so again.
                self._finish(refresh, self._failure(asyncio.CancelledError()))

        task.add_done_callback(finish)

    def _outcome_of(self, fetched: object) -> _Outcome:
        try:
            return self.read(fetched)
        except Exception as error:
            return self._failure(error)

    def _finish(self, refresh: _Refresh, outcome: _Outcome) -> None:
        with self._lock:
            if self._refresh is refresh:
                self._refresh = None
                if isinstance(outcome, Credential):
                    self._credential = outcome
        refresh.outcome.set_result(outcome)

    def _failure(self, error: BaseException) -> _Failure:
        """Describe a failed fetch, without a library's message, which may quote a secret."""
        if isinstance(error, Unavailable):
            return _Failure(str(error))
        message = f"No credential came from {self.name} ({type(error).__name__})."
        if _is_network_failure(error):
            return _Failure(f"{message} Its server could not be reached.", ErrorKind.TRANSIENT)
        return _Failure(message)

    def _too_slow(self, refresh: _Refresh) -> _Failure:
        message = f"No credential came from {self.name} in {refresh.seconds:g} s."
        return _Failure(message, ErrorKind.TRANSIENT)

    def _reset_in_child(self) -> None:
        """In a forked child, keep the credential but forget the parent's refresh."""
        self._lock = threading.Lock()
        if self._refresh is not None:
            _fork.never_collect(self._refresh)
        self._refresh = None
        self.reset()


def _is_network_failure(error: BaseException | None) -> bool:
    """Say whether this exception, or one that led to it, is a failure to reach a server."""
    seen = set()
    while error is not None and id(error) not in seen:
        if any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
