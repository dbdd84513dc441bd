"""A1: no run opens a sub-agent whose call was given up, so its rows must be closed before that."""

import pytest
from support import drop, statuses

from tallyloop import (
    AgentConfig,
    CallStatus,
    Session,
    StoreError,
    ToolContext,
    audit,
    open_store,
    records,
    run_subagent,
    subagent,
    tool,
)
from tallyloop.store.store import Lease
from tallyloop.testing import Reply, ScriptedModel, call


@pytest.fixture
def stuck():
    return ScriptedModel([Reply("never", fault="stall")])


@pytest.fixture
def closing_fails(monkeypatch):
    """A sub-agent cannot save the end of a call that it made, but a later writer can."""
    save, leases = Lease.save, []

    async def failing(lease, state, entries):
        kinds = {type(entry.record) for entry in entries}
        if records.CallOpened in kinds:
            leases.append(lease)
        is_subagent = lease._session != "boss"
        ends_early = any(
            type(entry.record) is records.CallClosed and entry.record.closing.status != "ok"
            for entry in entries
        )
        if is_subagent and ends_early and lease in leases:
            raise StoreError("The store is away.")
        await save(lease, state, entries)

    monkeypatch.setattr(Lease, "save", failing)


def boss(db, script, helper, **settings):
    return Session(ScriptedModel(script), tools=[helper], store=db, id="boss", **settings)


def research_with(model, *tools):
    @tool
    async def research(context: ToolContext) -> str:
        """Look it up, in a way that is not resumed."""
        return (await run_subagent(AgentConfig(model, tools=tools), "Dig.", context)).text

    return research


async def rows_of_subagents(session):
    return [row.status for row in await session.calls() if row.session != "boss"]


@pytest.mark.usefixtures("closing_fails")
@pytest.mark.parametrize("on_unknown", ["report", "pause"])
async def test_a1_the_row_of_a_subagent_that_is_not_resumed_closes(db, stuck, on_unknown):
    research = research_with(stuck)
    await drop(boss(db, [call("research")], research).ask("go"), lambda: stuck.requests)
    resumed = boss(db, ["done"], research, on_unknown=on_unknown)
    assert await rows_of_subagents(resumed) == [CallStatus.OPEN]

    outcome = await resumed.resume()
    assert outcome.stop == ("paused" if on_unknown == "pause" else "end_turn")
    assert await rows_of_subagents(resumed) == [CallStatus.INTERRUPTED]
    assert not (await audit(open_store(db))).findings


@pytest.mark.usefixtures("closing_fails")
async def test_a1_a_row_two_levels_down_closes_too(db, stuck):
    middle = ScriptedModel([call("inner", task="Dig.")])
    research = research_with(middle, subagent(stuck, name="inner", description="Digs."))
    await drop(boss(db, [call("research")], research).ask("go"), lambda: stuck.requests)
    resumed = boss(db, ["done"], research)
    assert await rows_of_subagents(resumed) == [CallStatus.OK, CallStatus.OPEN]

    await resumed.resume()
    assert await rows_of_subagents(resumed) == [CallStatus.OK, CallStatus.INTERRUPTED]


@pytest.mark.usefixtures("closing_fails")
async def test_a_subagent_that_is_still_held_does_not_hold_up_its_parent(db, stuck):
    research = research_with(stuck)
    await drop(boss(db, [call("research")], research).ask("go"), lambda: stuck.requests)
    resumed = boss(db, ["done"], research)
    [row] = [row for row in await resumed.calls() if row.status is CallStatus.OPEN]

    lease = await open_store(db).acquire(row.session)
    try:
        assert (await resumed.resume()).text == "done"
    finally:
        await lease.release()
    assert statuses(resumed.history) == ["unknown"]
