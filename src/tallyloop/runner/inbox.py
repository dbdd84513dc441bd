"""`Inbox`: submitting inputs to a session, and watching what becomes of them, with no lease."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tallyloop.core.errors import (
    ForeignSession,
    InboxFull,
    InputError,
    SessionBusy,
    StateError,
)
from tallyloop.core.messages import Message, ToolSpec, UserMessage
from tallyloop.core.text import require_name
from tallyloop.frontend import checked_input, new_id, read_documents
from tallyloop.runner.queries import InboxQueries, encode_route
from tallyloop.runner.submission import Route, Submission
from tallyloop.store import sessions
from tallyloop.store.inbox import admission, lifecycle, tenants
from tallyloop.store.inbox.admission import Guard, IfBusy, NewInput
from tallyloop.store.indexing.filters import checked_labels
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Store, engine_of, read_internal

T = TypeVar("T")


class Inbox:
    """The inputs that were submitted to one session. It works while another process holds that.

    A submission is open while it is queued, running or paused. An inbox runs nothing: a `Driver`
    does. Every method raises `StoreError` if the store cannot be reached.

    Example:
        inbox = Inbox(store, "ticket-7")
        submission, _ = await inbox.add("Hello", "message-1", Route("support", "", ""))
        print((await inbox.get(submission.id)).status)

    Args:
        store: The session's store, from `open_store`.
        session: The session's id.

    Raises:
        ConfigError: The id is not short, printable text.
    """

    def __init__(self, store: Store, session: str) -> None:
        require_name("A session id", session)
        self._store = store
        self._engine = engine_of(store)
        self._session = session
        self._queries = InboxQueries(store, session)

    async def add(
        self,
        prompt: UserMessage | str,
        key: str | None,
        route: Route,
        *,
        labels: Mapping[str, str] | None = None,
        if_busy: IfBusy = "queue",
        replaces: str | None = None,
        earlier: Sequence[Message] = (),
        client_tools: Sequence[ToolSpec] = (),
        guard: Guard | None = None,
    ) -> tuple[Submission, bool]:
        """Store an input to run after the earlier ones, creating the session if it is new.

        `Scheduler.submit` describes the keywords, and the errors that they may cause.

        Args:
            prompt: The input.
            key: Makes the call safe to repeat. If the session has seen this key, nothing is added,
                and the earlier submission is returned. If that is open, it takes the new route.
            route: Where the input is being sent.

        Returns:
            The submission, and whether it is new and has no open one ahead of it. If so, no
            driver is bound to notice it, and the caller should start one.

        Raises:
            DocumentError: The prompt has a document that cannot be read.
            InputError: The prompt is empty or too large, the key was used for a different prompt,
                or the session is a sub-agent's.
            ConfigError: The key is not short, printable text, or the route is not a `Route` of
                text whose queue is such a name.
        """
        id = new_id()
        stored_route = encode_route(route)
        new = NewInput(
            id=id,
            key=id if key is None else key,
            message=checked_input(prompt),
            queue=route.queue,
            route=stored_route,
            labels=checked_labels(labels),
            if_busy=if_busy,
            replaces=replaces,
            earlier=tuple(earlier),
            client_tools=tuple(client_tools),
            guard=guard,
        )
        admission.check(new)
        # An input that is refused or repeated must not take up a PDF parser.
        if new.message.documents and await self._is_new_input(new):
            await read_documents(new.message)

        def write(db: Transaction) -> tuple[Submission, bool]:
            stored_id = admission.add(db, self._engine, self._session, new)
            is_first = self._queries.first_open_id(db) == id
            return self._queries.get(db, stored_id), is_first

        added = await self._engine.write(self._session, write)
        if if_busy == "interrupt":
            self._engine.observers.tell_inbox_changed(self._session)
        return added

    async def get(self, id: str) -> Submission:
        """Return a submission as it now stands.

        Args:
            id: The submission's id.

        Raises:
            UnknownSubmission: The store has no such submission.
            ConfigError: The id is not short, printable text.
        """
        require_name("A submission's id", id)
        return await self._read(lambda db: self._queries.get(db, id))

    async def all(self) -> list[Submission]:
        """Return all of the session's submissions, oldest first.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await self._read(self._queries.all)

    async def first_open(self) -> Submission:
        """Return the oldest open submission, which is the one that runs now or next.

        Raises:
            UnknownSession: The store has no such session.
            StateError: The session has no open submission.
        """
        id = await self._read(self._queries.first_open_id)
        if id is None:
            raise StateError(f"Session {self._session} has no submission that waits or runs.")
        return await self.get(id)

    async def route(self) -> Route | None:
        """Return the route of the newest submission, or `None` if the session has had none."""
        return await self._read(self._queries.last_route)

    async def labels(self) -> dict[str, str]:
        """Return the session's labels, with those of inputs that have yet to run.

        Raises:
            UnknownSession: The store has no such session.
        """

        def query(db: Transaction) -> dict[str, str]:
            key = self._queries.session_key(db)
            return tenants.session_labels(db, self._store.name, self._session, key)

        return await self._read(query)

    async def has_work(self) -> bool:
        """Return whether a driver would find an input to run or a cancellation to carry out."""
        return await self._read(self._queries.needs_driver)

    async def is_cancelled(self, id: str) -> bool:
        """Return whether a running or paused submission has been asked to stop, and has not yet.

        Args:
            id: The submission's id.

        Raises:
            ConfigError: The id is not short, printable text.
        """
        require_name("A submission's id", id)
        return await self._read(lambda db: self._queries.is_cancelled(db, id))

    async def is_held(self) -> bool:
        """Return whether a live process holds the session's lease."""
        return await self._read(lambda db: self._store.is_held(db, self._session))

    async def cancel(self, key: str | None = None) -> list[Submission]:
        """Cancel open submissions. Queued ones end at once, and a driver ends one that has begun.

        Args:
            key: Cancels only the submission with this key. The default is every open one.

        Returns:
            The submissions that were open, as they now stand.

        Raises:
            UnknownSession: The store has no such session.
            StateError: The session has no submission with the key.
        """
        if key is not None:
            await self._require_key(key)

        def write(db: Transaction, session_key: int) -> list[Submission]:
            return [self._queries.get(db, id) for id in lifecycle.cancel(db, session_key, key)]

        cancelled = await self._write(write)
        self._engine.observers.tell_inbox_changed(self._session)
        return cancelled

    async def requeue(self, key: str | None = None) -> Submission:
        """Queue the last run again if it failed, was cancelled or reached a limit.

        Later submissions that failed to start are queued again too. Nothing changes if a
        submission is open already, and one that a hook has blocked is never queued again.

        Args:
            key: Queues only the submission with this key. That is the way to retry one that failed
                to start, after later ones have run.

        Returns:
            The submission that runs next, or if there is nothing to do, the last that ran.

        Raises:
            UnknownSession: The store has no such session.
            StateError: Nothing was ever submitted to it, or nothing with the key.
        """
        if key is not None:
            await self._require_key(key)

        def write(db: Transaction, session_key: int) -> Submission:
            id = lifecycle.requeue(db, session_key, key)
            if id is None:
                raise StateError(f"Nothing was submitted to session {self._session}.")
            return self._queries.get(db, id)

        return await self._write(write)

    async def _is_new_input(self, new: NewInput) -> bool:
        def query(db: Transaction) -> bool | InputError | InboxFull | ForeignSession | SessionBusy:
            try:
                return admission.is_new_input(db, self._engine, self._session, new)
            except (InputError, InboxFull, ForeignSession, SessionBusy) as refusal:
                return refusal  # If a read raised it, it would be taken for damage to the store.

        answer = await self._read(query)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _write(self, work: Callable[[Transaction, int], T]) -> T:
        def locked(db: Transaction) -> T:
            sessions.lock(db, self._session)
            return work(db, self._queries.session_key(db))

        await self._require_session()  # Reading first means that a mistyped path creates nothing.
        return await self._engine.write(self._session, locked)

    async def _read(self, query: Callable[[Transaction], T]) -> T:
        return await read_internal(self._store, query, self._session)

    async def _require_session(self) -> None:
        await self._read(self._queries.session_key)

    async def _require_key(self, key: str) -> None:
        require_name("A key", key)
        await self._require_session()
        if not await self._read(lambda db: self._queries.has_key(db, key)):
            raise StateError(f"Session {self._session} has no submission with the key {key}.")
