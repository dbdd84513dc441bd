"""`Reader`: one client's way through the events of a session and its sub-agents.

The store is the only source of saved events, so a reader can start anywhere and fall behind by any
amount. While it keeps up with a run in its own process, it is handed each commit's entries, which
spares it the reading. If too many wait, it drops them and reads the store instead.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.errors import StoreDamaged, StoreError, UnknownSession
from tallyloop.core.state import UNFINISHED_PHASES, AgentState, Phase, Slot
from tallyloop.core.text import require_name
from tallyloop.feed import cursor, queries
from tallyloop.feed import events as e
from tallyloop.feed.cursor import Place
from tallyloop.feed.hub import Hub, hub_of
from tallyloop.feed.live import LiveRun, delta_of, end_of_joinable
from tallyloop.feed.narrator import Narrator
from tallyloop.feed.queries import EndedSubmission, Page, SessionTip
from tallyloop.feed.waiters import PacedWaiter
from tallyloop.store.errors import reporting_damage
from tallyloop.store.observers import Observer
from tallyloop.store.store import Store, engine_of, read_internal

Batches = AsyncGenerator[list[e.Event], None]

_MOST_HANDED_ENTRIES = 64
_OUTAGE_RETRY_SECONDS = 1.0
# After one of these, a sub-agent's journal may have grown without this process hearing of it.
_NEEDS_STORE = (r.Interrupted, r.Delegated)


class _Track:
    """A reader's place in one journal.

    Attributes:
        session: The session's id.
        subagent: The same for a sub-agent's, and otherwise "".
        seq: As in `Place`, and so are `events` and `pieces`.
        head: The id of entry `seq`, once it is known.
        narrator: It has been told all of the latest run up to `seq`. Until that is needed, it is
            `None`.
        children: The sub-agents of its calls that have no result yet, by their ids.
    """

    def __init__(self, session: str, subagent: str, place: Place) -> None:
        self.session = session
        self.subagent = subagent
        self.seq, self.events, self.pieces = place
        self.head: str | None = None
        self.narrator = None if place.seq else Narrator(subagent)
        self.children: dict[str, _Track] = {}

    @property
    def state(self) -> AgentState:
        return AgentState() if self.narrator is None else self.narrator.state

    @property
    def place(self) -> str:
        return cursor.place_text(self.seq, self.events, self.pieces)

    def family(self) -> list["_Track"]:
        """Return this track, and then those of all the sub-agents under it."""
        return [self, *(each for child in self.children.values() for each in child.family())]

    def can_tell(self, entry: r.Entry) -> bool:
        """Say whether there is a narrator for the next entry, and make one if that starts a turn.

        A new turn's events depend on no earlier entry, so none needs to be read for them.
        """
        record = entry.record
        if self.narrator is None and type(record) is r.InputAppended and not record.steers:
            self.narrator = Narrator(self.subagent)
        return self.narrator is not None


class Reader(PacedWaiter, Observer):
    """Reads a session's events from a cursor on. Get one from `opened`.

    Attributes:
        is_urgent: Whether every poll names its session.
    """

    def __init__(self, store: Store, hub: Hub, session: str, after: str | None, urgent: bool):
        super().__init__()
        self.is_urgent = urgent
        self._store = store
        self._hub = hub
        self._after = after
        start = cursor.parse(after)
        self._root = _Track(session, "", start.own)
        # The cursor's places in the journals of sub-agents that have no track yet.
        self._places_of_unopened = start.subagents
        self._endings = start.endings
        # The entries that this process has committed, and that have not been told yet.
        self._handed: deque[r.Entry] = deque()
        self._must_read_store = True
        live = hub.live.get(session)
        # Progress is numbered within one live run, so the count is kept with the run that it is of.
        self._live_seen = live
        self._reports_seen = live.reports if live else 0

    # Hearing of changes

    def saved(self, session: str, state: AgentState, entries: Sequence[r.Entry]) -> None:
        if session != self._root.session or len(self._handed) >= _MOST_HANDED_ENTRIES:
            self._must_read_store = True
        if self._must_read_store:
            self._handed.clear()
        else:
            self._handed += entries
        has_stopped = state.idle or state.pending
        if has_stopped or len(self._handed) >= _MOST_HANDED_ENTRIES // 2:
            self.wake()
        else:
            self.wake_soon()

    def inbox_changed(self) -> None:
        self._must_read_store = True
        self.wake()

    def polled(self, tip: SessionTip) -> None:
        is_driven_here = self._root.session in self._hub.live
        if is_driven_here and tip.endings == self._endings:
            return
        # A sub-agent may be at work, which its parent's row does not show.
        runs_tools = tip.phase == Phase.TOOLS
        if runs_tools or (tip.seq, tip.endings) != (self._root.seq, self._endings):
            self.inbox_changed()

    # Reading

    async def available(self) -> Batches:
        """Yield the events that there are by now, in lists that are never empty."""
        while True:
            if ready := self._ready():
                yield ready
            if not self._must_read_store:
                return
            self._must_read_store = False
            self._handed.clear()
            try:
                async with aclosing(self._read(self._root)) as pages:
                    async for events in pages:
                        yield events
            except (StoreDamaged, UnknownSession):
                raise
            except StoreError:
                self._must_read_store = True
                await asyncio.sleep(_OUTAGE_RETRY_SECONDS)

    def _ready(self) -> list[e.Event]:
        """Return the events that need no reading: those of handed entries, and the live ones."""
        root = self._root
        events: list[e.Event] = []
        while self._handed and not self._must_read_store:
            entry = self._handed.popleft()
            if entry.id == root.head or 1 < entry.seq <= root.seq:
                continue  # The store has given it already.
            follows = entry.seq == root.seq + 1 and not root.children and root.can_tell(entry)
            if follows and type(entry.record) not in _NEEDS_STORE:
                self._tell(root, entry, events)
            else:
                self._must_read_store = True
        live = self._hub.live.get(root.session)
        if live and not self._must_read_store:
            for track in root.family():
                self._add_deltas(track, live, events)
            if live.progress:
                self._add_progress(live, events)
        return events

    async def _read(self, track: _Track, *, to_the_end: bool = False) -> Batches:
        """Yield the rest of a journal, with each sub-agent's events before its call's result.

        What a paused sub-agent did next is left until its parent's journal has come to the
        decision, unless `to_the_end` says that its call is over.
        """

        def must_wait() -> bool:
            return bool(track.subagent) and not to_the_end and self._waits_for_parent(track)

        while page := await self._next_page(track):
            events: list[e.Event] = []
            endings = deque(page.endings if track is self._root else ())
            self._find_children(track, page, track.state.batch)
            for entry in page.entries:
                if must_wait():
                    break
                self._add_endings(endings, events)
                record = entry.record
                if child := track.children.get(_call_ended_by(record)):
                    if events:
                        yield events
                        events = []
                    async for batch in self._read(child, to_the_end=type(record) is r.ToolSettled):
                        yield batch
                self._tell(track, entry, events)
                if type(record) is r.ToolDispatched:
                    self._find_children(track, page, [record.call])
            self._add_endings(endings, events)
            if events:
                yield events
            has_all_endings = track is not self._root or self._endings >= page.tip.endings
            if must_wait() or (track.seq >= page.tip.seq and has_all_endings):
                break
        for child in list(track.children.values()):
            async for batch in self._read(child, to_the_end=to_the_end):
                yield batch

    def _waits_for_parent(self, child: _Track) -> bool:
        """Say whether a sub-agent is paused, and its parent has yet to hand it a decision."""
        if child.state.phase is not Phase.PAUSED:
            return False
        slot: Slot = next(
            track.state.batch[child.session]
            for track in self._root.family()
            if child.session in track.children
        )
        waiting = {pending.id for pending in child.state.pending}
        return not (slot.running and any(each.call in waiting for each in slot.decisions))

    async def _next_page(self, track: _Track) -> Page | None:
        """Return what follows in a journal, once the track is able to tell it."""
        open_calls = [id for id in track.state.batch if id not in track.children]
        query = partial(queries.page, track.session, track.seq, self._endings, open_calls)
        page = await read_internal(self._store, query, track.session)
        is_lost = page is None or (track.seq and not page.head)
        if track is self._root and track.head is None and track.seq and is_lost:
            raise cursor.not_an_id(self._after)
        if page is None:
            return None
        if is_lost or track.head not in (None, page.head):
            raise UnknownSession(f"Session {self._root.session} has been forgotten.")
        track.head = page.head
        if page.entries:
            is_ready = track.can_tell(page.entries[0])
        else:
            is_ready = track.narrator is not None or page.tip.phase not in UNFINISHED_PHASES
        if is_ready:
            return page
        await self._restore_narrator(track)
        return await self._next_page(track)

    async def _restore_narrator(self, track: _Track) -> None:
        """Give a track the narrator that it would have had by reading from the start."""
        query = partial(queries.latest_run, self._store.name, track.session, track.seq)
        entries = await read_internal(self._store, query)
        narrator = Narrator(track.subagent)
        with reporting_damage(self._store.name):
            for entry in entries:
                narrator.tell(entry)
        track.narrator = narrator

    def _find_children(self, track: _Track, page: Page, calls: Iterable[str]) -> None:
        for id in calls:
            slot = track.state.batch[id]
            is_open = slot.starts and slot.result is None
            if is_open and id in page.subagents and id not in track.children:
                track.children[id] = _Track(id, id, self._places_of_unopened.pop(id, Place()))

    # Giving out events, each with the id that says how far the reader has come with it

    def _tell(self, track: _Track, entry: r.Entry, events: list[e.Event]) -> None:
        """Add an entry's events to `events`, and move the track past the entry."""
        assert track.narrator is not None
        with reporting_damage(self._store.name):
            told = track.narrator.tell(entry)[track.events :]
        for event in told[:-1]:
            track.events += 1
            events.append(replace(event, id=self._id()))
        track.seq, track.events, track.head = entry.seq, 0, entry.id
        if track.narrator.draft is None or told:
            track.pieces = 0
        if type(entry.record) is r.ToolSettled and entry.record.result.call_id in track.children:
            del track.children[entry.record.result.call_id]
            if not self._root.children:
                self._places_of_unopened.clear()
        if told:
            events.append(replace(told[-1], id=self._id()))

    def _add_endings(self, endings: deque[EndedSubmission], events: list[e.Event]) -> None:
        while endings and endings[0].seq <= self._root.seq:
            self._endings, _, event = endings.popleft()
            if event:
                events.append(replace(event, id=self._id()))

    def _add_deltas(self, track: _Track, live: LiveRun, events: list[e.Event]) -> None:
        draft = live.drafts.get(track.session)
        if draft is None or track.narrator is None or track.narrator.draft != draft.id:
            return
        pieces, run = draft.pieces, track.narrator.state.run.id
        while track.pieces < len(pieces):
            start = track.pieces
            track.pieces = end_of_joinable(pieces, start)
            events.append(delta_of(pieces[start : track.pieces], self._id(), run, track.subagent))

    def _add_progress(self, live: LiveRun, events: list[e.Event]) -> None:
        seen = self._reports_seen if self._live_seen is live else 0
        self._live_seen = live
        self._reports_seen = live.reports
        for track in self._root.family():
            for call, slot in track.state.batch.items():
                number, report = live.progress.get(call, (0, None))
                # A call that has deferred its result has stopped, and its run may have paused.
                if report is not None and number > seen and slot.running:
                    ids = (f"{self._id()}~{number}", track.state.run.id, track.subagent)
                    events.append(
                        e.ToolProgress(*ids, call, report.message, report.done, report.total)
                    )

    def _id(self) -> str:
        """Return the event id that says how far the reader has come by now."""
        root = self._root
        if not (root.children or self._places_of_unopened):
            return cursor.event_id(root.place, self._endings)
        places = {id: cursor.place_text(*place) for id, place in self._places_of_unopened.items()}
        places |= {each.session: each.place for each in root.family()[1:] if each.place != "0"}
        return cursor.event_id(root.place, self._endings, places)


