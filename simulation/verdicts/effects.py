"""When a tool may run, with what, and what may afterwards be said of it."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from simulation.application.content import ALLOWED_LIVE, AWKWARD, EDITED, HOOKED, ruling_on
from simulation.witness import Effect, Problems, Saved, Violation
from simulation.world import World
from tallyloop import ToolCall, ToolStatus, records

if TYPE_CHECKING:
    from simulation.machine.process import Process

# docs/guides/sessions.md gives this bound on the runs of an idempotent call that keeps being
# interrupted.
_MOST_RUNS = 4
# A fault excuses a lost result if it strikes the tool's process within this time of its return.
_SAVING_SECONDS = 1.0


def of_check(process: "Process", call: ToolCall, session: str) -> Iterator[Violation]:
    """Judge the asking of `before_tool`. A writer that has lost its lease cannot know better."""
    earlier = process.world.witness.of_call[call.id]
    if earlier and session in process.held_leases():
        yield Violation("H1", earlier[0].root, f"`before_tool` was asked again about {call.id}.")


def of_start(world: World, effect: Effect) -> Iterator[Violation]:
    """Judge a run of a tool that is just starting."""
    starts = world.witness.of_call[effect.key]
    starts = [saved for saved in starts if type(saved.record) is records.ToolDispatched]
    own_starts = [saved for saved in starts if saved.process is effect.process]
    if effect.tag not in world.witness.asked:
        yield Violation("E3", None, f"{effect.name} ran for {effect.tag}, which no model asked.")
    elif not own_starts:
        yield Violation("E1", None, f"Call {effect.key} ran before its start was on disk.")
    else:
        problems = []
        if starts[0].root.startswith("live") and effect.name not in ALLOWED_LIVE:
            problems.append(("G1", "ran in a session that went live, though it is not allowed"))
        problems += [*_of_origin(world, effect), *_of_arguments(world, effect)]
        problems += _of_timing(world, effect, own_starts[-1])
        for guarantee, problem in problems:
            yield Violation(guarantee, starts[0].root, f"Call {effect.key} {problem}.")


def _of_origin(world: World, effect: Effect) -> Problems:
    name, exchange = world.witness.asked[effect.tag]
    earlier = world.witness.effects[effect.tag]
    if not exchange.is_finished:
        yield "A6", "ran, though its reply had no finish signal"
    if not exchange.is_over:
        yield "A2", "ran before its stream had ended"
    if name != effect.name or name == "ask_user":
        yield "E3", f"ran {effect.name}, for a call of {name}"
    if name not in exchange.offered:
        yield "C11", "ran, though its request did not offer its tool"
    if earlier and name != "look_up":
        yield "E3", "ran twice"
    if earlier and earlier[0].key != effect.key:
        yield "E2", f"ran before under the key {earlier[0].key}"
    if len(earlier) >= _MOST_RUNS:
        yield "E2", f"ran {len(earlier) + 1} times"


def _of_arguments(world: World, effect: Effect) -> Problems:
    ruling = ruling_on(effect.tag) if world.plan.hooks else None
    expected = HOOKED if ruling == "change" else ""
    if ruling not in (None, "change"):
        yield "H3", "ran, though `before_tool` did not pass it"
    if effect.name == "refund":
        decision = world.witness.decisions.get((effect.key, "approval"))
        saved = [each.decision for each in world.witness.records_of(effect.key, records.Decided)]
        if decision is None or decision.verdict == "deny":
            yield "H1", "ran without an approval"
        elif not saved or any(each.by != decision.by for each in saved):
            yield "H1", "ran without its approval and its approver on disk"
        elif decision.verdict == "edit":
            expected = EDITED
    if effect.note != expected:
        yield "E3", f"ran with the note {effect.note!r}, and not {expected!r}"


def _of_timing(world: World, effect: Effect, start: Saved) -> Problems:
    draining_since = effect.process.draining_since
    is_served = start.root.startswith("served")
    if is_served and draining_since is not None and start.asked_at > draining_since:
        yield "S2", "was started during a drain"
    if effect.session not in effect.process.held_leases():
        return  # It was frozen after saving the start, and another writer has gone on since.
    if world.witness.records_of(effect.key, records.ToolSettled):
        yield "E2", "ran, though it has a result"
    calls = world.witness.replies[effect.key].record.message.tool_calls
    for call in calls[: [call.id for call in calls].index(effect.key)]:
        is_open = not world.witness.records_of(call.id, records.ToolSettled)
        if is_open and "migrate" in (call.name, effect.name):
            yield "Order", f"ran before {call.id} had ended, though one of them is sequential"


def of_results(world: World) -> Iterator[Violation]:
    """At the end, judge each stored result against what its tool really did."""
    served = Counter(
        (saved.root, saved.session, saved.record.served)
        for saved in world.witness.saved
        if type(saved.record) is records.ToolSettled and saved.record.served is not None
    )
    for (root, session, position), times in served.items():
        if times > 1:
            yield Violation("G2", root, f"{session} got the recorded result {position} twice.")
    for key, reply in world.witness.replies.items():
        [call] = [call for call in reply.record.message.tool_calls if call.id == key]
        tag = (call.arguments or {}).get("tag")
        for saved in world.witness.of_call[key]:
            if tag and type(saved.record) is records.ToolSettled:
                for guarantee, problem in _of_result(world, key, tag, saved.record):
                    yield Violation(guarantee, saved.root, f"Call {key} {problem}.")


def _of_result(world: World, key: str, tag: str, settled: records.ToolSettled) -> Problems:
    effects = [effect for effect in world.witness.effects[tag] if effect.key == key]
    result = settled.result
    if settled.served is not None:
        if effects:
            yield "G2", "ran, though it was given a recorded result"
        return
    if effects and result.status in (ToolStatus.NOT_RUN, ToolStatus.DENIED):
        yield "E10", f"ran, but its result says {result.status}"
    is_its_own = effects and f"Done {tag}. {AWKWARD}" in result.text
    if result.status is ToolStatus.OK and settled.by is None and not is_its_own:
        yield "E2", "has a result that its tool did not give"
    # A call that was closed or made to wait as unknown was not heard to return.
    waits = world.witness.records_of(key, records.ToolWaiting)
    was_unknown = any(each.pending[0].wait == "outcome" for each in waits)
    if (was_unknown or result.status is ToolStatus.UNKNOWN) and any(map(_was_kept, effects)):
        yield "E9", "was quick and met no fault, but its outcome is unknown"


def _was_kept(effect: Effect) -> bool:
    """Say whether nothing excuses the loss of what a tool returned."""
    since, until = effect.started_at - _SAVING_SECONDS, effect.returns_at + _SAVING_SECONDS
    is_prompt = effect.returns_at - effect.started_at < _SAVING_SECONDS
    return is_prompt and not any(since <= time <= until for time in effect.process.troubles)
