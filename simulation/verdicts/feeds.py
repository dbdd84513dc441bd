"""What a reader of events must have got, over all its connections."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

from msgspec.structs import replace

from simulation.application.content import FORBIDDEN, SLOPPY
from simulation.witness import Violation
from simulation.world import World
from tallyloop import feed, records


def of_reading(
    world: World, session: str, received: list[feed.Event], afresh: list[feed.Event]
) -> Iterator[Violation]:
    """Judge the events that a reader got, against a reading from the start and the witness."""
    got, expected = _by_stream(received), _by_stream(afresh)
    if session in world.witness.requeued:
        # As S3 says, resuming a submission withdraws its ending, which only a quick reader has had.
        standing = [event.key for event in expected["endings"]]
        latest = {event.key: event for event in got["endings"]}
        got["endings"] = [latest.get(key) for key in standing]
    for stream in got | expected:
        for one, other in zip_longest(got[stream], expected[stream]):
            if one != other:
                yield Violation("S3", session, f"A reader got {one}, and a new one {other}.")
    kinds = {records.InputAppended: feed.Input, records.ToolSettled: feed.ToolFinished}
    for record, event in kinds.items():
        saved = sum(
            each.root == session and type(each.record) is record for each in world.witness.saved
        )
        told = sum(type(each) is event for each in received)
        if told != saved:
            yield Violation("S3", session, f"A reader got {told} of {saved} {event.__name__}s.")
    yield from _of_drafts(world, session, received)


def _by_stream(events: list[feed.Event]) -> dict[str, list[feed.Event]]:
    """Split the saved events into the streams that each have one order, and drop their ids.

    Each journal is one. The endings of submissions that never ran are another, since a reader may
    hear of one from another process a poll late.
    """
    grouped = defaultdict(list)
    for event in events:
        if event.is_saved:
            stream = "endings" if type(event) is feed.SubmissionEnded else event.subagent
            grouped[stream].append(replace(event, id=""))
    return grouped


def _of_drafts(world: World, session: str, events: list[feed.Event]) -> Iterator[Violation]:
    drafts: defaultdict[str, str] = defaultdict(str)
    for event in events:
        if type(event) is feed.DraftStarted or type(event) is feed.DraftDiscarded:
            drafts[event.subagent] = ""
        elif type(event) is feed.TextDelta:
            drafts[event.subagent] += event.text
            text = drafts[event.subagent]
            if world.plan.hooks and (FORBIDDEN in text or SLOPPY in text):
                yield Violation("S4", session, f"A reader saw {text!r} before `on_answer` did.")
        elif type(event) is feed.Reply:
            text = drafts.pop(event.subagent, "")
            if not event.text.startswith(text):
                yield Violation("S4", session, f"A reader saw {text!r} for {event.text!r}.")
