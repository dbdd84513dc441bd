"""The scenarios for tallyloop's store: its size, folding a long journal, and a huge result."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from contenders import OURS
from report import Table, Target, figure, middle, spread
from workload import USUAL_WINDOW


def size(rig):
    rows, ratios = [], []
    for count in (rig.sized(200), rig.sized(2000)):
        with rig.trial(OURS) as trial:
            content = trial.run("storage_jobs.grow", count=count)["content"]
            stored = trial.bytes_on_disk()
        ratios.append(stored / content)
        rows.append([f"{number:,}" for number in (count, content, stored, stored // count)])
        yield Target(f"Store at {count:,} rounds ÷ its content", ratios[-1], "at most", 2)
    yield Table("Store size", ["Rounds", "Content, bytes", "Store, bytes", "Store a round"], rows)
    yield Target(
        "Store a byte of content: longer ÷ shorter", ratios[1] / ratios[0], "at most", 1.05
    )


@dataclass(frozen=True)
class Stage:
    """A copy of a growing session's store, and what it held when it was made."""

    rounds: int
    messages: int
    summaries: int
    stored_bytes: int
    folder: Path


def grow_in_stages(source, counts, copies):
    """Grow one session to each count of rounds, and yield a copy of its store at each."""
    held = 0
    for number, count in enumerate(counts):
        source.run("storage_jobs.grow", count=count - held, stage=number)
        held = count
        yield Stage(
            rounds=count,
            messages=2 * (count + number + 1),
            summaries=sum(request["script"] == "summary" for request in source.requests()),
            stored_bytes=source.bytes_on_disk(),
            folder=shutil.copytree(source.folder, copies / str(count)),
        )


def reopen(rig):
    counts = [rig.sized(2500) * times for times in (1, 2, 4)]
    window = max(8000, rig.sized(USUAL_WINDOW))  # so that a small session compacts too
    with rig.trial(OURS, window=window) as source, TemporaryDirectory() as copies:
        stages = list(grow_in_stages(source, counts, Path(copies)))
        assert stages[-1].summaries, "the session was never compacted"

        # The sizes take turns, so that a change in the machine's speed hits them all.
        results = {stage.rounds: [] for stage in stages}
        for _ in range(rig.repeats or 7):
            for stage in stages:
                with rig.trial(OURS, window=window) as trial:
                    shutil.copytree(stage.folder, trial.folder, dirs_exist_ok=True)
                    run = trial.run("storage_jobs.reopen", messages=stage.messages)
                results[stage.rounds].append(run)

    columns = {
        "CPU, ms": ("cpu", 1000),
        "Wall, ms": ("wall", 1000),
        "Memory added, MB": ("added", 1e-6),
        "Peak memory, MB": ("peak", 1e-6),
    }
    rows = [
        [
            f"{stage.rounds:,}",
            stage.summaries,
            figure(stage.stored_bytes / 1e6),
            *(spread(results[stage.rounds], *column) for column in columns.values()),
        ]
        for stage in stages
    ]
    yield Table(
        "Folding a compacted session's whole journal",
        ["Rounds", "Summaries", "Store, MB", *columns],
        rows,
    )
    shortest, longest = counts[0], counts[-1]
    for what, key in (("CPU", "cpu"), ("Memory", "added")):
        short, long = (middle(results[count], key) / count for count in (shortest, longest))
        # Linear is 1, and quadratic 4. The rest is room for noise.
        line = f"{what} a round to fold: {longest:,} ÷ {shortest:,} rounds"
        yield Target(line, long / short, "at most", 1.25)


def huge(rig):
    size = rig.sized(100_000_000, least=1_000_000)
    with rig.trial(OURS, tool="dump", window=USUAL_WINDOW) as trial:
        added = trial.run("storage_jobs.huge_result", size=size)["added"]
    line = f"Memory to store and cap a {size / 1e6:g} MB result ÷ its size"
    yield Target(line, added / size, "under", 3)
