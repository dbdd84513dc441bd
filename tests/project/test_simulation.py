"""A short simulation. `make simulate` runs all of it, and the mutants show what it can catch."""

import os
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
