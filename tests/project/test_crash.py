"""A short, seeded crash campaign. `make crash` runs all of it."""

import os

import pytest
from crash_rig import campaign
from postgres import programs
from support import missing
from temporal_server import program

from crash import application_judges
from crash.judges import JUDGES

# Its own timeout, so that a slow machine cannot pass for a judge catching a mutant.
pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the campaign needs fork"),
    pytest.mark.timeout(600),
]


@pytest.mark.full
def test_the_short_campaign_finds_nothing(tmp_path):
    tables = campaign(tmp_path, "--sample=6", "--kills=30", "--jobs=2", "--fail-fast")
    assert {row["Count"] for row in tables["Verdict"].values()} == {0}
    assert [name for name, row in tables["Faults"].items() if not row["Struck"]] == ["None"]
    phases = tables["Last commit"]
    assert phases["All"]["Kills"] >= 30 and phases["All"]["In a resume"]
    assert phases.keys() >= {"Between calls", "Model call open", "Tools started", "Run finished"}


def test_one_case_runs_by_its_name_and_keeps_its_evidence(tmp_path):
    name = "compaction/responses/kill:after:4+fail:before:1:once+usurp:after:2"
    assert campaign(tmp_path, "--case", name)["Faults"][name]["Kills"] == 1
    (kept,) = tmp_path.glob("tallyloop-crash-*")
    assert {file.name for file in kept.iterdir()} >= {"store.db", "requests.jsonl", "effects.jsonl"}


def test_a_usurped_writer_that_wakes_repeats_nothing(tmp_path):
    name = "parallel/chat/usurp:after:2"
    case = campaign(tmp_path, "--case", name)["Faults"][name]
    assert (case["Struck"], case["Effects"], case["Failed"]) == (1, 4, 0)


def test_waiting_calls_and_subagents_survive_their_hardest_faults(tmp_path):
    """The sample may hold none of these."""
    names = [
        "approvals/chat/kill:after:5+kill:after:2",
        "unknown/gemini/kill:after:2",
        "subagents/anthropic/kill:after:9",
        "nested/responses/kill:after:14+kill:after:6",
        "budget/chat/kill:after:12",
        "cap/chat/kill:after:10+usurp:after:5",
    ]
    faults = campaign(tmp_path, "--case", *names)["Faults"]
    assert (faults["All"]["Struck"], faults["All"]["Failed"]) == (len(names), 0)


def test_found_tools_and_cleared_results_survive_kills(tmp_path):
    name = "savings/anthropic/kill:after:9+kill:after:3"
    case = campaign(tmp_path, "--case", name)["Faults"][name]
    assert (case["Kills"], case["Failed"]) == (2, 0)


@pytest.fixture(scope="module")
def with_hooks(tmp_path_factory):
    """The report on each scenario that has hooks, killed where a decision is saved or just lost."""
    names = [
        "hooks/chat/kill:after:6+kill:before:3",
        "blocks/responses/kill:after:7",
        "edits/anthropic/kill:before:9+kill:after:2",
        "sequence/gemini/kill:after:7",
        "final/chat/kill:after:5+kill:before:6",
        "handoffs/responses/kill:after:4+kill:after:5",
        "imported/gemini/kill:after:9",
    ]
    return campaign(tmp_path_factory.mktemp("hooks"), "--case", *names, must_pass=False)


@pytest.mark.parametrize(
    "verdict",
    [
        pytest.param(verdict, id=judge.__name__)
        for verdict, judge in JUDGES.items()
        if judge.__module__ == application_judges.__name__
    ],
)
def test_an_application_decides_once_whatever_is_killed(with_hooks, verdict):
    """Each verdict is a test, so that a mutant can name the one that must catch it."""
    assert with_hooks["Verdict"][verdict]["Count"] == 0


def test_every_scenario_with_hooks_is_killed_and_breaks_no_other_rule(with_hooks):
    faults = with_hooks["Faults"]
    assert all(row["Kills"] for row in faults.values())
    assert faults["All"]["Failed"] == 0


@pytest.mark.full
def test_a_secret_that_hooks_remove_is_in_no_file_of_postgres(tmp_path):
    if not programs():
        missing("PostgreSQL is not installed; see docs/guides/postgres.md")
    name = "hooks/chat/kill:after:3"
    case = campaign(tmp_path, "--store=postgres", "--case", name)["Faults"][name]
    assert (case["Kills"], case["Failed"]) == (1, 0)


@pytest.mark.usefixtures("release_source")
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_u2_a_killed_migration_leaves_one_whole_format(store, tmp_path):
    if store == "postgres" and not programs():
        missing("PostgreSQL is not installed; see docs/guides/postgres.md")
    names = [f"migration/{case}" for case in ("upgrade:25", "upgrade:101", "write:80", "race:1")]
    tables = campaign(tmp_path, f"--store={store}", "--case", *names)
    assert tables["Faults"]["All"]["Failed"] == 0
    assert tables["Last commit"].keys() >= {"Migration not committed", "Migrated, not all indexed"}


@pytest.mark.full
def test_the_short_cluster_campaign_finds_nothing(tmp_path):
    if not (programs() and program()):
        missing("PostgreSQL or Temporal is not installed; see docs/guides/workers.md")
    tables = campaign(tmp_path, "--sessions=56", module="crash.cluster")
    assert {row["Count"] for row in tables["Verdict"].values()} == {0}
    counts = {name: row["Count"] for name, row in tables["3 workers"].items()}
    assert counts["Sessions finished"] == 56
    assert counts.keys() >= {"Workers killed", "Workers frozen and woken", "Crashes of PostgreSQL"}
