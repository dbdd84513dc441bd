"""The verdicts. Each holds what the store ended up with against what the witnesses saw."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal

from crash import application_judges as application
from crash.course import Ending
from crash.documents import SCAN, attachments, scanned
from crash.evidence import Evidence
from crash.provider import PRICE
from crash.scenarios import ROOT, Answer, Use, mark, task, text_of
from crash.tool_search import wrong_offers
from crash.tools import CLIENT_SIDE, GUARDED, IDEMPOTENT
from crash.witness import Note
from tallyloop import AssistantMessage, CallRow, Message, Stop, Totals, Usage, UserMessage

_LONGEST_PROMPT = 2000  # tokens, of a scenario that has a budget


def repeated_effects(seen: Evidence) -> Iterator[str]:
    keys = defaultdict(list)
    for effect in seen.effects:
        keys[effect["tool"], effect["tag"]].append(effect["key"])
    for (tool, tag), used in keys.items():
        if len(used) > 1 and tool not in IDEMPOTENT:
            yield f"{tool} {tag} took effect {len(used)} times"
        elif len(set(used)) > 1:
            yield f"{tool} {tag} ran under {len(set(used))} idempotency keys"


def lost_results(seen: Evidence) -> Iterator[str]:
    results, rows = seen.results, {row.id: row.as_dict() for row in seen.rows}
    for event in seen.heard("ToolFinished"):
        kept = results.get(event["call"])
        if kept is None or [kept.status, kept.text] != event["result"]:
            yield f"the result of {event['call']} was announced, and then lost or changed"
    for event in seen.heard("CallRecorded"):
        told = event["row"] | {"root_session": None}  # an event may leave its own session unnamed
        if rows.get(told["id"], {}) | {"root_session": None} != told:
            yield f"the row {told['id']} was announced, and then lost or changed"
    said = "".join([*(reply.text for reply in seen.replies), *seen.final_answers])
    for event in seen.heard("TurnFinished"):
        if event.get("text", "") not in said:
            yield f"the answer {event['text']!r} was announced, and then lost"
    if len(seen.heard("Compacted")) > seen.compactions:
        yield "a compaction was announced, and then lost"


def lost_documents(seen: Evidence) -> Iterator[str]:
    scenario, history = seen.case.scenario, seen.histories[seen.session]
    if not scenario.documents:
        return
    prompts = [m for m in history if isinstance(m, UserMessage) and not m.automatic]
    for turn, prompt in enumerate(prompts):
        if prompt.files != attachments(turn):
            yield f"prompt {turn} has the files {prompt.files}"
    for tag, result in seen.told.items():
        has_scanned = scenario.uses[tag].tool == SCAN and result and result.status == "ok"
        if result and has_scanned and result.files != [scanned(tag)]:
            yield f"the result of {tag} has the files {result.files}"
    if not seen.forked or list(seen.forked) != list(history[: len(seen.forked)]):
        yield "the fork is missing, or does not begin as its source does"


def unpaired_requests(seen: Evidence) -> Iterator[str]:
    for request in seen.requests:
        if request["rejection"]:
            yield f"the provider rejected {request['id']}: {request['rejection']}"


def unmatched_requests(seen: Evidence) -> Iterator[str]:
    rows = Counter(row.id for row in seen.rows)
    for call, sent in Counter(request["id"] for request in seen.requests).items():
        if (sent, rows[call]) != (1, 1):
            yield f"the id {call} is on {sent} requests and {rows[call]} rows"


def invented_rows(seen: Evidence) -> Iterator[str]:
    answered = {request["id"] for request in seen.requests if request.get("finished")}
    for row in seen.rows:
        if row.status == "ok" and row.id not in answered:
            yield f"the row {row.id} is ok, but the provider finished no reply to it"


def wrong_rows(seen: Evidence) -> Iterator[str]:
    requests = {request["id"]: request for request in seen.requests}
    for row in seen.rows:
        request = requests.get(row.id, {})
        counts = [row.usage.input_tokens, row.usage.output_tokens]
        # A stall's case has short timeouts, which a busy machine can trip on a sound stream.
        reliable = request.get("finished") and not seen.case.stalls
        if row.status == "open":
            yield f"the row {row.id} was left open"
        elif row.source == "provider" and counts != request.get("usage"):
            yield f"the row {row.id} has {counts}, but the provider said {request.get('usage')}"
        elif row.source == "none" and "usage" in request:
            yield f"the row {row.id} counts nothing, but the provider worked on it"
        elif row.source == "estimate" and not row.usage.input_tokens:
            yield f"the row {row.id} estimates no input"
        elif reliable and not request["fault"] and row.status == "ok" and row.source != "provider":
            yield f"the row {row.id} lacks the usage that the provider sent"
        elif reliable and request["fault"] != "reset" and row.status == "failed":
            yield f"the row {row.id} failed, though its reply had finished"
        elif row.source == "provider" and row.billed != bool(request.get("billed")):
            yield f"the row {row.id} has billed={row.billed}, for a bill of {request.get('billed')}"
        elif row.source != "none" and row.cost_usd != _right_cost(row, request):
            yield f"the row {row.id} costs {row.cost_usd}"


def _right_cost(row: CallRow, request: Note) -> Decimal | None:
    if not row.billed:
        return PRICE.cost(row.usage)
    return Decimal(request["billed"]) if request.get("billed") else None


def wrong_effects(seen: Evidence) -> Iterator[str]:
    """Each call ran as the model asked, or the model was told the truth about it."""
    scenario, told = seen.case.scenario, seen.told
    done = {(effect["tool"], effect["tag"]) for effect in seen.effects}
    allowed = {
        (use.tool, tag)
        for tag, use in scenario.uses.items()
        if tag in told and seen.course.fate(tag).runs and use.tool not in CLIENT_SIDE
    }
    for tool, tag in done - allowed:
        yield f"{tool} {tag} ran, and should not have"
    answered = {note["tag"] for note in seen.decisions if note["verdict"] != "approved"}
    for tag, use in scenario.uses.items():
        if tag in answered or (scenario.runs_out and tag not in told):
            continue
        if seen.course.is_skipped(tag):
            continue
        fate = seen.course.fate(tag)
        acted = bool(use.script) or (use.tool, tag) in done
        if (result := told.get(tag)) is None:
            yield f"{use.tool} {tag} has no result"
        elif result.status == "unknown" and _may_be_unknown(seen, tag):
            continue
        elif result.status != fate.status:
            yield f"{use.tool} {tag} is {result.status}, not {fate.status}"
        elif use.script and scenario.runs_out:
            continue
        elif fate.runs and not (acted and (tag in result.text or not fate.named)):
            yield f"{use.tool} {tag} has a result that it did not produce"


def _may_be_unknown(seen: Evidence, tag: str) -> bool:
    use = seen.case.scenario.uses[tag]
    # A blocked run starts nothing again, not even an idempotent call.
    repeatable = use.tool in IDEMPOTENT and not seen.course.blocker_of(tag)
    reported = seen.interrupted and not seen.case.scenario.pause_if_unknown
    return reported and not repeatable and not use.script


def unapproved_effects(seen: Evidence) -> Iterator[str]:
    for effect in seen.effects:
        tool, tag = effect["tool"], effect["tag"]
        approvals = [n for n in seen.decisions if (n["tag"], n["verdict"]) == (tag, "approved")]
        if seen.case.scenario.uses.get(tag, Use(tool)).denied:
            yield f"{tool} {tag} took effect, though it was to be denied"
        elif tool in GUARDED and not any(note["time"] < effect["time"] for note in approvals):
            yield f"{tool} {tag} took effect before it was approved"


def lost_decisions(seen: Evidence) -> Iterator[str]:
    told, answers = seen.told, defaultdict(list)
    for note in seen.decisions:
        tag, wait = note["tag"], note["wait"]
        later = (pause for pause in seen.heard("paused") if pause["began"] > note["time"])
        if note["acknowledged"] and any([tag, wait] in pause["pending"] for pause in later):
            yield f"{tag} waits for its {wait} again"
        if note["verdict"] != "approved":
            answers[tag].append(note)
    for tag, notes in answers.items():
        result = told.get(tag)
        kept = [
            result and result.status == n["verdict"] and n["words"] in result.text for n in notes
        ]
        acknowledged = [ok for ok, note in zip(kept, notes, strict=True) if note["acknowledged"]]
        if not (any(kept) and all(acknowledged)):
            yield f"{tag} was answered with {notes[-1]['words']!r}, but has {result}"


def restarted_agents(seen: Evidence) -> Iterator[str]:
    """By the provider's log, each script has one session, which paid for each reply once."""
    rows, sessions = {row.id: row for row in seen.rows}, defaultdict(set)
    paid: Counter[str] = Counter()
    for request in seen.requests:
        if (row := rows.get(request["id"])) and "path" in request and not request["summary"]:
            sessions[request["path"]].add(row.session)
            paid[mark(request["path"], request["step"])] += row.status == "ok"
    for path, ids in sessions.items():
        if len(ids) > 1:
            yield f"{task(path)} ran in {len(ids)} sessions"
    for step, times in paid.items():
        if times > 1:
            yield f"the reply {step} was taken {times} times"
    for session, history in seen.histories.items():
        inputs = sum(isinstance(m, UserMessage) and not m.automatic for m in history)
        if session != seen.session and inputs != 1:
            yield f"the sub-agent {session} was given its task {inputs} times"


