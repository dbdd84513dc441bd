"""A report reads well as text, as JSON and in a failed test, whatever text it has."""

import json

import pytest

from tallyloop import Totals
from tallyloop.replay import Difference, DifferenceKind, ReplayReport, Unchecked


def report_of(recorded, now):
    found = Difference(DifferenceKind.SYSTEM, "It changed.", "s", 2, 5, 31, recorded, now)
    return ReplayReport("s", found, Totals(), 4, (Unchecked("A hook", "Why.", "s", 1, 3),), 2)


def test_a_report_gives_the_place_a_diff_and_what_was_not_checked():
    lines = [f"Rule {number}." for number in range(1, 1001)]
    report = report_of("\n".join(lines), "\n".join(lines).replace("Rule 700.", "No rule."))
    assert str(report).splitlines() == [
        "Session s differs.",
        "At turn 2, step 5 (entry 31), system: It changed.",
        "",
        *("--- recorded", "+++ now", "@@ -697,7 +697,7 @@"),
        *(" Rule 697.", " Rule 698.", " Rule 699.", "-Rule 700.", "+No rule."),
        *(" Rule 701.", " Rule 702.", " Rule 703."),
        "",
        "Not checked:",
        "- A hook (3 times from step 1): Why.",
    ]
    plain = json.loads(json.dumps(report.as_dict()))
    assert (plain["same"], plain["difference"]["kind"], plain["steps"]) == (False, "system", 4)
    assert not report
    assert repr(report) == "<replay of 's': system at step 5. It changed.>"


def test_a_failed_assertion_shows_the_whole_report():
    report = report_of("Old. " * 39, "New. " * 39)
    with pytest.raises(AssertionError) as failure:
        assert report.same, str(report)
    assert all(line in str(failure.value) for line in str(report).splitlines())


def test_a_long_difference_is_cut_short_around_the_change():
    one_line = report_of("a" * 10**6 + "old" + "z" * 10**6, "a" * 10**6 + "new" + "z" * 10**6)
    assert "aold" in str(one_line) and "anew" in str(one_line) and len(str(one_line)) < 1000
    old, new = ("\n".join(f"{word} {n}" for n in range(10**5)) for word in ("old", "new"))
    many_lines = str(report_of(old, new))
    assert "(more differences follow)" in many_lines and len(many_lines) < 3000


def test_control_characters_are_spelled_out():
    report = report_of("plain", "\x1b[2J\u202e\ud800")
    assert r"+\x1b[2J\u202e\ud800" in str(report) and "\x1b" not in str(report)


def test_spaces_that_cannot_be_seen_are_spelled_out():
    assert r"+Be\xa0brief.\x20" in str(report_of("Be brief.", "Be\u00a0brief. "))
