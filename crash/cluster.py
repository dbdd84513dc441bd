"""`make cluster`: the crash campaign's scenarios and judges, on workers that keep failing."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice, product, repeat
from pathlib import Path
from random import Random

from crash.desk import decide_one
from crash.evidence import gather
from crash.fleet import LEASE_SECONDS, WORKERS, Fleet
from crash.judges import AUDIT, CHANGED_REPLAYS, JUDGES, VERDICTS, WRONG_EXITS
from crash.provider import Playwright
from crash.replays import changed_replays
from crash.report import table
from crash.scenarios import SCENARIOS, SPECS
from crash.worker import open_queue, writer_of
from crash.writer import Writer
from tallyloop import Pending, StateError, StoreError, audit
from tallyloop.temporal import Queue, Submission
from tallyloop.testing import FakeProvider, HttpError, Reply, SeenRequest
from tests import postgres, temporal_server

_BATCH = 8
_PATIENCE = 120  # seconds, for one session


class Stage:
    """One provider for all sessions. Each has its own path, script and count of requests."""

    def __init__(self) -> None:
        self.playwrights: dict[str, Playwright] = {}
        self._numbers: dict[int, int] = {}

    def __call__(self, seen: SeenRequest) -> Reply | HttpError:
        playwright = self.playwrights[_session_of(seen)]
        number = self._numbers[seen.number] = len(playwright.served) + 1
        return playwright(replace(seen, number=number))

    def testify(self, seen: SeenRequest, writer: Writer) -> None:
        served = self.playwrights[writer.id].served.get(self._numbers.get(seen.number, 0), {})
        writer.witnesses.requests.note(id=seen.id, rejection=seen.rejection, **served)


def _session_of(seen: SeenRequest) -> str:
    return seen.path.split("/")[2]


@dataclass
class Customer:
    """Submits a scenario's prompts and answers its pauses, trying again while the store is down."""

    queue: Queue
    writer: Writer

    async def converse(self) -> None:
        writer = self.writer
        for turn in range(len(writer.case.scenario.turns)):
            while True:
                with suppress(StoreError, StateError):
                    if await self._take(turn):
                        break
                await asyncio.sleep(0.05)

    async def _take(self, turn: int) -> bool:
        """Whether the turn has ended."""
        queue, writer, began = self.queue, self.writer, time.monotonic_ns()
        sent = await queue.submit(f"Task {turn}.", session=writer.id, key=str(turn))
        self._latest: Submission = await queue.wait(sent)
        if (outcome := self._latest.outcome) is None:
            writer.witnesses.events.note(event="raised", error=self._latest.error)
        elif not writer.note_outcome(outcome, sent.id, turn=turn, began=began):
            await decide_one(self, writer.case.scenario, writer.witnesses)
            return False
        return True

    # What `decide_one` asks of a session

    async def pending(self) -> tuple[Pending, ...]:
        return self._latest.outcome.pending

    def __getattr__(self, verb: str) -> Callable[..., Awaitable[Submission]]:
        return partial(getattr(self.queue, verb), self.writer.id)


