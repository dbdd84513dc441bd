"""The job that replays a run, and so takes only tallyloop's client."""

from jobs import tool_runs, warm_up
from meter import timed
from workload import ANSWER, prompt

from tallyloop.testing import replay


async def run_and_replay(client, count):
    """Times a run, and then its replay, which includes reading it from the store."""
    await warm_up(client)
    session = client.session("s")
    await replay(client.store, "warm", session.config)  # loads whatever any replay needs
    outcome, run = await timed(session.ask(prompt("s", "rounds", count)))
    assert outcome.text == ANSWER and len(tool_runs) == count, outcome
    report, again = await timed(replay(client.store, "s", session.config))
    assert report.same and report.steps == count + 1 and len(tool_runs) == count, report
    return {"run": run["cpu"], "replay": again["cpu"]}
