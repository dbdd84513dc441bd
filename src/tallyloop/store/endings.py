"""How a session's last run really ended, which its phase does not say.

A run that hit a limit, or whose model refused, is in the phase "finished" like one that answered.
One that waits to be resumed after a decision is "interrupted", like one whose process was killed.
Every list and page takes the difference from here, so that they all agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tallyloop.core.messages import Stop, Value
from tallyloop.core.state import WORKING_PHASES, AgentState, Phase
from tallyloop.core.text import excerpt
from tallyloop.core.waiting import Pending

_DETAIL_CHARS = 300

# Each kind's label, and its reason, in which `{}` stands for the detail that its run recorded.
_WORDS = {
    "running": ("Running", ""),
    "interrupted": ("Interrupted", "The run is unfinished, and no process has it open."),
    "decided": ("Decided", "Every call has been decided, and the run has not been resumed."),
    "partly_decided": ("Partly decided", "It still waits for a decision on {}."),
    "queued": ("Queued", "A prompt waits in the queue {}."),
    "not_started": ("Failed to start", "The last prompt failed before its run began: {}"),
    "ready": ("Ready", ""),
    "paused": ("Paused", "It waits for a decision on {}."),
    "finished": ("Finished", ""),
    "failed": ("Failed", "{}"),
    "cancelled": ("Cancelled", "The run was cancelled or abandoned."),
    "blocked": ("Blocked", "A hook blocked the run: {}"),
    "limit": ("Stopped by a limit", "A limit stopped the run: {}."),
    "max_tokens": ("Cut off", "The reply reached the model's output cap (max_tokens)."),
    "refusal": ("Refused", "The model declined to answer, or its provider blocked the reply."),
    "other": ("Stopped early", "The provider ended the reply before the answer was whole."),
}
# The kinds that are cases of the status "finished", "failed" or "cancelled".
STOPPED_KINDS = ("blocked", "limit", "max_tokens", "refusal", "other")
# The kinds that are cases of the status "interrupted".
DECIDED_KINDS = ("decided", "partly_decided")
# The kinds that tell of a submitted input, and take the place of the ending of the run before it.
UNSTARTED_KINDS = ("queued", "not_started")


class SessionEnding(Value, frozen=True):
    """How a session's last run ended, or where it stands if it has not.

    Attributes:
        kind: The session's status, unless one of these says more: "blocked" by a hook, stopped by
            a "limit", cut off at "max_tokens", a "refusal", or stopped for some "other" reason of
            the provider's. So it is "finished" only if the answer is whole. If nothing has run
            since a decision, it is "decided", or "partly_decided" while other calls still wait.
            After the last run, a submitted input may be "queued", or have failed and "not_started".
        reason: Why, on one line. It is empty if there is nothing to explain. It may quote an error
            or a hook, so it is for the operator and not for the application's users.
    """

    kind: str = "ready"
    reason: str = ""

    @property
    def label(self) -> str:
        """The kind in a few words, such as "Stopped by a limit"."""
        return _WORDS[self.kind][0]

    @property
    def awaits_resume(self) -> bool:
        """Whether a waiting call has been decided, and nothing has run since."""
        return self.kind in DECIDED_KINDS


class RunEnd(NamedTuple):
    """What the index keeps of an ending. It has none of the wording, which is free to change."""

    kind: str | None = None
    detail: str = ""


def run_end_of(state: AgentState, *, ends_with_decision: bool) -> RunEnd:
    """Return what a state, and the end of its journal, say of its ending beyond its phase."""
    if state.phase in WORKING_PHASES:
        if not ends_with_decision:
            return RunEnd()
        return RunEnd("partly_decided" if state.pending else "decided", _tool_names(state.pending))
    if state.is_blocked:
        return RunEnd("blocked", shortened(state.run.blocked or ""))
    if state.phase is Phase.FAILED:
        return RunEnd(None, shortened(state.run.failure))
    if state.phase is Phase.PAUSED:
        return RunEnd(None, _tool_names(state.pending))
    if state.phase is not Phase.FINISHED or state.run.ends is Stop.END_TURN:
        return RunEnd()
    outcome = state.outcome
    if outcome is None or outcome.stop not in STOPPED_KINDS:
        return RunEnd("other")
    return RunEnd(str(outcome.stop), shortened(outcome.limit))


def ending_of(status: str, run_end: RunEnd, *, is_erased: bool = False) -> SessionEnding:
    """Return the ending of a session that has this status.

    Args:
        status: The session's status.
        run_end: What the index keeps of how its last run ended.
        is_erased: Whether it has been forgotten, and has had no entry since.
    """
    finer_kinds: tuple[str, ...] = UNSTARTED_KINDS
    if status == "interrupted":
        finer_kinds = DECIDED_KINDS
    elif status in (Phase.FINISHED, Phase.FAILED, Phase.CANCELLED):
        finer_kinds += STOPPED_KINDS
    kind = run_end.kind if run_end.kind in finer_kinds else status
    if kind == "ready" and is_erased:
        return SessionEnding(kind, "Its content has been erased.")
    _, reason = _WORDS[kind]
    return SessionEnding(kind, reason.format(run_end.detail))


def shortened(detail: str) -> str:
    return excerpt(detail, _DETAIL_CHARS)


def _tool_names(pending: Sequence[Pending]) -> str:
    return shortened(", ".join(dict.fromkeys(each.call.name for each in pending)))
