"""A short crash campaign on each deployment of the served application. `make crash` runs more."""

import os

import pytest
from crash_rig import campaign
from postgres import programs
from support import missing
from temporal_server import program

# Its own timeout, so that a slow machine cannot pass for a judge catching a mutant.
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the campaign needs fork"),
    pytest.mark.timeout(600),
]


@pytest.mark.parametrize("deployment", ["sqlite", "postgres", "temporal"])
def test_the_short_served_campaign_finds_nothing(tmp_path, deployment):
    if deployment != "sqlite" and not programs():
        missing("PostgreSQL is not installed; see docs/guides/postgres.md")
    if deployment == "temporal" and not program():
        missing("Temporal is not installed; see docs/guides/workers.md")
    conversations = 16 if deployment == "sqlite" else 8
    options = [f"--deployment={deployment}", f"--conversations={conversations}"]
    tables = campaign(tmp_path, *options, module="crash.served")
    assert {row["Count"] for row in tables["Verdict"].values()} == {0}
    # The report leaves out whatever never happened.
    happened = tables[f"On {deployment}"].keys()
    assert sum(name.startswith("Clients") for name in happened) == 5
    assert happened >= {"Decisions", "Effects", "Reconnections", "Servers killed"}
    assert happened & {"Servers drained", "Workers drained"}