def _call_ended_by(record: r.Record) -> str:
    """Return the id of the tool call that has a result or waits from this record on, if any."""
    if type(record) is r.ToolSettled:
        return record.result.call_id
    return record.call if type(record) is r.ToolWaiting else ""


@asynccontextmanager
async def opened(
    store: Store, session: str, after: str | None, *, urgent: bool = False
) -> AsyncIterator[Reader]:
    """Give a reader that is woken whenever its session may have more events."""
    require_name("A session id", session)
    async with store:
        with hub_of(store) as hub:
            reader = Reader(store, hub, session, after, urgent)
            observers = engine_of(store).observers
            with observers.observing(session, reader), hub.reading(session, reader):
                yield reader


async def check_id(store: Store, session: str, id: str) -> None:
    """Raise `InputError` where `batches` would, without waiting for an event."""
    require_name("A session id", session)
    seq = cursor.parse(id).own.seq
    if seq and not await read_internal(store, partial(queries.has_entry, session, seq), session):
        raise cursor.not_an_id(id)


async def batches(store: Store, session: str, after: str | None) -> Batches:
    """Yield a session's events for ever, in lists of those that are ready together."""
    async with opened(store, session, after) as reader:
        while True:
            async with aclosing(reader.available()) as available:
                async for events in available:
                    yield events
            await reader.wait()


async def one_by_one(lists: Batches) -> AsyncGenerator[e.Event, None]:
    async with aclosing(lists):
        async for events in lists:
            for event in events:
                yield event
