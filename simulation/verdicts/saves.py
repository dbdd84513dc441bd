"""Who may write to a session, and what may be announced before it is on the disk."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from simulation.application.content import SECRET
from simulation.machine.disk import Written
from simulation.witness import Violation
from simulation.world import World
from tallyloop import CallRecorded, Event, Pending, RunOutcome, ToolFinished, TurnFinished, records

if TYPE_CHECKING:
    from simulation.machine.process import Process


def of_write(
    world: World,
    writer: "Process",
    leases_before: dict[str, tuple[str, str]],
    written: list[Written],
) -> Iterator[Violation]:
    """Judge a transaction that has just committed."""
    for session, root, holder, entry in written:
        record = entry.record
        if holder != writer.name:
            yield Violation("E6", root, f"{writer.name} wrote to {session}, held by {holder}.")
        if world.plan.hooks and SECRET in repr(record):
            yield Violation("H2", root, f"The secret was stored in {session}#{entry.seq}.")
        if type(record) is records.Cut and record.tokens_after > record.tokens_before:
            yield Violation("C6", root, f"The cut {session}#{entry.seq} makes a message longer.")
    leases = world.leases()
    for session, (holder, lease) in leases_before.items():
        process = world.processes[holder]
        is_in_use = lease in process.engine.leases and not process.is_dead
        has_ended = leases.get(session) != (holder, lease)
        is_stored = session in world.witness.latest  # A holder may delete an empty session.
        if has_ended and is_in_use and is_stored and world.unless_expired(holder, lease):
            yield Violation("E6", None, f"{writer.name} took {session} from the live {holder}.")


def of_event(world: World, event: Event) -> Iterator[Violation]:
    """Judge an event that a sink has just been given."""
    witness, session = world.witness, event.context.session_id
    root = event.context.root_session_id or session
    if type(event) is ToolFinished:
        saved = witness.records_of(event.call.id, records.ToolSettled)
        if event.result not in [record.result for record in saved]:
            yield Violation("E1", root, f"The result of {event.call.id} was announced unsaved.")
    elif type(event) is CallRecorded:
        if event.row.id not in witness.closed:
            yield Violation("E1", root, f"The end of call {event.row.id} was announced unsaved.")
    elif type(event) is TurnFinished and event.outcome:
        yield from of_outcome(world, session, event.outcome)


def of_outcome(world: World, session: str, outcome: RunOutcome) -> Iterator[Violation]:
    """Judge an outcome that a sink or a client has just been given."""
    for saved in reversed(world.witness.saved):
        stored = saved.state.outcome if saved.session == session else None
        if stored and _gist(stored) == _gist(outcome):
            return
    yield Violation("E1", session, f"The outcome {outcome.text!r} was announced unsaved.")


def _gist(outcome: RunOutcome) -> tuple:
    """Return what tells an outcome from the others of its session, even if it has no text."""
    return outcome.stop, outcome.text, outcome.totals.calls, [each.id for each in outcome.pending]


def of_decision(world: World, session: str, pending: Pending) -> Iterator[Violation]:
    """Judge a decision that has just been acknowledged."""
    kinds = {type(saved.record) for saved in world.witness.of_call[pending.id]}
    if not kinds & {records.Decided, records.ToolSettled}:
        yield Violation("H1", session, f"The decision on {pending.id} was acknowledged unsaved.")


def of_erasure(world: World, session: str) -> Iterator[Violation]:
    """Judge the tables once a session has been forgotten. Each of its prompts has its name."""
    for table in ("journal", "snapshots", "submissions", "blob_references"):
        query = f"SELECT 1 FROM {table} t JOIN sessions s ON s.key = t.session WHERE root = ?"
        if world.disk.rows(query, session):
            yield Violation("L3", session, f"It still has rows in `{table}`.")
    if session not in world.witness.copied:
        for (table,) in world.disk.rows("SELECT name FROM sqlite_master WHERE type = 'table'"):
            if f" of {session}. " in repr(world.disk.rows(f"SELECT * FROM {table}")):
                yield Violation("L3", session, f"Its text is still in `{table}`.")
