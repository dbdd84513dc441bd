"""Tells a change of the configuration from a difference that redaction may have caused."""

from collections.abc import Sequence

from tallyloop.core import records as r
from tallyloop.core.messages import AssistantMessage, PromptPrefix, ToolResult
from tallyloop.replay.cursor import Cursor, begins_turn
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.gaps import filled_in
from tallyloop.replay.recording import Recording
from tallyloop.replay.report import DifferenceKind as Kind
from tallyloop.replay.runtime import ReplayRuntime

# No model reads the text of these, and the prefix is compared by itself.
_NOT_CONVERSATION = (r.CallOpened, r.CallClosed, r.RunStarted, r.PrefixChanged, r.RunFailed)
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

    def filled_prefix(self, recorded: PromptPrefix, now: PromptPrefix) -> PromptPrefix:
        """Return the recorded prefix, with today's text in each place that was redacted."""
        if not self._has_prefix:
            return recorded
        filled: PromptPrefix = filled_in(recorded, now, self._gaps)
        if filled != recorded:
            why = "They were redacted. The text around them was compared."
            self._notes.skip("Some words of the system prompt, examples or tools", why)
        return filled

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

    def excuses(self, finding: Finding, seq: int, runtime: ReplayRuntime) -> bool:
        """Say whether redaction may account for a finding, and if so, note it as unchecked.

        Args:
            finding: What a check has found.
            seq: The first entry that was checked. The cursor has passed them all.
            runtime: The agent that was checked.
        """
        if not self._seqs or finding.is_about_settings:
            return False
        what, why = _FROM_TEXT.get(finding.kind), ""
        if finding.kind is Kind.OUTPUT and self._is_same_output(runtime):
            what, why = "Some words of the answer's schema", "They were redacted."
        elif finding.kind is Kind.EXAMPLES and self._has_prefix and _has_example_files(runtime):
            what, why = "The examples", "Their files may have been redacted."
        elif what is None or (finding.kind is Kind.HOOK and not runtime.config.hooks):
            return False
        elif not self._conversation.isdisjoint(self._seqs_read(seq)):
            why = "It depends on text that was redacted."
        elif self._is_history_redacted and (
            self._notes.read_history or finding.kind is Kind.MESSAGES
        ):
            why = "It reads the history, in which text was redacted."
        elif self._has_labels and self._notes.read_labels:
            why = "It reads the labels, which were redacted."
        else:
            return False
        self._notes.skip(what, why)
        return True

    @property
    def _is_history_redacted(self) -> bool:
        return self._first_message <= self._cursor.state.seq

    def _is_same_output(self, runtime: ReplayRuntime) -> bool:
        recorded, parser = self._cursor.state.run.output, runtime.run_parser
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


def _has_example_files(runtime: ReplayRuntime) -> bool:
    examples = runtime.config.examples
    return any(each.files for each in examples if not isinstance(each, AssistantMessage))