class Cluster:
    def __init__(self, options: argparse.Namespace, folder: Path, server: postgres.Server) -> None:
        self._options = options
        self._folder = folder
        self._server = server
        self._store = server.new_store(lease_seconds=LEASE_SECONDS)
        self._random = Random(options.seed)
        self._finished = 0
        self.violations: list[tuple[str, str]] = []
        self.counts: Counter[str] = Counter()

    async def run(self, temporal: str) -> None:
        queue, stage = await open_queue(temporal, uuid.uuid4().hex, self._store), Stage()
        with FakeProvider(stage) as fake:
            writers = {
                session: writer_of(session, fake.base_url, self._store, self._folder)
                for session in self._sessions()
            }
            for session, writer in writers.items():
                (self._folder / session).mkdir()
                stage.playwrights[session] = Playwright(writer.case)
            arguments = [temporal, queue.name, self._store, fake.base_url, str(self._folder)]
            fleet = Fleet(arguments, self._folder, self._store, self._random)
            try:
                await self._play(queue, list(writers.values()), fleet)
            finally:
                fleet.stop()
        for seen in fake.requests:
            stage.testify(seen, writers[_session_of(seen)])
        self.counts = Counter({"Sessions finished": self._finished}) + fleet.counts
        self.violations += ((WRONG_EXITS, problem) for problem in fleet.problems)
        await self._judge(queue, list(writers.values()))

    def _sessions(self) -> list[str]:
        # A worker has one type of answer for all of its sessions. And to judge hooks, one must know
        # the moment at which a writer lost its lease, which here no witness sees. A customer
        # submits only text, and makes no fork.
        names = [
            name
            for name, each in SCENARIOS.items()
            if not (each.output or each.hooked or each.documents)
        ]
        kinds = list(product(names, SPECS))
        self._random.shuffle(kinds)
        chosen = islice(cycle(kinds), self._options.sessions)
        return [f"{scenario}-{protocol}-{n}" for n, (scenario, protocol) in enumerate(chosen)]

    async def _play(self, queue: Queue, writers: list[Writer], fleet: Fleet) -> None:
        """Each batch of sessions brings a fault, which waits for a worker to be at work."""
        first, *batches = (writers[n : n + _BATCH] for n in range(0, len(writers), _BATCH))
        await asyncio.gather(*(self._serve(queue, writer) for writer in first))  # makes the tables
        early = [fleet.freeze, partial(fleet.restart, self._server)]
        early += [fleet.kill] * (len(batches) // 2)
        faults = chain(self._random.sample(early, len(early)), repeat(fleet.kill))
        running: set[asyncio.Task[None]] = set()
        fault = None
        for batch in batches:
            while len(running) > _BATCH:
                _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            running |= {asyncio.create_task(self._serve(queue, writer)) for writer in batch}
            fault = fault or asyncio.create_task(next(faults)())
            await asyncio.wait(
                [fault, asyncio.gather(*running)], return_when=asyncio.FIRST_COMPLETED
            )
            fault = fault.result() if fault.done() else fault
        await asyncio.gather(*running)
        if fault:
            fault.cancel()
            await asyncio.wait([fault])

    async def _serve(self, queue: Queue, writer: Writer) -> None:
        try:
            async with asyncio.timeout(_PATIENCE):
                await Customer(queue, writer).converse()
            self._finished += 1
        except TimeoutError:
            self.violations.append((WRONG_EXITS, f"{writer.id} never finished"))

    async def _judge(self, queue: Queue, writers: list[Writer]) -> None:
        self.violations += ((AUDIT, str(found)) for found in (await audit(queue.store)).findings)
        for writer in writers:
            seen = await gather(queue.store, writer.id, writer.case, writer.witnesses)
            self.counts.update(
                {
                    "Requests": len(seen.requests),
                    "Effects": len(seen.effects),
                    "Model calls interrupted": sum(r.status == "interrupted" for r in seen.rows),
                    "Outcomes unknown": sum(r.status == "unknown" for r in seen.results.values()),
                }
            )
            for verdict, judge in JUDGES.items():
                self.violations += ((verdict, f"{writer.id}: {p}") for p in judge(seen))
            changes = await changed_replays(queue.store, writer, seen)
            self.violations += ((CHANGED_REPLAYS, f"{writer.id}: {p}") for p in changes)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m crash.cluster", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sessions", type=int, default=300)
    options = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    started, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="tallyloop-cluster-"))
    with postgres.Server() as server, temporal_server.Server() as temporal:
        asyncio.run((cluster := Cluster(options, folder, server)).run(temporal.address))
    found = Counter(verdict for verdict, _ in cluster.violations)
    print(table((f"{WORKERS} workers", "Count"), cluster.counts.items()), end="\n\n")
    print(table(("Verdict", "Count"), ((verdict, found[verdict]) for verdict in VERDICTS)))
    seconds = time.monotonic() - started
    print(f"\n{found.total():,} violations in {seconds:.0f} s, with seed {options.seed}.")
    if not found:
        shutil.rmtree(folder)
        return 0
    for verdict, problem in cluster.violations:
        print(f"  {verdict}: {problem}", file=sys.stderr)
    print(f"  The witnesses and the workers' log are in {folder}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
