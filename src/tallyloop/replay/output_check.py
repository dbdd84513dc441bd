"""Finds today's type for each recorded run's answer, and compares it with the recorded schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from tallyloop.config.checks import parser_of
from tallyloop.core import records as r
from tallyloop.core.errors import ConfigError
from tallyloop.core.output import OutputFormat, OutputParser, parser_for
from tallyloop.replay.cursor import Cursor
from tallyloop.replay.findings import Finding
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime
from tallyloop.replay.wording import json_text


class GivenTypes:
    """The types of answer that a replay's caller says were passed to `ask`.

    Args:
        output: One type, or types by the number of their turn, or `None`.
        entries: The session's journal.

    Raises:
        ConfigError: Something in `output` cannot be the type of an answer.
    """

    def __init__(self, output: Any = None, entries: Sequence[r.Entry] = ()) -> None:
        self._by_turn: dict[int, OutputParser | None] = {}
        self._for_any: OutputParser | None = None
        if not isinstance(output, Mapping):
            self._for_any = parser_of(output)
        elif all(type(turn) is int for turn in output):
            self._by_turn = {turn: parser_of(each) for turn, each in output.items()}
        else:
            raise ConfigError("output must be a type, or types by turn, such as {2: Invoice}.")
        starts = (entry.record for entry in entries if type(entry.record) is r.RunStarted)
        self._recorded_names = {each.output.name for each in starts if each.output}

    def parser(self, turn: int, recorded: OutputFormat) -> OutputParser | None:
        """Return the parser for a run that had this format, if the caller has given its type."""
        if turn in self._by_turn:
            return self._by_turn[turn]
        given = self._for_any
        if given is None:
            return None
        # A type whose name no run has is taken to have been renamed.
        name = given.format.name
        return given if name == recorded.name or name not in self._recorded_names else None


def check_output(runtime: ReplayRuntime, cursor: Cursor, given: GivenTypes) -> Finding | None:
    """Give the runtime today's parser for the run under way, and compare its form."""
    run, started = cursor.state.run, cursor.started
    recorded, parser = run.output, runtime.components.parser
    runtime.knows_type = True
    if recorded is None and (parser is None or started.output_given):
        runtime.run_parser = None
        return None

    if recorded is not None:
        # Format 1 did not say whether the type was the configuration's.
        may_be_given = started.output_given or started.format == 1
        if from_caller := given.parser(cursor.turn, recorded):
            if may_be_given or parser is None or from_caller.format.name == recorded.name:
                parser = from_caller
        elif may_be_given and (parser is None or parser.format.name != recorded.name):
            runtime.run_parser, runtime.knows_type = None, False
            return None

    runtime.run_parser = parser
    now = parser.format if parser else None
    if parser_for(recorded, parser) is None:
        summary = "The answer has another type or schema."
        return Finding(DifferenceKind.OUTPUT, summary, _form_text(recorded), _form_text(now))
    mode = runtime.original.output_mode
    if run.agent == started.agent and not run.totals.calls and mode != started.output_mode:
        summary = "The answer is asked for in another output_mode."
        return Finding(DifferenceKind.OUTPUT, summary, started.output_mode, mode)
    return None


def note_unknown_type(runtime: ReplayRuntime, recorded: OutputFormat | None) -> None:
    """Note that an answer could not be parsed, for want of its type."""
    runtime.notes.skip(
        f"Whether the answer is a valid {recorded.name if recorded else 'value'}",
        "That type was not the configuration's. Pass it as output= to check it.",
        avoidable=True,
    )


def _form_text(form: OutputFormat | None) -> str:
    return "text" if form is None else f"{form.name}\n{json_text(form.schema)}"
