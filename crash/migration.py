"""Kills during the upgrade of a store that the release with format 1 wrote.

Each case has its own copy of that store, with a session of every kind. After the kills it must be
wholly in one format or the other, say all that it said before, and let every session go on.
"""

import asyncio
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, Literal, Self

import msgspec

from crash.judges import (
    AUDIT,
    BROKEN_MIGRATIONS,
    CHANGED_REPLAYS,
    REPEATED_EFFECTS,
    WRONG_ENDINGS,
    WRONG_EXITS,
)
from crash.processes import Child
from crash.replays import problems_of
from crash.stores import Backend, Stores
from crash.trial import KILLED, Death, Result
from tallyloop import TallyloopError, open_store, upgrade
from tallyloop.store.maintenance import backfill, upgrading
from tests import release_rig
from tests.release_program import Application
from tests.release_rig import Refused, Release

NAME = "migration"
# Each process of a race that writes takes the lease on one of these sessions.
_RACERS = ("idle", "finished", "forked", "compacted")
_LONGEST_DELAY = 3_000  # microseconds
# The first write migrates the store with the same statements as `upgrade`, so it gets fewer kills.
_EVERY_NTH_OF_A_WRITE = 5


class MigrationCase(msgspec.Struct, frozen=True):
    """Its name is like `migration/upgrade:12`.

    Attributes:
        how: `upgrade` migrates a store as if it were large, and indexes it in several transactions.
            `write` takes a lease, which migrates the store and indexes it at once. In a `race`,
            processes of both kinds start together, and all but one are killed at random moments.
        number: The statement after which the process is killed, or 0 for none. In a race, the seed.
    """

    how: Literal["upgrade", "write", "race"]
    number: int

    def __str__(self) -> str:
        return f"{NAME}/{self.how}:{self.number}"

    @classmethod
    def parse(cls, name: str) -> Self:
        how, _, number = name.removeprefix(f"{NAME}/").partition(":")
        return msgspec.convert({"how": how, "number": number}, cls, strict=False)


UNBROKEN = (MigrationCase("upgrade", 0), MigrationCase("write", 0))


def kills(unbroken: list[Result]) -> list[MigrationCase]:
    """Return the cases, given the results of `UNBROKEN`, whose `commits` count their statements."""
    upgraded, written = unbroken
    cases = [MigrationCase("upgrade", n) for n in range(1, upgraded.commits + 1)]
    return cases + [
        MigrationCase("write", n) for n in range(written.commits, 0, -_EVERY_NTH_OF_A_WRITE)
    ]


def races(number: int, random: Random) -> list[MigrationCase]:
    return [MigrationCase("race", random.randrange(10**6)) for _ in range(number)]


@dataclass(frozen=True)
class Original:
    """The store that the release wrote, which each case copies.

    Attributes:
        source: The release's source.
        location: The store.
        effects: The file of the effects that writing it had.
        described: What the release says is in it.
        layouts: The tables and all else in a store of each format.
    """

    source: Path
    location: str
    effects: Path
    described: dict[str, Any]
    layouts: dict[int, list[Any]]


@contextmanager
def original(folder: Path, stores: Stores) -> Iterator[Original]:
    source = release_rig.unpack(folder)
    with ExitStack() as stack:
        written, copied, new = [
            stack.enter_context(closing(stores(folder / name))) for name in ("old", "copy", "new")
        ]
        effects = folder / "effects.txt"
        release_rig.fill(source, written.direct_location, effects)
        # Reading the first would merge the log that the kill left.
        copied.clone(written.location)
        with Release(source) as release:
            described = release.use(copied.direct_location, effects)("describe")
        asyncio.run(Application(new.location, folder / "unused.txt").ask("s", "help pay x"))
        layouts = {1: copied.layout(), 2: new.layout()}
        yield Original(source, written.location, effects, described, layouts)


