"""Printing a check's report, for a person and as JSON."""

import json
import re
import shlex
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any, TextIO

from tallyloop import Totals
from tallyloop.cli.checking.findings import Finding, Fix, Report, Status
from tallyloop.cli.checking.settings import Change, as_flags, as_python
from tallyloop.cli.ledger_table import count_text, total_cost_text, write_caveats
from tallyloop.cli.stores import ShellCommands
from tallyloop.cli.tables import Column, write_table
from tallyloop.frontend import escape_controls, excerpt
from tallyloop.reports import format_count

_COLUMNS = (Column("check"), Column("result"), Column("detail", may_be_cut=True))
_DETAIL_WIDTH = 72
_WIDEST_TEXT = 100
_INDENT = "  "
# These openings of an error would leave no room in the table for its cause. `--json` has them.
_OPENING = re.compile(r"^(https?://\S+: )?(The server answered )?")


def report_json(report: Report) -> dict[str, Any]:
    """Return the document that `--json` prints."""
    return {
        "ok": report.runs_tool_loop,
        "verdict": _verdict(report),
        "id": report.id,
        "model": report.model,
        "base_url": report.base_url,
        "checks": [_finding_json(finding) for finding in report.findings],
        **_changes_json(report.changes),
        "profile": report.profile,
        "totals": report.totals.as_dict(),
    }


def write_report(report: Report, shell: ShellCommands, stream: TextIO) -> None:
    """Write the table, the fixes, the profile, the cost and the verdict."""

    def write(*lines: str) -> None:
        for line in lines:
            print(escape_controls(line), file=stream)

    write(report.model if report.base_url is None else f"{report.model} at {report.base_url}", "")
    rows = [[each.name, each.status, _short(each.detail)] for each in report.findings]
    write_table(_COLUMNS, rows, stream)
    for finding in report.findings:
        if finding.fix is not None:
            write("", *_fix_lines(finding, finding.fix))
    write("", "Profile", *_profile_lines(report.profile))
    write("", _cost_line(report.totals))
    write_caveats(report.totals, stream)
    write(f"To list the calls: {shell.line('usage', '--calls', '--label', f'check={report.id}')}")
    write("", _verdict(report))
    if report.changes:
        write("All the fixes together:", *_change_lines(report.changes))


def _short(detail: str) -> str:
    return excerpt(_OPENING.sub("", detail), _DETAIL_WIDTH)


def _finding_json(finding: Finding) -> dict[str, Any]:
    fix = None
    if finding.fix is not None:
        changes = _changes_json(finding.fix.changes)
        fix = {"advice": finding.fix.advice, **changes, "verified": finding.fix.verified}
    return {"name": finding.name, "status": finding.status, "detail": finding.detail, "fix": fix}


def _changes_json(changes: Sequence[Change]) -> dict[str, Any]:
    return {"flags": as_flags(changes), "python": as_python(changes)}


def _fix_lines(finding: Finding, fix: Fix) -> list[str]:
    lines = [f"{finding.name}: {finding.status}"]
    if finding.status is Status.FAIL:
        lines += _wrapped(finding.detail)
    lines += _wrapped(f"Fix: {fix.advice}")
    if fix.changes:
        lines += _change_lines(fix.changes)
    return lines


def _change_lines(changes: Sequence[Change]) -> list[str]:
    """These are never wrapped, so that they can be copied."""
    return [
        f"{_INDENT}Flags:  {shlex.join(as_flags(changes))}",
        f"{_INDENT}Python: open_model(..., {as_python(changes)})",
    ]


def _profile_lines(profile: dict[str, Any]) -> list[str]:
    """Write each field as `--profile` takes it."""
    fields = []
    for name, value in profile.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        fields.append(f"{name}={text}")
    return _wrapped("  ".join(fields))


def _wrapped(text: str) -> list[str]:
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT)
    return textwrap.wrap(
        escape_controls(text),
        width,
        initial_indent=_INDENT,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _cost_line(totals: Totals) -> str:
    estimated = totals.estimated_calls > 0
    tokens_in = count_text(totals.usage.input_tokens, estimated=estimated)
    tokens_out = count_text(totals.usage.output_tokens, estimated=estimated)
    cost = "unknown" if totals.cost is None else total_cost_text(totals)
    calls = format_count(totals.calls, "call")
    return f"Cost: {cost}, for {calls} with {tokens_in} input and {tokens_out} output tokens."


def _verdict(report: Report) -> str:
    if report.interrupted:
        return "The check was interrupted."
    if report.runs_tool_loop:
        failed = [each.name for each in report.findings if each.status is Status.FAIL]
        if failed:
            return f"The model can run a tool loop, but this failed: {', '.join(failed)}."
        return "The model can run a tool loop."
    if report.runs_when_fixed:
        return "The model cannot run a tool loop with these settings, but it can with the fixes."
    return "The model could not run a tool loop."
