"""`make bench`: prints Markdown tables and a verdict for each target. Exits 1 on a miss."""

import argparse
import os
import platform
import re
import sqlite3
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import caps
import crowd
import dashboard
import faults
import listing
import on_postgres
import pdf_rounds
import replays
import served
import speed
import storage
import stored_files
import turns
import whatif
from contenders import HARNESS, PEERS, SERVED_PEER, pins
from report import Target, verdicts
from rig import Rig, provider

# A scenario takes a `Rig`, and yields tables and targets.
SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        speed.rounds20,
        speed.rounds200,
        speed.rounds1000,
        speed.variants,
        speed.bedrock,
        speed.burst,
        speed.paced,
        speed.concurrent,
        crowd.crowd,
        speed.start,
        served.served_rounds,
        served.served_deltas,
        served.served_idle,
        storage.size,
        storage.reopen,
        storage.huge,
        stored_files.stored_once,
        pdf_rounds.pdf_rounds,
        turns.long_conversation,
        replays.replayed,
        on_postgres.postgres,
        on_postgres.server_load,
        caps.capped,
        listing.listing,
        dashboard.overview,
        whatif.whatif,
        faults.kill,
        faults.cut,
        faults.oversized,
    )
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ",".join(SCENARIOS)
    parser.add_argument("--only", default=names, help=f"some of {names}")
    parser.add_argument("--no-peers", action="store_true", help="only tallyloop and the floor")
    parser.add_argument("--repeats", type=int, help="runs of each client, in place of the defaults")
    parser.add_argument("--scale", type=float, default=1, help="multiplies sizes, for a quick try")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(SCENARIOS):
        parser.error(f"no scenario {', '.join(sorted(unknown))}; choose from {names}")
    if options.scale <= 0 or (options.repeats is not None and options.repeats < 1):
        parser.error("--repeats and --scale must be positive")
    return options


def processor():
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.processor() or "unknown processor"


def heading(with_peers):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    ours = ", ".join(f"{name} {version(name)}" for name in ("tallyloop", "aiohttp", "msgspec"))
    lines = [
        f"Command: `{' '.join(['python bench/run.py', *sys.argv[1:]])}`",
        f"Hardware: {processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}",
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {ours}",
    ]
    for peer in [*PEERS, HARNESS, SERVED_PEER] if with_peers else ():
        pinned = pins(peer.environment).read_text().split()
        lines.append(f"{peer.name}: {', '.join(pinned).replace('==', ' ')}")
    return "".join(f"- {line}\n" for line in lines)


def main():
    options, targets = parse_options(), []
    print(heading(not options.no_peers), flush=True)
    with provider() as origin:
        rig = Rig(origin, not options.no_peers, options.repeats, options.scale)
        for name in options.only.split(","):
            began = time.monotonic()
            for item in SCENARIOS[name](rig):
                if isinstance(item, Target):
                    targets.append(item)
                else:
                    print(item, flush=True)
            print(f"({name} took {time.monotonic() - began:.0f} s)", file=sys.stderr)
    if targets:
        print(verdicts(targets))
    return 0 if all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
