"""Tells a change of the configuration from a difference that redaction may have caused."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from tallyloop.config.agent_config import AgentConfig
from tallyloop.core import records as r
from tallyloop.core.messages import AssistantMessage, PromptPrefix, ToolResult
from tallyloop.core.output import OutputParser
from tallyloop.replay.cursor import Cursor, begins_turn
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.gaps import filled_in, marked
from tallyloop.replay.recording import Recording
from tallyloop.replay.report import DifferenceKind as Kind

_Part = TypeVar("_Part", PromptPrefix, str)

# No model reads the text of these, and the prefix is compared by itself.
_NOT_CONVERSATION = (r.CallOpened, r.CallClosed, r.RunStarted, r.PrefixChanged, r.RunFailed)
_READS_HISTORY = "It reads the history, in which text was redacted."
# The findings that can follow from a text alone, and what each would have checked.
_FROM_TEXT = {
    Kind.ARGUMENTS: "Whether a call's arguments validate",
    Kind.HOOK: "What a hook decides",
    Kind.APPROVAL: "What an approval function decides",
    Kind.ANSWER: "Whether an answer parses",
    Kind.MESSAGES: "What a history filter or a notice does",
    Kind.ERROR: "A function that raised an exception",
}


class Redactions:
    """What has been redacted in one session's journal. If nothing has, it excuses nothing."""

    def __init__(self, recording: Recording, session: str, cursor: Cursor, notes: Notes) -> None:
        self._gaps = recording.gaps
        self._cursor = cursor
        self._notes = notes
        self._seqs = recording.redacted.get(session, frozenset())
        changed = [entry for entry in cursor.entries if entry.seq in self._seqs]
        self._conversation = {e.seq for e in changed if not isinstance(e.record, _NOT_CONVERSATION)}
        self._first_message = min(self._conversation, default=len(cursor.entries) + 1)
        self._has_prefix = any(isinstance(e.record, r.PrefixChanged | r.Forked) for e in changed)
        self._has_labels = any(isinstance(e.record, r.RunStarted | r.Forked) for e in changed)
        records = [entry.record for entry in cursor.entries if entry.seq not in self._seqs]
        self._intact_results = {e.result.call_id for e in records if type(e) is r.ToolSettled}

    def filled(self, recorded: _Part, now: _Part) -> _Part:
        """Return a recorded prefix or system prompt, with today's text in each redacted place."""
        if not self._has_prefix:
            return recorded
        filled: _Part = filled_in(recorded, now, self._gaps)
        if filled != recorded:
            why = "They were redacted. The text around them was compared."
            self._notes.skip("Some words of the system prompt, examples or tools", why)
        return filled

    def marked(self, recorded: str) -> str:
        """Return a recorded system prompt with a mark in each place that was redacted."""
        return marked(recorded, self._gaps)

    async def confirmed(
        self,
        what: str,
        check: Callable[[], Awaitable[Finding | None]],
        *,
        quotes_secret: bool = False,
    ) -> Finding | None:
        """Do `Notes.confirmed` for a `system`, `enabled` or `prepare` function.

        Such a function may look something up by a label or a message, and then gives another answer
        once that has been redacted. So a finding is only noted as unchecked if it read either.

        Args:
            what: What the function decides.
            check: Calls it, and compares its answer with the recorded one.
            quotes_secret: Whether the recorded answer was itself redacted. The function is then
                taken to copy what it reads, and only its exceptions are excused.
        """
        notes = self._notes
        earlier = notes.read_history, notes.read_labels
        notes.read_history = notes.read_labels = False
        finding = await notes.confirmed(what, check)
        why = self._why_context_is_unsure()
        notes.read_history, notes.read_labels = earlier
        if finding and why and (finding.kind is Kind.ERROR or not quotes_secret):
            notes.skip(what, why)
            return None
        return finding

    def _why_context_is_unsure(self) -> str:
        """Return which redacted part of its context a function has read, if it has read any."""
        if self._is_history_redacted and self._notes.read_history:
            return _READS_HISTORY
        if self._has_labels and self._notes.read_labels:
            return "It reads the labels, which were redacted."
        return ""

    @property
    def has_changed_sizes(self) -> bool:
        """Whether the request at the cursor may have lost some of its text."""
        return self._has_prefix or self._is_history_redacted

    def why_sizes_are_unsure(self, recorded: Sequence[r.Entry], now: Sequence[r.Record]) -> str:
        """Return why cuts may now fall elsewhere for no fault of the configuration, if they may."""
        old = [entry.record for entry in recorded]
        changed = [each for each in old if each not in now]
        changed += [each for each in now if each not in old]
        sized = [each for each in changed if isinstance(each, r.Cut | r.CompactionPoint)]
        is_cut_redacted = any(entry.seq in self._conversation for entry in recorded)
        if sized and not is_cut_redacted and all(map(self._depends_on_intact_text, sized)):
            return ""
        return "They depend on the length of text that was redacted."

    def _depends_on_intact_text(self, record: r.Cut | r.CompactionPoint) -> bool:
        """Only the cap on one result has nothing to do with the size of the other messages."""
        if type(record) is not r.Cut or record.reason != "cap":
            return False
        message = record.message
        return isinstance(message, ToolResult) and message.call_id in self._intact_results

    def excuses(
        self, finding: Finding, seq: int, config: AgentConfig, parser: OutputParser | None
    ) -> bool:
        """Say whether redaction may account for a finding, and if so, note it as unchecked.

        Args:
            finding: What a check has found.
            seq: The first entry that was checked. The cursor has passed them all.
            config: The agent that was checked.
            parser: Today's parser for the run's typed answer, if it has one.
        """
        if not self._seqs or finding.is_about_settings:
            return False
        what, why = finding.unchecked_as or _FROM_TEXT.get(finding.kind), ""
        if finding.kind is Kind.OUTPUT and self._is_same_output(parser):
            what, why = "Some words of the answer's schema", "They were redacted."
        elif finding.kind is Kind.EXAMPLES and self._has_prefix and _has_example_files(config):
            what, why = "The examples", "Their files may have been redacted."
        elif what is None or (finding.kind is Kind.HOOK and not config.hooks):
            return False
        elif not self._conversation.isdisjoint(self._seqs_read(seq)):
            why = "It depends on text that was redacted."
        elif self._is_history_redacted and finding.kind is Kind.MESSAGES:
            why = _READS_HISTORY
        elif not (why := self._why_context_is_unsure()):
            return False
        self._notes.skip(what, why)
        return True

    @property
    def _is_history_redacted(self) -> bool:
        return self._first_message <= self._cursor.state.seq

    def _is_same_output(self, parser: OutputParser | None) -> bool:
        recorded = self._cursor.state.run.output
        if parser is None or recorded == parser.format:
            return False
        return bool(filled_in(recorded, parser.format, self._gaps) == parser.format)

    def _seqs_read(self, seq: int) -> range:
        """Return the entries of the input, the answer or the round that a check has looked at."""
        entries, end = self._cursor.entries, self._cursor.state.seq + 1
        first = entries[seq - 1].record
        if begins_turn(first):
            return range(seq, end)
        # A round goes back to its reply, and an answer to the first of the replies that make it.
        start, has_reply = seq, type(first) is r.Replied
        for entry in (entries[position] for position in range(seq - 2, -1, -1)):
            record = entry.record
            if type(record) is r.RunStarted:
                break
            if type(record) is r.Replied:
                if has_reply and record.follow_up is None:
                    break
                start, has_reply = entry.seq, True
        return range(start, end)


def _has_example_files(config: AgentConfig) -> bool:
    return any(each.files for each in config.examples if not isinstance(each, AssistantMessage))