def wrong_totals(seen: Evidence) -> Iterator[str]:
    """Only scenarios of one turn have sub-agents."""
    for ending in seen.heard("returned"):
        family = (
            row for row in seen.rows if row.run == ending["run"] or row.session != seen.session
        )
        if ending["totals"] != (totals := Totals.of(family).as_dict()):
            yield f"the outcome has {ending['totals']}, and the ledger {totals}"


def wrong_spending(seen: Evidence) -> Iterator[str]:
    """A run that its budget stopped is within it, and has no room for another call."""
    scenario = seen.case.scenario
    if not (scenario.limits and scenario.runs_out):
        return
    totals, call = Totals.of(seen.rows), Usage(_LONGEST_PROMPT, scenario.longest_reply)
    if most := scenario.limits.max_tokens:
        spent, one_more = (u.input_tokens + u.output_tokens for u in (totals.usage, call))
    else:
        most, spent, one_more = scenario.limits.caps[0].usd, totals.cost_usd or 0, PRICE.cost(call)
    if not most - one_more < spent <= most:
        yield f"it spent {spent} of {most}"


def wrong_endings(seen: Evidence) -> Iterator[str]:
    """However it was broken, it is the same run."""
    scenario = seen.case.scenario
    for history in seen.histories.values():
        yield from _wrong_replies(seen, history)
    for number, (turn, end) in enumerate(zip(scenario.turns, seen.course.endings, strict=True)):
        if end.blocked:
            continue  # That has a verdict of its own.
        text = _answer(seen, scenario.spans[number].start, end)
        output = repr(Answer(mark(ROOT, end.step)) if scenario.output else text)
        expected = {"stop": turn.stop.value}
        expected |= {} if scenario.runs_out else {"text": text, "output": output}
        returned = (e for e in seen.heard("returned") if e["turn"] == number)
        ends = [{key: ending[key] for key in expected} for ending in returned]
        if not ends or any(each != expected for each in ends):
            yield f"turn {number} ended with {ends}, not {expected}"
    for event in () if seen.case.faults else scenario.shows:
        if not seen.heard(event):
            yield f"the scenario no longer leads to {event}"


