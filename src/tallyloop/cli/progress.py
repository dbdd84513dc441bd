"""Showing a run as it happens: the answer on standard output, and the rest on standard error."""

import time
from functools import partial
from typing import TextIO

from tallyloop import (
    Compacted,
    ContextShrunk,
    ContextWarning,
    DraftDiscarded,
    Event,
    FallbackSkipped,
    FallbackTaken,
    GenerationStarted,
    HandedOff,
    HostedToolUsed,
    RequestDelayed,
    RetryScheduled,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    ToolStatus,
    TurnFinished,
)
from tallyloop.cli.messages import call_text
from tallyloop.cli.terminal import write_note, write_text, write_warning
from tallyloop.frontend import excerpt, join_fragments

_LINE_WIDTH = 160
_NAME_WIDTH = 64
# A tool may report in a tight loop, so after its first few reports only one a second is shown.
_REPORTS_ALWAYS_SHOWN = 10
_SECONDS_BETWEEN_REPORTS = 1.0


class Progress:
    """The sink that prints a run's events.

    Args:
        terminal: Where the answer streams. It is None for a pipe, which must get only the final
            answer and never a draft that is later discarded.

    Attributes:
        has_streamed: Whether any text has streamed since the last line of progress. At the end of
            a run, that text is the answer.
    """

    def __init__(self, terminal: TextIO | None) -> None:
        self.has_streamed = False
        self._terminal = terminal
        self._mid_line = False
        self._said_thinking = False
        self._unwritten = ""
        self._warnings_shown: set[str] = set()
        # For each running call, how many of its reports have been shown, and when the last was.
        self._reports_shown: dict[str, tuple[int, float]] = {}

    def emit(self, event: Event) -> None:
        """Show an event, if it is of a kind that a person wants to see."""
        if event.context.depth > 0:  # A sub-agent's text is no part of the answer.
            self._report(event)
            return
        match event:
            case TextDelta(text=text) if self._terminal and text:
                self._stream(text, self._terminal)
            case GenerationStarted():
                self._said_thinking = False
            case ThinkingDelta() if self._terminal:
                if not self._said_thinking and not self.has_streamed:
                    self._said_thinking = True
                    self._write_line("thinking...")
            case HostedToolUsed():
                has_streamed = self.has_streamed  # This follows its reply, which may be the answer.
                self._report(event)
                self.has_streamed = has_streamed
            case DraftDiscarded() if self.has_streamed:
                self._write_line("(that text is discarded)", "yellow")
            case TurnFinished():
                self.end_line()
                self._warnings_shown.clear()
            case _:
                self._report(event)

    def warn(self, message: str) -> None:
        """Show a warning once in a run. It may be both logged and an event, in each sub-agent."""
        if message not in self._warnings_shown:
            self._warnings_shown.add(message)
            self.end_line()  # Any text that has streamed is still the answer.
            write_warning(message)

    def end_line(self) -> None:
        """End the line of streamed text, if one is unfinished."""
        if self._terminal and self._mid_line:
            write_text(f"{self._unwritten}\n", self._terminal)
            self._mid_line = False
            self._unwritten = ""

    def _stream(self, fragment: str, terminal: TextIO) -> None:
        text = join_fragments([self._unwritten, fragment])
        # The first half of a CRLF or of a surrogate pair would be escaped if it were written alone.
        last = text[-1]
        is_first_half = last == "\r" or "\ud800" <= last < "\udc00"
        self._unwritten = last if is_first_half else ""
        write_text(text.removesuffix(self._unwritten), terminal)
        self.has_streamed = True
        self._mid_line = last != "\n"

    def _report(self, event: Event) -> None:
        write = partial(self._write_line, depth=event.context.depth)
        match event:
            case ToolStarted(call=call):
                write(f"-> {excerpt(call_text(call), _LINE_WIDTH)}", "cyan")
            case ToolProgress() if self._is_due(event.call.id):
                write(f".. {excerpt(event.call.name, _NAME_WIDTH)}: {_progress_text(event)}")
            case HostedToolUsed(tool=tool, summary=summary):
                write(f"-- {tool} (hosted): {excerpt(summary, _LINE_WIDTH)}", "cyan")
            case HandedOff(target=target):
                write(f"Handed off to {target}.", "cyan")
            case ToolFinished(call=call, result=result):
                self._reports_shown.pop(call.id, None)
                line = f"<- {excerpt(call.name, _NAME_WIDTH)}: {excerpt(result.text, _LINE_WIDTH)}"
                write(line, None if result.status is ToolStatus.OK else "yellow")
            case RetryScheduled(error=error) if error.adapted and error.rejected:
                setting = error.rejected.setting
                write(f"The server rejected a setting ({setting}). Trying another way.", "yellow")
            case RetryScheduled(error=error, delay=delay):
                write(f"The call failed ({error.kind}). Retrying in {delay:.1f} s.", "yellow")
            case RequestDelayed(model=model, reason="rate_limit", delay=delay):
                write(f"{model} is rate limited. Waiting {delay:.1f} s.", "yellow")
            case RequestDelayed(reason="budget"):
                write("Other calls have the rest of the budget set aside. Waiting for one to end.")
            case RequestDelayed(model=model):
                write(f"Waiting for another request to {model} to end.")
            case FallbackTaken(model=model, error=error):
                write(f"The call failed ({error.kind}). Falling back to {model}.", "yellow")
            case FallbackSkipped(model=model, reason=reason):
                write(f"Skipped {model}: {reason}", "yellow")
            case ContextShrunk(reason="cleared", tokens_before=before):
                write(f"Cleared an old result of about {before:,} tokens.")
            case ContextShrunk(tokens_before=before, tokens_after=after):
                write(f"Cut a message from about {before:,} tokens to {after:,}.")
            case Compacted(tokens_before=before, tokens_after=after, summarised=summarised):
                how = "Summarised" if summarised else "Pruned"
                write(f"{how} the context from about {before:,} tokens to {after:,}.")
            case ContextWarning(message=message):
                self.warn(message)

    def _is_due(self, call_id: str) -> bool:
        """Say whether to show a report of this call now, and if so, count it as shown."""
        count, last_at = self._reports_shown.get(call_id, (0, 0.0))
        now = time.monotonic()
        if count >= _REPORTS_ALWAYS_SHOWN and now - last_at < _SECONDS_BETWEEN_REPORTS:
            return False
        self._reports_shown[call_id] = (count + 1, now)
        return True

    def _write_line(self, line: str, colour: str | None = None, depth: int = 0) -> None:
        self.end_line()
        self.has_streamed = False
        write_note("  " * depth + line, colour)


def _progress_text(report: ToolProgress) -> str:
    """Write a report as in "Reading (3 of 8)", with whichever parts it has."""
    text = excerpt(report.message, _LINE_WIDTH)
    if report.done is not None and report.total is not None:
        text += f" ({report.done:,.10g} of {report.total:,.10g})"
    elif report.done is not None:
        text += f" ({report.done:,.10g})"
    return text.strip()
