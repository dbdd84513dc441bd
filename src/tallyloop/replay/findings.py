"""What a replay's checks find, and how a real change is told from one that proves nothing."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

from tallyloop.loop.runtime import LOG
from tallyloop.replay import variation
from tallyloop.replay.report import DifferenceKind, Unchecked

NEEDS_DEPS = "It reads `deps`, and none were given. Pass deps=, or set `deps` in the agent file."
VARIES = "It differs only in a date, a time or something else that changes from run to run."


class Finding(NamedTuple):
    """A difference, without its place in the session.

    Attributes:
        kind: As in `Difference`, and so are `summary`, `recorded` and `now`.
        seq: The entry that differs. By default it is the first of those that were checked.
        is_about_settings: Whether it would be found whatever the conversation's text was.
        unchecked_as: What to list as unchecked if redaction may have caused it. Most kinds have a
            default for this.
    """

    kind: DifferenceKind
    summary: str
    recorded: str
    now: str
    seq: int | None = None
    is_about_settings: bool = False
    unchecked_as: str | None = None


class Notes:
    """What one replay could not check, and where the replay has got to.

    Attributes:
        session: The id of the session that is being replayed.
        step: The step that is being checked.
        at: When that step was recorded, in Unix milliseconds.
        lacked_deps: Whether a function has asked for `deps` that were not given.
        read_history: Whether a function has read the history during the present check.
        read_labels: Whether one has read the labels.
    """

    def __init__(self) -> None:
        self.session = ""
        self.step = 1
        self.at = 0
        self.lacked_deps = False
        self.read_history = self.read_labels = False
        self._unchecked: dict[tuple[str, str], Unchecked] = {}

    @property
    def unchecked(self) -> tuple[Unchecked, ...]:
        """All that has been skipped, in the order in which each first came up."""
        return tuple(self._unchecked.values())

    def skip(self, what: str, why: str, *, avoidable: bool = False) -> None:
        """Note that something is taken from the journal. The arguments are as in `Unchecked`."""
        if earlier := self._unchecked.get((what, why)):
            self._unchecked[what, why] = replace(earlier, times=earlier.times + 1)
        else:
            self._unchecked[what, why] = Unchecked(what, why, self.session, self.step, 1, avoidable)

    def skip_for_lack_of_deps(self, what: str) -> None:
        """Note that something is unchecked because a function read `deps` that were not given."""
        self.skip(what, NEEDS_DEPS, avoidable=True)

    async def confirmed(
        self, what: str, check: Callable[[], Awaitable[Finding | None]]
    ) -> Finding | None:
        """Run a check that calls the application's functions, and return what it surely finds.

        A function may give another answer though its code is the same, because it lacks its `deps`
        or reads the clock. So after a finding the check is run again, and a finding that does not
        hold is only noted as unchecked.

        A function that lacked its `deps` is unchecked even if nothing is found. Its answer, or what
        the loop does when it raises, may match the recording by chance.
        """
        lacked_before, self.lacked_deps = self.lacked_deps, False
        try:
            finding = await check()
            if self.lacked_deps:
                self.skip_for_lack_of_deps(what)
                return None
            if finding is None:
                return None
            again = await check()
        finally:
            self.lacked_deps = lacked_before
        if again is None or variation.explains(finding.recorded, self.at, finding.now, again.now):
            self.skip(what, VARIES)
            return None
        return finding

    @contextmanager
    def quieting_the_log(self) -> Iterator[None]:
        """Keep the loop from repeating the run's warnings, or logging the lack of `deps`."""
        LOG.addFilter(_is_worth_logging)  # This does nothing if the log has it already.
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Notes | None] = ContextVar("tallyloop_replay", default=None)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    notes = _current.get()
    return notes is None or (record.levelno >= logging.ERROR and not notes.lacked_deps)
