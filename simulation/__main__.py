"""`make simulate`: run random agents under random faults in virtual time, and judge each case."""

import argparse
import hashlib
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from simulation import reach
from simulation.case import Result, run_case
from simulation.machine.edges import take_over_interpreter

FULL_RUN_CRASHES = 100_000
_CASES_AT_ONCE = 200
_CASES_PER_WORKER = 50


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="that of the first case; each next case has one more")
    add("--cases", type=int, help=f"how many to run (default: until {FULL_RUN_CRASHES:,} crashes)")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="cases at once (default: the cores)")
    add("--trace", type=int, default=40, metavar="LINES", help="of a failure's trace (default 40)")
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must be 0 or more")
    if min(options.jobs, options.trace) < 1 or (options.cases is not None and options.cases < 1):
        parser.error("--cases, --jobs and --trace must be 1 or more")

    started, digest = time.monotonic(), hashlib.sha256()
    cases, crashes, reached = 0, 0, Counter()
    seeds = itertools.islice(itertools.count(options.seed), options.cases)
    with closing(_results(seeds, min(options.jobs, options.cases or options.jobs))) as results:
        for result in results:
            if result.violation:
                print(_failure(result, options.trace))
                return 1
            cases += 1
            crashes += result.crashes
            reached += result.reached
            digest.update(result.digest.encode())
            if cases % _CASES_AT_ONCE == 0:
                print(f"{cases:,} cases, {crashes:,} crashes", file=sys.stderr)
            if options.cases is None and crashes >= FULL_RUN_CRASHES:
                break

    for heading, names in (("Feature", reach.FEATURES), ("Fault", reach.FAULTS)):
        print(f"| {heading} | Reached |\n| --- | ---: |")
        print(*(f"| {name} | {reached[name]:,} |" for name in names), sep="\n", end="\n\n")
    print(
        f"{cases:,} cases from seed {options.seed} made {crashes:,} crashes and no violation "
        f"in {time.monotonic() - started:.0f} s. Their digest is {digest.hexdigest()[:16]}."
    )
    missed = [name for name in (*reach.FEATURES, *reach.FAULTS) if not reached[name]]
    if missed and options.cases is None:
        print(f"A full run must reach everything, and this one missed: {', '.join(missed)}.")
        return 1
    return 0


def _results(seeds: Iterator[int], jobs: int) -> Iterator[Result]:
    """Yield each seed's result in order, so that the number of jobs changes nothing."""
    with multiprocessing.Pool(
        jobs, initializer=take_over_interpreter, maxtasksperchild=_CASES_PER_WORKER
    ) as pool:
        while some := list(itertools.islice(seeds, _CASES_AT_ONCE)):
            yield from pool.imap(run_case, some)


def _failure(result: Result, lines: int) -> str:
    guarantee, _, problem = result.violation
    return "\n".join(
        [
            f"The plan of case {result.seed}: {result.plan}",
            "",
            *result.trace[-lines:],
            "",
            f"Violation of {guarantee}: {problem}",
            f"To repeat it: make simulate SEED={result.seed} CASES=1",
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
