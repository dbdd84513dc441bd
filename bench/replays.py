"""The scenario for replay: its CPU beside that of the run, and how it grows with the length."""

from contenders import OURS
from report import Table, Target, middle, spread


def replayed(rig):
    short, long = rig.sized(100), rig.sized(1000, least=20)
    runs = {short: [], long: []}
    for _ in range(rig.repeats or 5):
        for rounds, results in runs.items():
            with rig.trial(OURS) as trial:
                results.append(trial.run("replay_jobs.run_and_replay", count=rounds))

    rows = [
        [f"{rounds:,}", spread(results, "run", 1000), spread(results, "replay", 1000)]
        for rounds, results in runs.items()
    ]
    yield Table("Replay", ["Rounds", "CPU of the run, ms", "CPU of its replay, ms"], rows)
    for rounds, results in runs.items():
        ratio = middle(results, "replay") / middle(results, "run")
        yield Target(f"CPU of a replay ÷ of its run, {rounds:,} rounds", ratio, "at most", 1)
    growth = (middle(runs[long], "replay") / long) / (middle(runs[short], "replay") / short)
    yield Target(
        f"A replay's CPU a round, at {long:,} rounds ÷ at {short:,}", growth, "at most", 1.5
    )