def _answer(seen: Evidence, first: int, ending: Ending) -> str:
    steps, start = seen.case.scenario.scripts[ROOT], ending.step
    while start > first and _is_continued(seen, start - 1):
        start -= 1
    if ending.final:
        text = seen.told[ending.final].text
    else:
        text = "".join(text_of(ROOT, n, steps[n]) for n in range(start, ending.step + 1))
    return f"{text} {ending.ruling['stamp']}" if ending.ruling else text


def _wrong_replies(seen: Evidence, history: Sequence[Message]) -> Iterator[str]:
    scenario, opening = seen.case.scenario, history[0].text if history else ""
    unstamped = opening.partition(" #")[0]
    path = next((path for path in scenario.scripts if task(path) == unstamped), ROOT)
    said = "".join(m.text for m in history if isinstance(m, AssistantMessage))
    marks = re.findall("<.*?>", said)
    numbers = seen.course.kept if path == ROOT else range(len(scenario.scripts[path]))
    if scenario.runs_out:
        numbers = range(len(marks))
    if marks != [mark(path, number) for number in numbers]:
        yield f"the replies to {opening!r} are {marks}"


def _is_continued(seen: Evidence, number: int) -> bool:
    step = seen.case.scenario.scripts[ROOT][number]
    return step.stop is Stop.MAX_TOKENS and not step.uses


REPEATED_EFFECTS = "Non-idempotent effects repeated"
WRONG_ENDINGS = "Runs with another ending"
LEAKED_SECRETS = "Secrets in a file, a request or an event"
JUDGES: dict[str, Callable[[Evidence], Iterator[str]]] = {
    REPEATED_EFFECTS: repeated_effects,
    "Results lost after their event": lost_results,
    "Documents lost or changed": lost_documents,
    "Found tools lost, or requests changed by a restart": wrong_offers,
    "Unpaired or otherwise invalid requests": unpaired_requests,
    "Requests without exactly one row": unmatched_requests,
    "`ok` rows without a request": invented_rows,
    "Rows with wrong counts, cost or status": wrong_rows,
    "Tool calls dropped, invented or misreported": wrong_effects,
    "Effects without approval, or despite denial": unapproved_effects,
    "Decisions lost once acknowledged": lost_decisions,
    "Agents or steps that started again": restarted_agents,
    "Outcomes whose totals differ from the ledger": wrong_totals,
    "Budgets overspent, or stopped with room left": wrong_spending,
    WRONG_ENDINGS: wrong_endings,
    "Hooks asked again after their answer was saved": application.repeated_rulings,
    "Answers of hooks lost or passed over": application.lost_rulings,
    "Tools run with other arguments than were saved": application.wrong_arguments,
    "Edits lost, or without their author": application.lost_edits,
    "Sequential calls out of order": application.disordered_calls,
    "Imported history run, lost or doubled": application.wrong_imports,
    "Requests or rows of the wrong agent": application.wrong_agents,
    "Blocked runs that went on": application.lifted_blocks,
    LEAKED_SECRETS: application.leaked_secrets,
}
# These three are judged by the trial, which has the processes and the store.
WRONG_EXITS = "Processes that hung, failed or shared a session"
AUDIT = "Faults found by `audit`"
CHANGED_REPLAYS = "Replays that differ, or have an effect or a request"
VERDICTS = (*JUDGES, WRONG_EXITS, AUDIT, CHANGED_REPLAYS)
# Only the cases in `trial.py` can have this one.
DISAGREEING_ENDINGS = "Endings that the list, the page and the command disagree on"
# Only the cases in `migration.py` can have this one.
BROKEN_MIGRATIONS = "Stores that a migration changed or left between formats"
