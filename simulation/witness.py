"""The notes of an observer that no fault reaches.

The provider, the tools and the clients each note what they did and what they were told. A tap on
the disk notes each journal entry when it is flushed, and keeps it even if the store erases it.
The verdicts hold these notes against each other and against what the store says at the end.
"""

import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple

from simulation.machine.disk import Written
from simulation.machine.scheduler import Scheduler
from tallyloop import AgentState, Entry, StateError, Usage, fold, records

if TYPE_CHECKING:
    from simulation.machine.process import Process


# A part of a verdict yields these. Each is a guarantee's id, and the rest of a sentence.
Problems = Iterator[tuple[str, str]]


class Violation(NamedTuple):
    """A breach of a guarantee, and the topmost session that it concerns, if any."""

    guarantee: str
    root: str | None
    problem: str


class Saved(NamedTuple):
    """An entry on the disk, with the state that it leads to, and who asked when to write it."""

    session: str
    root: str
    entry: Entry
    state: AgentState
    process: "Process"
    asked_at: float

    @property
    def record(self) -> records.Record:
        return self.entry.record


@dataclass
class Exchange:
    """A request that the provider got.

    Attributes:
        offered: The names of the tools that it offered.
        text: The text of the reply.
        usage: The final counts, once they have been sent.
        searches: How many web searches were made for it.
        billed: The cost that the reply stated, if it stated one.
        is_finished: Whether the finish signal has been sent.
        is_over: Whether the stream has ended, in any way.
    """

    id: str
    process: "Process"
    offered: list[str]
    text: str = ""
    usage: Usage | None = None
    searches: int = 0
    billed: Decimal | None = None
    is_finished: bool = False
    is_over: bool = False


class Asked(NamedTuple):
    """A tool call as the provider wrote it. Each has a tag of its own among its arguments."""

    name: str
    exchange: Exchange


@dataclass
class Effect:
    """One run of a tool. It counts as having taken effect from the moment that it starts.

    Attributes:
        key: Its idempotency key, which is the id of its call.
        returns_at: When it returns, unless it is stopped first.
    """

    name: str
    tag: str
    note: str
    key: str
    session: str
    process: "Process"
    started_at: float
    returns_at: float = math.inf


class Decision(NamedTuple):
    """What a client has resolved to do about a waiting call: approve, edit, deny or supply."""

    verdict: str
    by: str


class Witness:
    """All that was seen in one case.

    Attributes:
        reached: How often each fault struck, and each thing was done that leaves no record.
        trace: What happened, with its time and the topmost session that it concerns.
        saved: Every entry that was flushed, in order.
        latest: The last of those for each session.
        opened: The last `CallOpened` for each model call, by the call's id.
        closed: The ids of the model calls that have a `CallClosed`.
        replies: The `Replied` that made each tool call, by the call's id.
        of_call: The later entries about each tool call, by its id.
        exchanges: The requests by their ids.
        shown: The ids of the tool calls whose results a request has had.
        asked: The tool calls that the provider wrote, by their tags.
        effects: The runs of tools, by their tags.
        decisions: By the call's id and what it waited for.
        accepted: The text of each input that `submit` has accepted, by session and key.
        requeued: The sessions that a client has asked a runner to resume.
        copied: The sessions that a client has tried to fork.
        erasures: The sessions that a client has tried to forget.
        found_busy: The sessions whose lease a writer has been refused.
        hurried: The ids of the entries that a task wrote while it was being cancelled.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.violations: list[Violation] = []
        self.reached: Counter[str] = Counter()
        self.trace: list[tuple[float, str | None, str]] = []
        self.saved: list[Saved] = []
        self.latest: dict[str, Saved] = {}
        self.opened: dict[str, Saved] = {}
        self.closed: set[str] = set()
        self.replies: dict[str, Saved] = {}
        self.of_call: defaultdict[str, list[Saved]] = defaultdict(list)
        self.exchanges: dict[str, Exchange] = {}
        self.shown: set[str] = set()
        self.asked: dict[str, Asked] = {}
        self.effects: defaultdict[str, list[Effect]] = defaultdict(list)
        self.decisions: dict[tuple[str, str], Decision] = {}
        self.accepted: dict[tuple[str, str], str] = {}
        self.requeued: set[str] = set()
        self.copied: set[str] = set()
        self.erasures: set[str] = set()
        self.found_busy: set[str] = set()
        self.hurried: set[str] = set()
        self._scheduler = scheduler
        self._unflushed: list[tuple[Written, Process, float]] = []
        self._numbers: Counter[str] = Counter()

    def new_name(self, prefix: str) -> str:
        """Return a name that nothing else in the case has, such as "t7"."""
        self._numbers[prefix] += 1
        return f"{prefix}{self._numbers[prefix]}"

    def note(self, root: str | None, text: str) -> None:
        self.trace.append((self._scheduler.now, root, text))

    def count(self, name: str, root: str | None, detail: str = "") -> None:
        """Note something that has a row in the report."""
        self.reached[name] += 1
        self.note(root, f"[{name}] {detail}")

    def judge(self, violations: Iterable[Violation]) -> None:
        """Keep violations. They are not raised, since the code under test would catch them.

        It would catch the exception of a broken verdict too, so that is kept as a violation.
        """
        try:
            self.violations += violations
        except Exception:
            self.violations.append(Violation("Errors", None, traceback.format_exc()))

    def records_of(self, call: str, kind: type) -> list:
        """Return the saved records of one kind that are about a tool call."""
        return [saved.record for saved in self.of_call[call] if type(saved.record) is kind]

    # The tap on the disk

    def written(self, entries: list[Written], process: "Process", asked_at: float) -> None:
        self._unflushed += [(each, process, asked_at) for each in entries]

    def lost_unflushed(self) -> None:
        self._unflushed.clear()

    def flushed(self) -> None:
        for (session, root, _, entry), process, asked_at in self._unflushed:
            before = AgentState() if entry.seq == 1 else self.latest[session].state
            try:
                state = fold([entry], before)
            except StateError as error:
                self.judge([Violation("E11", root, f"{entry} does not fold: {error}")])
                break
            self._keep(Saved(session, root, entry, state, process, asked_at))
        self._unflushed.clear()

    def _keep(self, saved: Saved) -> None:
        self.saved.append(saved)
        self.latest[saved.session] = saved
        subject = ""
        match saved.record:
            case records.CallOpened(row=row):
                self.opened[row.id] = saved
                subject = row.id
            case records.CallClosed(call=call, closing=closing):
                self.closed.add(call)
                subject = f"{call} {closing.status}"
            case records.Replied(message=message):
                self.replies |= {call.id: saved for call in message.tool_calls}
                subject = ", ".join(f"{call.name} {call.id}" for call in message.tool_calls)
            case records.ToolSettled(result=result):
                self.of_call[result.call_id].append(saved)
                subject = f"{result.call_id} {result.status}: {result.text[:60]!r}"
            case records.Decided(decision=decision):
                self.of_call[decision.call].append(saved)
                subject = decision.call
            case records.ToolChecked() | records.ToolDispatched() | records.ToolWaiting():
                self.of_call[saved.record.call].append(saved)
                subject = saved.record.call
            case records.RunFailed(reason=reason) | records.RunHalted(reason=reason):
                subject = reason
        kind, place = type(saved.record).__name__, f"{saved.session}#{saved.entry.seq}"
        self.note(saved.root, f"{saved.process.name} saves {place} {kind} {subject}")
