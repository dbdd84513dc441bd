"""A short simulation. `make simulate` runs all of it, and the mutants show what it can catch."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

# Its own timeout, so that a slow machine cannot pass for a verdict catching a mutant.
pytestmark = pytest.mark.timeout(600)


def simulate(*arguments, **environment):
    """The simulation starts workers of its own, so it runs apart."""
    return subprocess.run(
        [sys.executable, "-m", "simulation", *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_short_simulation_finds_nothing():
    done = simulate("--cases=30", "--jobs=1")
    print(done.stdout, done.stderr)  # pytest shows this beside a failure.
    assert done.returncode == 0, done.stdout.partition("Violation of ")[2]
    assert "| Crashes after a commit | 0 |" not in done.stdout


def test_a_seed_repeats_in_any_process_and_under_any_hash_seed():
    alone = simulate("--seed=7", "--cases=2", "--jobs=1", PYTHONHASHSEED="1")
    shared = simulate("--seed=7", "--cases=2", "--jobs=2", PYTHONHASHSEED="2")
    digests = [done.stdout.partition("Their digest is ")[2] for done in (alone, shared)]
    assert digests[0] == digests[1] != ""


def ids_in_table(heading):
    """Return the guarantees that a table of the page names, with "C1 to C3" written out."""
    page = (ROOT / "docs/concepts/simulation.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    table = "\n".join(re.findall(r"^\|.*", section, re.MULTILINE))
    ids = set()
    for letter, first, last in re.findall(r"\b([A-Z])(\d+)(?: to \1(\d+))?\b", table):
        ids |= {f"{letter}{number}" for number in range(int(first), int(last or first) + 1)}
    return ids


def test_the_page_says_of_each_guarantee_whether_it_is_judged():
    promises = (ROOT / "docs/guarantees.md").read_text()
    guarantees = set(re.findall(r"^\| ([A-Z]\d+) \|", promises, re.MULTILINE))
    assert ids_in_table("The verdicts") | ids_in_table("What it does not reach") == guarantees


def test_the_page_claims_just_the_guarantees_that_the_verdicts_name():
    source = "".join(path.read_text() for path in (ROOT / "simulation").rglob("*.py"))
    named = set(re.findall(r'"([A-Z]\d+)"', source))
    # A breach of one of these is reported as a finding of the audit, as E3 and as A7.
    under_another_name = {"C4", "E4", "T3"}
    assert ids_in_table("The verdicts") == named | under_another_name