class MigrationTrial:
    def __init__(self, case: MigrationCase, folder: Path, stores: Stores, start: Original) -> None:
        self._case = case
        self._original = start
        self._store: Backend = stores(folder)
        self._effects = folder / "effects.txt"
        self._result = Result(case)

    def run(self) -> Result:
        with closing(self._store):
            self._store.clone(self._original.location)
            shutil.copy(self._original.effects, self._effects)
            moments = self._race() if self._case.how == "race" else self._kill()
            try:
                phase = self._judge_format()
                self._result.deaths += [Death(phase, moment, resuming=False) for moment in moments]
                asyncio.run(self._judge_sessions())
            except (TallyloopError, Refused) as error:
                self._result.violations.append((BROKEN_MIGRATIONS, repr(error)))
        self._result.struck = bool(moments)
        return self._result

    def _kill(self) -> list[str]:
        """Run one process until it kills itself. Return the moment of its death, if it died."""
        heard, told = os.pipe()
        statements = count(1)

        def after_statement() -> None:
            os.write(told, b".")
            if next(statements) == self._case.number:
                os.kill(os.getpid(), signal.SIGKILL)

        with Child(partial(self._migrate, self._case.how, "idle", after_statement)) as child:
            os.close(told)
            with open(heard, "rb") as pipe:
                self._result.commits = len(pipe.read())
            self._expect(child, KILLED if self._case.number else 0)
        return ["before a commit"] if child.code == KILLED else []

    def _race(self) -> list[str]:
        random = Random(self._case.number)
        heard, told = os.pipe()
        with ExitStack() as stack:
            children = []
            for session in _RACERS:
                how = random.choice(("upgrade", "write"))
                work = partial(self._migrate, how, session, lambda: os.write(told, b"."))
                children.append(stack.enter_context(Child(work)))
            os.close(told)
            survivor = random.choice(children[1:])  # The first is the likeliest to be migrating.
            with open(heard, "rb", buffering=0) as statements:
                for child in children:
                    if child is not survivor:
                        for _ in range(random.randint(1, 60)):
                            statements.read(1)
                        time.sleep(random.randrange(_LONGEST_DELAY) / 1e6)
                        child.send(signal.SIGKILL)
                for child in children:
                    self._expect(child, *((0,) if child is survivor else (0, KILLED)))
        return ["random" for child in children if child.code == KILLED]

    def _migrate(self, how: str, session: str, after_statement: Callable[[], object]) -> int:
        async def write() -> None:
            await (await open_store(self._store.location).acquire(session)).release()

        _hook_statements(self._store.connection_class, after_statement)
        if how == "write":
            asyncio.run(write())
            return 0
        backfill.SMALL_STORE_SESSIONS, upgrading.BATCH_SESSIONS = 0, 4
        backfill.LOG.disabled = True
        return 0 if asyncio.run(upgrade(self._store.location)).ok else 1

    def _expect(self, child: Child, *codes: int) -> None:
        if (code := child.wait()) not in codes:
            self._result.violations.append((WRONG_EXITS, f"a migration ended with {code}"))

    def _judge_format(self) -> str:
        """Check that the store is wholly in one format, and say how far the upgrade had come."""
        version, unindexed = asyncio.run(open_store(self._store.location).read(_progress))
        self._require(self._store.layout() == self._original.layouts[version], "half a format")
        release = _release(self._original.source, os.getpid())
        release.use(self._store.direct_location, self._effects)
        if version == 1:
            self._require(release("describe") == self._original.described, "the release lost data")
            return "migration not committed"
        try:
            release("ask", "new", "Hello")
        except Refused as refusal:
            self._require("newer version" in str(refusal), f"the release raised {refusal}")
        else:
            self._require(False, "the release wrote to a store of format 2")
        return "migrated, not all indexed" if unindexed else "migrated and indexed"

    async def _judge_sessions(self) -> None:
        application = Application(self._store.location, self._effects)
        violations = self._result.violations
        async with open_store(self._store.location) as store:
            described = await application.describe()
            self._require(described == self._original.described, "the sessions changed")
            # Half of the cases go on with the store as the kill left it.
            if self._case.number % 2:
                self._require((await upgrade(store)).ok, "the upgrade could not be finished")
                self._require(await store.read(_progress) == (2, 0), "the upgrade left sessions")
            answers = await release_rig.finish_all(application)
            violations += [(AUDIT, problem) for problem in await application.audit()]
            # Each of these began in format 1, and has gone on in this one.
            for id in release_rig.ANSWERS:
                changes = await problems_of(store, id, application.config())
                violations += [(CHANGED_REPLAYS, problem) for problem in changes]
        if answers != release_rig.ANSWERS:
            violations.append((WRONG_ENDINGS, f"the sessions answered {answers}"))
        effects = release_rig.effects_in(self._effects)
        self._result.effects = effects.total()
        if effects != release_rig.EFFECTS:
            violations.append((REPEATED_EFFECTS, f"the effects were {dict(effects)}"))

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            self._result.violations.append((BROKEN_MIGRATIONS, problem))


def _progress(db: Any) -> tuple[int, int]:
    """Return the store's format, and how many of its sessions are not indexed."""
    if db.format == 1:
        return 1, 0
    return db.format, db.execute("SELECT count(*) - count(active_at) FROM sessions").fetchone()[0]


@cache
def _release(source: Path, process: int) -> Release:
    """Each process of the campaign keeps one process of the release, which ends when it does."""
    return Release(source)


def _hook_statements(connection: Any, after_statement: Callable[[], object]) -> None:
    """A kill after the second of two queries would leave the same as one after the first."""
    was_query = False

    def hooked(execute: Callable[..., Any]) -> Callable[..., Any]:
        def run(db: Any, sql: str, *parameters: Any) -> Any:
            nonlocal was_query
            rows = execute(db, sql, *parameters)
            is_query = sql.startswith("SELECT")
            if not (is_query and was_query):
                after_statement()
            was_query = is_query
            return rows

        return run

    connection.execute = hooked(connection.execute)
    connection.executemany = hooked(connection.executemany)
