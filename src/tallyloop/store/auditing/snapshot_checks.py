"""Checks, for `audit`, that a session's snapshot is the state that its journal folds to."""

from collections.abc import Iterator, Sequence

from tallyloop.core.fold import fold
from tallyloop.core.records import Entry
from tallyloop.core.state import AgentState
from tallyloop.store.auditing.checks import Damage, Finding
from tallyloop.store.caches import snapshots
from tallyloop.store.caches.snapshots import Unusable
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sql import Transaction

_ADVICE = "Nothing is lost: `DELETE FROM snapshots` is safe, and has them all made again."


def read_snapshot(
    db: Transaction, session: str, key: int, loaded: LoadedBlobs
) -> AgentState | Unusable | None:
    """Return the state in a session's snapshot, or what is wrong with it, or `None` for none."""
    try:
        return snapshots.read_whole(db, session, key, loaded)
    except Unusable as fault:
        return fault


def check_snapshot(
    session: str, entries: Sequence[Entry], snapshot: AgentState | Unusable
) -> Iterator[Finding]:
    """Compare a snapshot with a whole and sound journal. No finding quotes what was said."""
    if isinstance(snapshot, Unusable):
        problem = f"The snapshot cannot be used, because {snapshot}. {_ADVICE}"
        yield Finding(Damage.SNAPSHOT, problem, session)
    elif snapshot != fold(entries[: snapshot.seq]):
        problem = f"The snapshot differs from the fold of the journal up to here. {_ADVICE}"
        yield Finding(Damage.SNAPSHOT, problem, session, record=snapshot.seq)
