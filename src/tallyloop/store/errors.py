"""The errors that both engines raise, so that one failure has one wording."""

from collections.abc import Iterator
from contextlib import contextmanager

from tallyloop.core.errors import ConfigError, StateError, StoreDamaged, StoreError, UnknownSession
from tallyloop.core.text import excerpt


class QueryError(StoreError):
    """The SQL given to `Store.read` or `Lease.transact` is wrong, or tried what it may not.

    The store is sound and unchanged. The same query would fail again, so do not retry it.
    """


class StoreNotCreated(Exception):
    """An engine has no tables to read yet. `Store` catches this and reads an empty store."""


class MissingBlob(ValueError):
    """Something stored refers to a file that the store lacks. `reporting_damage` explains it."""

    def __init__(self, digest: str) -> None:
        super().__init__(f"the file {excerpt(digest, 64)} is missing")


def bad_query(store_name: str, cause: str) -> QueryError:
    return QueryError(
        f"A query on the store {store_name} failed ({cause}). Correct its SQL or its parameters."
    )


def no_store(store_name: str) -> StoreError:
    return StoreError(f"There is no store at {store_name}. Check the path or URL.")


def unknown_session(store_name: str, session: str) -> UnknownSession:
    return UnknownSession(
        f"There is no session {session} in the store {store_name}. "
        "`tallyloop sessions` lists those that there are."
    )


def damaged(store_name: str, cause: str) -> StoreDamaged:
    return StoreDamaged(
        f"The store {store_name} is corrupt, or is not a tallyloop store ({cause}). "
        "Restore it from a backup, or choose another."
    )


def unreadable(store_name: str, error: Exception) -> StoreDamaged:
    return damaged(store_name, f"unreadable data: {excerpt(str(error), 200)}")


def lost_file(store_name: str, error: MissingBlob) -> StoreDamaged:
    return StoreDamaged(
        f"The store {store_name} has lost an image or document that a message needs: {error} from "
        "its table `blobs`. Restore it from a backup. `tallyloop audit` says who needs it."
    )


@contextmanager
def reporting_damage(store_name: str) -> Iterator[None]:
    """Raise `StoreDamaged` if the block cannot decode or fold what it has read from a store."""
    try:
        yield
    except ConfigError:  # This is a ValueError too, but it is about the caller's arguments.
        raise
    except MissingBlob as error:
        raise lost_file(store_name, error) from None
    except (ValueError, TypeError, StateError) as error:
        raise unreadable(store_name, error) from None


def disk_full(store_name: str) -> StoreError:
    return StoreError(
        f"The disk that holds the store {store_name} is full. Free some space, then go on."
    )
