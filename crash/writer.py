"""The program under test: it takes a scenario's session from wherever it stands to its end."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from crash.commits import snapshot_often
from crash.desk import decide_one, name_of
from crash.documents import attachments, fork_once
from crash.faults import Case
from crash.hooks import INPUT_REFUSED, SECRET, prompts_in
from crash.imports import imported_before, times_imported
from crash.provider import BACKUP, PRICE, PRIMARY
from crash.scenarios import ALWAYS_OFFERED, SPECS, tag_in
from crash.tools import make_agent
from crash.witness import Note, Witnesses
from tallyloop import (
    Blocked,
    CallRecorded,
    CheckpointError,
    ContextPolicy,
    Event,
    GenerativeModel,
    LeaseLost,
    RetryPolicy,
    RunOutcome,
    Session,
    SessionBusy,
    Stop,
    TallyloopError,
    Text,
    ToolFinished,
    TurnFinished,
    UnknownSession,
    UserMessage,
    open_model,
    open_store,
)

SESSION = "campaign"
_STALL_SECONDS = 0.15


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BUSY = 2
    DISK_BROKEN = 3
    LEASE_LOST = 4


@dataclass(frozen=True)
class Writer:
    case: Case
    base_url: str
    store: str
    witnesses: Witnesses
    id: str = SESSION

    def run(self, *, insist: bool = False) -> Exit:
        """With `insist`, it waits for a busy session."""
        if self.case.scenario.snapshots:
            snapshot_often()
        return asyncio.run(self._run(insist))

    async def _run(self, insist: bool) -> Exit:
        session, failed_saves = self.session(), 0
        desk = Session(None, id=self.id, store=self.store, sink=self._hear)
        while True:
            try:
                # First, so that after a crash it may be the desk that recovers the session.
                if "Paused" in self.case.scenario.shows:
                    with suppress(UnknownSession):
                        await decide_one(desk, self.case.scenario, self.witnesses)
                async with session:
                    if await self._converse(session):
                        return Exit.DONE
            except SessionBusy:
                if not insist:
                    return Exit.BUSY
                await asyncio.sleep(0.005)
            except CheckpointError as error:
                if isinstance(error.__cause__, LeaseLost):
                    return Exit.LEASE_LOST
                if (failed_saves := failed_saves + 1) > 1:
                    return Exit.DISK_BROKEN
            except TallyloopError as error:
                self.witnesses.events.note(event="raised", error=repr(error))
                return Exit.FAILED

    async def _converse(self, session: Session) -> bool:
        """Whether it came to the end, rather than to a pause."""
        asked = prompts_in(session.history)
        # An import shows that the turn before it is over.
        first = asked if times_imported(asked, session.history) else max(asked - 1, 0)
        for number, turn in enumerate(self.case.scenario.turns[first:], first):
            if turn.imports and not times_imported(number, session.history):
                await session.add(*imported_before(number))
            if not await self._take_turn(session, number):
                return False
            if turn.forks:
                await fork_once(open_store(self.store), session)
        return True

    async def _take_turn(self, session: Session, number: int) -> bool:
        """Whether it ended. A refused prompt is given again, and a blocked run is resumed once."""
        scenario, blocks = self.case.scenario, 0
        text = f"Task {number}. {SECRET}" if scenario.hooked else f"Task {number}."
        prompt = UserMessage([Text(text), *attachments(number)]) if scenario.documents else text
        while blocks < 2:
            began = time.monotonic_ns()
            is_asked = number < prompts_in(session.history)
            run = session.resume if is_asked else partial(session.ask, prompt)
            try:
                outcome = await run(output=scenario.output)
            except Blocked as blocked:
                event = "refused" if str(blocked).startswith(INPUT_REFUSED) else "blocked"
                self.witnesses.events.note(event=event, turn=number, reason=str(blocked))
                blocks += event == "blocked"
            else:
                run_id = session.agent.state.run.id
                return self.note_outcome(outcome, run_id, turn=number, began=began)
        return True

    def note_outcome(self, outcome: RunOutcome, run: str, *, turn: int, began: int) -> bool:
        """Whether it is the turn's end, rather than a pause."""
        note = partial(self.witnesses.events.note, turn=turn, began=began)
        if outcome.stop is Stop.PAUSED:
            note(event="paused", pending=[name_of(pending) for pending in outcome.pending])
            return False
        note(
            event="returned",
            text=outcome.text,
            stop=outcome.stop,
            output=repr(outcome.output),
            run=run,
            totals=outcome.totals.as_dict(),
        )
        return True

    def session(self) -> Session:
        protocols = list(SPECS)
        return Session(
            make_agent(self.case.scenario, self.witnesses),
            model=self._model(self.case.protocol, PRIMARY),
            fallback=self._model(protocols[protocols.index(self.case.protocol) - 1], BACKUP),
            id=self.id,
            store=self.store,
            sink=self._hear,
            limits=self.case.scenario.limits,
            labels={"customer": self.id} if self.case.scenario.runs_out else None,
            on_unknown="pause" if self.case.scenario.pause_if_unknown else "report",
            retry_policy=RetryPolicy(max_attempts=3, initial_delay=0.002),
            # Given, so that the environment cannot change a case.
            context_policy=ContextPolicy(
                tool_result_max_tokens=20_000,
                compression_recent_field_max_tokens=8_000,
                keep_results=self.case.scenario.keep_results,
                tool_search=self.case.scenario.searches,
                always_offered=[ALWAYS_OFFERED],
            ),
        )

    def _model(self, protocol: str, name: str) -> GenerativeModel:
        patience = _STALL_SECONDS if self.case.stalls and name == PRIMARY else 600.0
        return open_model(
            f"{SPECS[protocol]}:{name}",
            base_url=self.base_url,
            api_key="none",
            context_window=self.case.scenario.window,
            max_output_tokens=self.case.scenario.longest_reply,
            temperature=0 if self.case.scenario.rejects_temperature else None,
            price=PRICE,
            progress_timeout=patience,
            trailing_timeout=patience,
        )

    def _hear(self, event: Event) -> None:
        facts: Note = {}
        if isinstance(event, ToolFinished):
            facts = {"call": event.call.id, "result": [event.result.status, event.result.text]}
            facts["tag"] = tag_in(event.call.arguments or {})
        elif isinstance(event, CallRecorded):
            facts = {"row": event.row.as_dict()}
        elif isinstance(event, TurnFinished) and event.outcome:
            facts = {"text": event.outcome.text}
        self.witnesses.events.note(event=type(event).__name__, **facts)
