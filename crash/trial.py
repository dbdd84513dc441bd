"""One case, from an empty store to its verdicts."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crash import faults as f
from crash.commits import hook_commits
from crash.endings import disagreements
from crash.evidence import gather
from crash.hooks import SECRET
from crash.judges import (
    AUDIT,
    CHANGED_REPLAYS,
    DISAGREEING_ENDINGS,
    JUDGES,
    LEAKED_SECRETS,
    WRONG_EXITS,
)
from crash.processes import Child
from crash.provider import Playwright, serving
from crash.replays import changed_replays
from crash.stores import Sqlite, Stores
from crash.witness import Note, Witnesses
from crash.writer import SESSION, Exit, Writer
from tallyloop import StoreError, UnknownSession, open_store
from tallyloop.store.auditing.audit import audit
from tallyloop.testing import FakeProvider

KILLED = -signal.SIGKILL


@dataclass(frozen=True)
class Death:
    """A kill after the first commit. `phase` is that of the last commit known to have landed."""

    phase: str
    moment: str
    resuming: bool


@dataclass
class Result:
    """`struck` is False when a run ended before it reached any of its faults."""

    case: Any  # a `Case`, or a `MigrationCase`
    struck: bool = False
    deaths: list[Death] = field(default_factory=list)
    violations: list[tuple[str, str]] = field(default_factory=list)
    requests: list[Note] = field(default_factory=list)
    effects: int = 0
    commits: int = 0


class Trial:
    def __init__(self, case: f.Case, folder: Path, stores: Stores = Sqlite) -> None:
        self._case = case
        self._store = stores(folder)
        self._witnesses = Witnesses(folder)
        self._result = Result(case)
        self._children = ExitStack()

    def run(self) -> Result:
        with closing(self._store):
            return self._run()

    def _run(self) -> Result:
        with serving(self._case, self._witnesses.requests) as base_url, self._children:
            self._writer = Writer(self._case, base_url, self._store.location, self._witnesses)
            for fault in self._case.faults:
                self._inflict(fault)
                self._audit()
            self._expect(self._start(), Exit.DONE)
        self._audit()
        return self._judged()

    def _inflict(self, fault: f.Fault) -> None:
        match fault:
            case f.Kill(side):
                self._note_death(self._start(fault), f"{side} a commit")
            case f.KillLater(commit, microseconds):
                self._kill_later(commit, microseconds / 1e6)
            case f.FailWrite(disk=disk):
                gives_up = [Exit.DISK_BROKEN] * (disk == "broken")
                self._expect(self._start(fault), Exit.DONE, *gives_up)
            case f.Rival() | f.Usurp():
                self._contest(fault)
            case f.Race(writers):
                self._result.struck = True
                for child in [self._start(insist=True) for _ in range(writers)]:
                    self._expect(child, Exit.DONE)
            case f.BreakStream():
                self._expect(self._start(), Exit.DONE)

    def _start(
        self,
        fault: f.Fault | None = None,
        *,
        insist: bool = False,
        on_commit: Callable[[], None] = lambda: None,
    ) -> Child:
        def live() -> int:
            hook_commits(fault, self._witnesses.commits, on_commit)
            return self._writer.run(insist=insist)

        return self._children.enter_context(Child(live))

    def _kill_later(self, commit: int, seconds: float) -> None:
        heard, told = os.pipe()

        def tell() -> None:
            os.write(told, b".")

        child = self._start(on_commit=tell)
        os.close(told)
        with open(heard, "rb", buffering=0) as commits:
            for _ in range(commit):
                commits.read(1)
            time.sleep(seconds)
            child.send(signal.SIGKILL)
            child.wait()
        own = [note["at"] for note in self._witnesses.commits.read() if note["pid"] == child.pid]
        self._note_death(child, "random, in a commit" if own[-1:] == ["saving"] else "random")

    def _contest(self, fault: f.Rival | f.Usurp) -> None:
        holder, endings = self._start(fault), [Exit.DONE]
        if holder.wait() is None:
            self._audit()
            if isinstance(fault, f.Usurp):
                self._store.evict()
                self._witnesses.events.note(event="evicted", writer=holder.pid)
                endings.append(Exit.LEASE_LOST)
            self._expect(self._start(), Exit.DONE if isinstance(fault, f.Usurp) else Exit.BUSY)
            holder.send(signal.SIGCONT)
        self._expect(holder, *endings)

    def _saved(self) -> list[Note]:
        return [note for note in self._witnesses.commits.read() if note["at"] == "saved"]

    def _note_death(self, child: Child, moment: str) -> None:
        self._expect(child, Exit.DONE, KILLED)
        if child.code == KILLED and (saved := self._saved()):
            self._result.struck = True
            resuming = saved[0]["pid"] != child.pid
            self._result.deaths.append(Death(saved[-1]["phase"], moment, resuming))

    def _expect(self, child: Child, *codes: int) -> None:
        if (code := child.wait()) not in codes:
            events = self._witnesses.events.read()
            errors = [e["error"] for e in events if e["pid"] == child.pid and "error" in e]
            name = next((known.name for known in Exit if known == code), code)
            self._result.violations.append((WRONG_EXITS, f"a writer ended with {name} {errors}"))

    def _search_files(self) -> None:
        for file in self._store.files():
            with suppress(FileNotFoundError):
                if SECRET.encode() in file.read_bytes():
                    self._result.violations.append((LEAKED_SECRETS, f"the secret is in {file}"))

    def _audit(self) -> None:
        if self._case.scenario.hooked:
            self._search_files()  # First, since opening the store may tidy what a kill has left.
        try:
            problems = [str(found) for found in asyncio.run(audit(self._store.location)).findings]
        except StoreError as error:
            problems = [str(error)]
        self._result.violations += ((AUDIT, problem) for problem in problems)
        if not problems:
            differences = disagreements(self._store.location)
            self._result.violations += ((DISAGREEING_ENDINGS, each) for each in differences)

    def _judged(self) -> Result:
        result, witnesses = self._result, self._witnesses
        result.requests = witnesses.requests.read()
        result.effects, result.commits = len(witnesses.effects.read()), len(self._saved())
        result.struck |= any(note["at"] == "fault" for note in witnesses.commits.read())
        if fault := self._case.stream_fault:
            result.struck |= any(request.get("fault") == fault.how for request in result.requests)
        try:
            store = open_store(self._store.location)
            evidence = asyncio.run(gather(store, SESSION, self._case, witnesses))
        except (StoreError, UnknownSession) as error:
            result.violations.append((AUDIT, str(error)))
            return result
        for verdict, judge in JUDGES.items():
            result.violations += ((verdict, problem) for problem in judge(evidence))
        changes = asyncio.run(changed_replays(store, self._writer, evidence))
        result.violations += ((CHANGED_REPLAYS, problem) for problem in changes)
        return result


def warm_up(case: f.Case, folder: Path, stores: Stores) -> None:
    """Run once in this process, so that no fork pays for a lazy import or a first use."""
    with suppress(Exception), FakeProvider(Playwright(case)) as fake:  # a trial will tell
        Writer(case, fake.base_url, stores(folder).location, Witnesses(folder)).run()
