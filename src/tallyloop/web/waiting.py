"""What a session waits for, as templates/waiting.html shows it."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from aiohttp import web

from tallyloop import Pending, Store, StoredDecision, Wait, reports
from tallyloop.frontend import encode_json
from tallyloop.web.access import ALLOWS_DECISIONS
from tallyloop.web.arguments import Argument, editable_text, rows_of
from tallyloop.web.blocks import Block
from tallyloop.web.commands import Commands
from tallyloop.web.continuation import Continuation, find_owner, read_continuation
from tallyloop.web.pages import Site
from tallyloop.web.transcript import ResultLocation, Transcript

DECIDER_COOKIE = "tallyloop-decider"
# A larger call is shown, and decided, only on a page of its own.
_MAX_INLINE_BYTES = 100_000
# A form carries the arguments back to the server, which reads no more than `MAX_FORM_BYTES`.
_MAX_EDITABLE_BYTES = 1_000_000


class WaitingCall:
    """One call that waits.

    Args:
        pending: The call, and what it waits for.
        earlier_decisions: How many decisions have been made on it before.

    Attributes:
        size: The size of its arguments and metadata, roughly, in bytes.
        version: Names this very wait. It differs once the call has been decided and waits again,
            or waits for something else or with other arguments. A form sends it back.
    """

    def __init__(self, pending: Pending, earlier_decisions: int) -> None:
        self.pending = pending
        encoded = encode_json([pending.call, pending.wait, pending.metadata, earlier_decisions])
        self.size = len(encoded)
        self.version = hashlib.sha256(encoded).hexdigest()[:32]

    @property
    def fits_in_session_page(self) -> bool:
        return self.size <= _MAX_INLINE_BYTES

    @property
    def arguments(self) -> list[Argument]:
        return rows_of(self.pending.call.arguments or {})

    @property
    def metadata(self) -> list[Argument]:
        return rows_of(self.pending.metadata or {})

    @property
    def editable_text(self) -> str | None:
        """The arguments as the form offers them for editing, or None if they are too large."""
        if self.size > _MAX_EDITABLE_BYTES:
            return None
        return editable_text(self.pending.call.arguments or {})


def waiting_calls(
    pending: Iterable[Pending], decisions: Sequence[StoredDecision]
) -> list[WaitingCall]:
    """Give each call its version.

    Read `decisions` first. If a decision comes between the two reads, the version is then one that
    is refused, and never one that stands for a later wait.
    """
    counts = Counter(decision.call.id for decision in decisions)
    return [WaitingCall(each, counts[each.id]) for each in pending]


@dataclass(frozen=True)
class UnfinishedRun:
    """A run that needs a decision, or somebody to go on with it.

    Attributes:
        session: The id of the session that is decided on and resumed. It is never a sub-agent's.
        calls: The calls that wait, in it or in its sub-agents.
        continuation: Who goes on with it.
        is_held: Whether a live process has the session open.
        is_paused: Whether nothing can run until there is a decision.
        decided: The last decision, if no process has gone on with the run since.
        undelivered: The ids of sub-agents' calls that have been decided. A sub-agent's own journal
            has them as waiting until it is resumed.
    """

    session: str
    calls: list[WaitingCall]
    continuation: Continuation
    is_held: bool
    is_paused: bool
    decided: StoredDecision | None
    undelivered: set[str]


async def read_run(store: Store, session: str) -> UnfinishedRun | None:
    """Read the run of a session that owns it, or return None if that needs nobody."""
    heading = (await reports.session_headings(store, [session]))[session]
    if heading.status != "interrupted" and not await store.pending(session):
        return None
    decisions = await store.decisions(session)
    state = await store.state(session)
    is_held = await store.read(lambda db: store.is_held(db, session))
    is_paused = state.phase == "paused"
    decided = None
    if decisions and heading.ending.awaits_resume:
        decided = decisions[-1]
    calls = waiting_calls(state.pending, decisions)
    continuation = await read_continuation(store, session, state)
    undelivered = {each.call for slot in state.unsettled for each in slot.decisions}
    return UnfinishedRun(session, calls, continuation, is_held, is_paused, decided, undelivered)


@dataclass(frozen=True)
class Controls:
    """The ways to decide that a page offers.

    Attributes:
        commands: Writes the commands.
        has_forms: Whether the dashboard takes decisions itself.
        decider: The name that this browser last decided under.
    """

    commands: Commands
    has_forms: bool
    decider: str

    @classmethod
    def of(cls, store: Store, request: web.Request) -> "Controls":
        decider = unquote(request.cookies.get(DECIDER_COOKIE, ""))
        return cls(Commands(store), request.app[ALLOWS_DECISIONS], decider)


@dataclass(frozen=True)
class Waiting:
    """All that a session's page says of this.

    Attributes:
        session: The id of the page's session.
        controls: The ways to decide.
        unknown: The results, in it or its sub-agents, of calls whose outcome nobody saw.
        paused_children: The sessions that its tools opened with `Session(parent=...)` and that wait
            for a decision, which is made on their own pages.
        is_given_up: Whether it is an unfinished sub-agent that its parent no longer waits for.
        run: The run that it is part of, if that needs somebody.
        calls: Those of the run's waiting calls that are in this session or under it.
    """

    session: str
    controls: Controls
    unknown: list[ResultLocation]
    paused_children: list[str]
    is_given_up: bool = False
    run: UnfinishedRun | None = None
    calls: list[WaitingCall] = field(default_factory=list)

    def status_of(self, block: Block) -> str:
        """Return a block's status, allowing for a decision that its sub-agent has yet to get."""
        is_decided = self.run is not None and block.call_id in self.run.undelivered
        return "decided" if is_decided and block.status in tuple(Wait) else block.status


async def read_waiting(site: Site, request: web.Request, family: Sequence[Transcript]) -> Waiting:
    """Read what a session waits for. `family` is its transcript, and then its sub-agents'."""
    session, state = family[0].session, family[0].state
    unknown = [outcome for member in family for outcome in member.unknown_outcomes()]
    waiting = Waiting(session, Controls.of(site.store, request), unknown, _paused_children(family))
    if state.idle:
        return waiting
    owner = await find_owner(site.store, session)
    if owner.has_given_up:
        return replace(waiting, is_given_up=True)
    run = await read_run(site.store, owner.session)
    if run is None:
        return waiting
    calls = run.calls
    if run.session != session:
        own_ids = {pending.id for pending in state.pending}
        calls = [call for call in calls if call.pending.id in own_ids]
    return replace(waiting, run=run, calls=calls)


def _paused_children(family: Sequence[Transcript]) -> list[str]:
    """Return the child sessions that wait, but for sub-agents, whose ids are tool calls' ids."""
    paused = [child.session for child in family[1:] if child.state.pending]
    if not paused:
        return []
    call_ids = {
        item.tool_call.id
        for member in family
        for item in member.timeline.items
        if isinstance(item, reports.MessageItem) and item.tool_call
    }
    return [session for session in paused if session not in call_ids]
